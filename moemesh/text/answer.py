"""What a request asks of a reply's form, and the grammar that enforces it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from moemesh import checks
from moemesh.errors import InputError, brief, one_line
from moemesh.text.grammars.lark import Lark, regex
from moemesh.text.grammars.schemas import Schema
from moemesh.text.tokenizers.base import TokenizerBackend
from moemesh.text.tools.base import ToolFormat
from moemesh.text.tools.declarations import Tools

TOOL_CHOICES = ("auto", "none", "required")


@dataclass(frozen=True)
class Answer:
    """At most one of the first three is set."""

    json_schema: Schema | None = None
    regex: str | None = None
    grammar: str | None = None
    must_call: bool = False
    many_calls: bool = True
    strict_tools: frozenset[str] = frozenset()  # whose calls must be valid even if none is forced

    @property
    def has_form(self) -> bool:
        return (self.json_schema, self.regex, self.grammar) != (None, None, None)

    @property
    def needs_grammar(self) -> bool:
        return self.has_form or self.must_call or bool(self.strict_tools)

    def write_grammar(
        self, tokenizer: TokenizerBackend, reply: ToolFormat | None, end_tokens: Collection[int], vocab_size: int
    ) -> str | None:
        """None if anything goes. `reply` is the format of a chat's reply, which may reason first."""
        if not self.needs_grammar:
            return None
        lark = Lark(tokenizer.marker_tokens(reply.all_markers() if reply else ()), end_tokens)
        start = self._text_grammar(lark) if reply is None else self._reply_grammar(lark, reply)
        # Left to force the usual tokens for a fixed text, llguidance could insist on one that the model lacks.
        return lark.finish(start, forces_tokens=tokenizer.vocab_size <= vocab_size)

    def _reply_grammar(self, lark: Lark, reply: ToolFormat) -> str:
        if not self.has_form and not self.must_call:
            tools = {
                name: schema if name in self.strict_tools else {"type": "object"}
                for name, schema in reply.tools.items()
            }
            return reply.free_reply_grammar(lark, tools, many=self.many_calls)
        text = None if self.must_call else self._text_grammar(lark)
        calls = reply.calls_grammar(lark, reply.tools, many=self.many_calls) if reply.tools else None
        return reply.reply_grammar(lark, text, calls)

    def _text_grammar(self, lark: Lark) -> str:
        if self.json_schema is not None:
            return lark.json(self.json_schema)
        if self.regex is not None:
            return lark.rule(regex(self.regex) if self.regex else '""')
        from llguidance.gbnf_to_lark import any_to_lark

        try:
            return lark.lark(any_to_lark(self.grammar or ""))
        except Exception as error:  # the converter raises no narrower type
            raise InputError(f"the grammar is neither Lark nor GBNF: {one_line(error)}") from None


def choose_tools(tools: Tools, choice: Any) -> tuple[str, Tools]:
    """One of `TOOL_CHOICES`, or "named"; and the tools that may be called. `choice` may be spelt as OpenAI does."""
    if choice is None or (isinstance(choice, str) and choice in TOOL_CHOICES):
        if choice == "required" and not tools:
            raise InputError("tool_choice='required' needs tools")
        return choice or "auto", {} if choice == "none" else tools
    function = choice.get("function", choice) if isinstance(choice, Mapping) else {"name": choice}
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or not tools:
        raise InputError(f"tool_choice must be auto, none, required or one of the given tools, not {brief(choice)}")
    checks.known_names("tool", [name], tools)
    return "named", {name: tools[name]}
