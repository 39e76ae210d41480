"""What all tool formats share: the declared tools, and the shape of a reply around its calls."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from moemesh.errors import InputError, LimitError, brief
from moemesh.text.lark import SPACE, Lark, either
from moemesh.text.reply import Reply
from moemesh.text.scanner import EndOfReply, Parsing, Scanner, Sink
from moemesh.text.schemas import Schema, read_schema

MAX_TOOLS = 1024
THINK, END_THINK = "<think>", "</think>"
_NAME = re.compile(r"[\w.:/-]{1,256}")

type Tools = dict[str, Schema]  # each one's parameters


def read_tools(declarations: Any) -> Tools:
    """From OpenAI's declarations, or the bare functions in them."""
    if not isinstance(declarations, list | tuple | None):
        raise InputError(f"tools must be a list of function declarations, not {brief(declarations)}")
    if len(declarations or ()) > MAX_TOOLS:
        raise LimitError(f"a request may have {MAX_TOOLS} tools at most")
    tools: Tools = {}
    for declaration in declarations or ():
        function = declaration.get("function", declaration) if isinstance(declaration, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if function is None or not isinstance(name, str) or not _NAME.fullmatch(name) or name in tools:
            raise InputError(
                f"a tool needs a name of its own, in letters, digits and _.:/- only; got {brief(declaration)}"
            )
        nothing = {"properties": {}, "additionalProperties": False}
        tools[name] = read_schema(f"the parameters of {name}", function.get("parameters") or nothing) | {
            "type": "object"
        }
    return tools


class ToolFormat(ABC):
    """An instance serves one request, and keeps no state. `thinks` says whether its prompt opened the reasoning."""

    markers: tuple[str, ...]
    openers: tuple[str, ...]  # what may end the text and start the calls; the first is the usual one
    separator = closer = ""

    def __init__(self, tools: Tools, *, thinks: bool = False) -> None:
        self.tools, self.thinks = tools, thinks

    @classmethod
    def all_markers(cls) -> tuple[str, ...]:
        return *cls.markers, THINK, END_THINK

    @classmethod
    def opens_reasoning(cls, end_of_prompt: str) -> bool:
        return end_of_prompt.rstrip().endswith(THINK)

    @classmethod
    def write_calls(cls, calls: Sequence[tuple[str, Any]]) -> str | None:
        """Earlier calls as the model wrote them, for the formats whose templates leave them out."""
        return None

    def parse(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        try:
            if (yield from scanner.accept(THINK)) or self.thinks:
                yield from scanner.skip_space()
                yield from trimmed(scanner, [END_THINK], reply.reasoning)
                yield from scanner.skip_space()
            if self.tools:
                yield from self.parse_answer(scanner, reply)
        except EndOfReply:
            if not reply.calls:
                reply.text(scanner.spelt(scanner.pending))

    def parse_answer(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        while True:
            opener = yield from trimmed(scanner, self.openers, reply.text)
            if not (yield from self.parse_calls(scanner, reply)):
                reply.text(opener)
                continue
            yield from scanner.skip_space()

    @abstractmethod
    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[bool]:
        """Reads on from an opener. False if no call follows, and the opener was only text."""

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def reply_grammar(self, lark: Lark, text: str | None, calls: str | None) -> str:
        """Free reasoning if the model wants it, and then the one answer or the other."""
        answer = either(*filter(None, (text, calls)))
        if self.thinks:
            return f"{lark.anything_until(END_THINK, THINK)} {SPACE} {answer}"
        if THINK in lark.marker_tokens:
            return f"({lark.markup(THINK)} {lark.anything_until(END_THINK, THINK)} {SPACE})? {answer}"
        return answer

    def calls_grammar(self, lark: Lark, names: Sequence[str], *, many: bool) -> str:
        call = lark.rule(either(*(self.call_grammar(lark, name) for name in names)))
        more = f"({lark.markup(self.separator)} {call})*" if many else ""
        return f"{lark.markup(self.openers[0])} {call} {more} {lark.markup(self.closer)}"

    @abstractmethod
    def call_grammar(self, lark: Lark, name: str) -> str: ...


def trimmed(scanner: Scanner, ends: Sequence[str], sink: Sink) -> Parsing[str]:
    """`scanner.until`, without the whitespace that sets a marker off."""
    held: list[str] = []

    def pass_on(text: str) -> None:
        if body := text.rstrip():
            sink("".join(held) + body)
            held.clear()
        held.append(text[len(body) :])

    try:
        return (yield from scanner.until(*ends, sink=pass_on))
    except EndOfReply:
        sink("".join(held))
        raise
