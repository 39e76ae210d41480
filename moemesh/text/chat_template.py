"""Chat templates, rendered in sandboxed Jinja with the helpers that transformers gives them."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any, ClassVar, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from moemesh.errors import CheckpointError, InputError
from moemesh.text.messages import check_messages, map_strings
from moemesh.text.tokenizer import ChatFormat, Tokenizer
from moemesh.text.tools import FORMATS


class ChatTemplate(ChatFormat):
    def __init__(self, sources: Mapping[str, str], named_tokens: Mapping[str, str]) -> None:
        """`sources` has the template "default", and perhaps "tool_use" for conversations with tools."""
        self._sources, self._named_tokens = sources, named_tokens
        self._compile = cache(_compile)

    def encode(self, tokenizer: Tokenizer, messages: Any, tools: Any, options: Mapping[str, Any]) -> list[int]:
        source = self._sources["tool_use" if tools and "tool_use" in self._sources else "default"]
        conversation = [_protect(tokenizer, message, "tool_calls" in source) for message in check_messages(messages)]
        variables = {**self._named_tokens, "documents": None, "add_generation_prompt": True}
        variables |= map_strings({**options, "tools": tools}, tokenizer._guard.protect) | {"messages": conversation}
        template = self._compile(source)
        try:
            try:
                prompt = template.render(variables)
            except TypeError:  # most templates take a call's arguments as a dict, but DeepSeek's join them as text
                for call in (call for message in conversation for call in message.get("tool_calls", ())):
                    call["function"]["arguments"] = _to_json(call["function"]["arguments"])
                prompt = template.render(variables)
        except Exception as error:  # a template is a program, and can fail in any way that Python can
            raise InputError(f"the model's chat template refused these messages: {error}") from None
        return tokenizer._encode_protected(prompt, add_special_tokens=False)


def _protect(tokenizer: Tokenizer, message: dict[str, Any], template_writes_calls: bool) -> dict[str, Any]:
    content = "".join(message["content"])
    protected = map_strings(message | {"content": content}, tokenizer._guard.protect)
    if message["role"] == "assistant":
        protected["content"] = tokenizer._reply_guard.protect(content)
        if "tool_calls" in message and not template_writes_calls:
            calls = [(call["function"]["name"], call["function"]["arguments"]) for call in protected["tool_calls"]]
            protected["content"] += FORMATS[tokenizer.tool_format].write_calls(calls) or ""
    return protected


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    try:
        return environment.from_string(source)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise CheckpointError(f"the model's chat template is not valid Jinja: {error}") from None


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return _keep_breaks(text) if ensure_ascii else text


def _keep_breaks(ascii_json: str) -> str:
    """Spelt as escapes, the characters that protect markers would reach the model."""
    return ascii_json.replace(r"\ufdd0\ufdd1", "\ufdd0\ufdd1").replace(r"\ufdd0\ufdd2", r"\ufdd0")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
