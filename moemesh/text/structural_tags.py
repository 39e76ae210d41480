"""XGrammar's structural tags, in which gateways describe tool calls, as a Lark grammar."""

import json
from typing import Any

from moemesh.errors import InputError, LimitError, brief
from moemesh.text.grammars.lark import SPACE, Lark, either, literal, regex, with_spacing
from moemesh.text.grammars.schemas import read_schema
from moemesh.text.grammars.simple_schemas import simplify
from moemesh.text.tokenizers.base import TokenizerBackend
from moemesh.text.tools import FORMATS


def tags_to_lark(description: Any, tokenizer: TokenizerBackend, tool_format: str) -> str:
    """Tags must be obligatory: free text in which one may appear is refused, not approximated."""
    markers = {text: token for text, token in tokenizer.added_tokens.items() if text[0] in "<["}
    lark = Lark(markers, tokenizer.eos_token_ids)
    closer = FORMATS[tool_format].closer  # gateways leave it to the free text that may follow their tags

    def write(part: Any) -> str:
        match part:
            case {"type": "const_string", "value": str(text)}:
                return lark.markup(text)
            case {"type": "json_schema", "json_schema": schema} if part.get("style", "json") == "json":
                simple = simplify(read_schema("a schema in a tag", schema))
                return lark.rule(f"%json {json.dumps(with_spacing(simple))}")
            case {"type": "regex", "pattern": str(pattern)}:
                return regex(pattern)
            case {"type": "sequence", "elements": list(parts)}:
                return " ".join(map(write, parts))
            case {"type": "or", "elements": list(parts)}:
                return either(*map(write, parts))
            case {"begin": str(begin), "content": {"type": "any_text"}, "end": str(end)}:
                return f"{lark.markup(begin)} {lark.anything_until(end)}"
            case {"begin": str(begin), "content": content, "end": str(end)}:
                return f"{lark.markup(begin)} {write(content)} {lark.markup(end)}"
            case {"type": "triggered_tags" | "tags_with_separator", "tags": list(tags), "at_least_one": True}:
                tag = lark.rule(either(*map(write, tags)))
                between = literal(str(part["separator"])) if part.get("separator") else SPACE
                more = "" if part.get("stop_after_first") else f"({between} {tag})*"
                return f"{tag} {more} {f'{lark.markup(closer)}?' if closer in markers else ''}"
        raise InputError(f"this structural tag is not supported: {brief(part)}")

    try:
        return lark.text(
            write(description.get("format", description) if isinstance(description, dict) else description)
        )
    except RecursionError:
        raise LimitError("the structural tag is nested too deeply") from None
