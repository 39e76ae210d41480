"""Calls written as Python: [f(a=1), g(b="x")], as the whole answer. Nothing is evaluated but literals."""

import json
import re
from collections.abc import Sequence
from typing import Any

from moemesh.text.lark import Lark, either, literal
from moemesh.text.reply import Reply, to_json
from moemesh.text.scanner import Parsing, Scanner
from moemesh.text.schemas import Schema, nested
from moemesh.text.tools.keyed_calls import KeyedFormat, decode_value

_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "0": "\0", **{same: same for same in "\\/'\""}}
_DIGITS = {"x": 2, "u": 4, "U": 8}


class Pythonic(KeyedFormat):
    markers, openers, separator, closer = (), ("[",), ", ", "]"

    @classmethod
    def write_calls(cls, calls: Sequence[tuple[str, Any]]) -> str:
        def keywords(arguments: Any) -> str:
            return ", ".join(f"{k}={v!r}" for k, v in arguments.items()) if isinstance(arguments, dict) else ""

        return f"[{', '.join(f'{name}({keywords(arguments)})' for name, arguments in calls)}]"

    def parse_answer(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        if (yield from scanner.is_next(*(f"[{name}(" for name in self.tools))):
            yield from self.parse_calls(scanner, reply)
        yield from scanner.until(sink=reply.text)

    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[bool]:
        while (yield from scanner.accept("[", ",")) and not (yield from scanner.is_next("]")):
            name, _ = yield from scanner.collect("(")
            reply.start_call(name.strip(), self.new_id())
            while (found := (yield from scanner.collect("=", ")")))[1] == "=":
                reply.key(found[0].strip(", \n"))
                if quote := (yield from scanner.accept('"', "'")):
                    yield from _parse_string(scanner, reply, quote)
                else:
                    yield from scanner.value((parts := list[str]()).append)
                    reply.arguments(to_json(decode_value("".join(parts))))
            reply.end_keys()
        yield from scanner.accept("]")
        return True

    def call_grammar(self, lark: Lark, name: str) -> str:
        def value(schema: Schema) -> str:
            if schema["type"] in ("boolean", "null"):
                constants = schema.get("enum", [True, False] if schema["type"] == "boolean" else [None])
                return either(*(literal(repr(constant)) for constant in constants))
            return lark.json(nested(schema, self.tools[name]))

        # From the last argument back: the rest as they follow another, and as they start the list.
        following = first = '")"'
        for key, schemas, is_required in reversed(list(self.parameters(name))):
            rest = lark.rule(f"{literal(f'{key}=')} {either(*map(value, schemas))} {following}")
            following = lark.rule(f'", " {rest}' + ("" if is_required else f" | {following}"))
            first = rest if is_required else lark.rule(f"{rest} | {first}")
        return f"{literal(f'{name}(')} {first}"

    def around_value(self, lark: Lark, key: str, kind: str) -> tuple[str, str]:
        return literal(f"{key}="), ""


def _parse_string(scanner: Scanner, reply: Reply, quote: str) -> Parsing[None]:
    reply.arguments('"')
    while (yield from scanner.until(quote, "\\", sink=reply.in_string)) != quote:
        letter = yield from scanner.read(1)
        digits = yield from scanner.read(_DIGITS.get(letter, 0))
        if re.fullmatch("[0-9a-fA-F]+", digits) and int(digits, 16) < 0x110000:
            reply.arguments(json.dumps(chr(int(digits, 16)))[1:-1])
        else:
            reply.in_string(_ESCAPES.get(letter, f"\\{letter}{digits}"))
    reply.arguments('"')
