"""Mistral's calls: a JSON list after one marker, or each call's name and arguments after markers of their own."""

import secrets
from functools import cached_property

from moemesh.text.streaming.scanner import Parsing, Scanner
from moemesh.text.streaming.writer import ReplyWriter
from moemesh.text.tools.formats.granite import Granite
from moemesh.text.tools.json_objects import OBJECT_STARTS, read_name

ID_LENGTH = 9  # Mistral's templates refuse a call's id of any other length


class Mistral(Granite):
    """[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}}]. Later models write [TOOL_CALLS]f[ARGS]{"a": 1}."""

    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    tags = ()
    openers = ("[TOOL_CALLS]",)

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        headings = [f"{name}[ARGS]" for name in self.tools]
        return *OBJECT_STARTS, *headings

    def parse_bare_calls(self, scanner: Scanner, reply: ReplyWriter, is_first: bool) -> Parsing[None]:
        if (yield from scanner.is_next(*OBJECT_STARTS)):
            yield from super().parse_bare_calls(scanner, reply, is_first)
        else:
            yield from self.parse_calls(scanner, reply)

    def reach_arguments(self, scanner: Scanner) -> Parsing[bool]:
        if (yield from scanner.accept("[CALL_ID]")):
            yield from read_name(scanner)
        if (yield from scanner.accept("[ARGS]")):
            return True
        return (yield from scanner.is_next("{"))

    def new_id(self) -> str:
        return secrets.token_hex(ID_LENGTH)[:ID_LENGTH]
