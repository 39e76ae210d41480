"""The formats in which a call is one JSON object, with its name and its arguments."""

import secrets
from functools import cached_property

from moemesh.text.grammars.lark import SPACE, Lark, literal
from moemesh.text.grammars.schemas import Schema
from moemesh.text.grammars.simple_schemas import simplify
from moemesh.text.reply import Reply, to_json
from moemesh.text.streaming.scanner import Parsing, Scanner
from moemesh.text.tools.base import ToolFormat
from moemesh.text.tools.declarations import Tools
from moemesh.text.tools.formats.qwen_coder import QwenCoder
from moemesh.text.tools.json_objects import (
    FENCES,
    TOOL_LIST,
    Proof,
    parse_arguments,
    parse_objects,
    parse_unannounced_objects,
    read_name,
)
from moemesh.text.tools.unmarked import UnmarkedFormat

_OBJECT_STARTS = ("{", "[", *FENCES)


class Qwen(ToolFormat):
    """<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"""

    markers: tuple[str, ...] = ("<tool_call>", "</tool_call>")
    openers: tuple[str, ...] = ("<tool_call>",)
    separator = "</tool_call>\n<tool_call>"
    closer = "</tool_call>"

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        return *_OBJECT_STARTS, TOOL_LIST

    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        if (yield from scanner.is_next(*_OBJECT_STARTS)):
            yield from parse_objects(self, scanner, reply)
        elif (yield from scanner.is_next("<function=")):
            yield from self._as_xml.parse_calls(scanner, reply)
        else:
            name = yield from read_name(scanner)
            if (yield from self.reach_arguments(scanner)) and self.start_call(reply, name):
                yield from parse_arguments(scanner, reply)

    def reach_arguments(self, scanner: Scanner) -> Parsing[bool]:
        """After a name that stands alone: whether arguments follow."""
        return (yield from scanner.is_next("{")) is not None

    def parse_bare_calls(self, scanner: Scanner, reply: Reply, is_first: bool) -> Parsing[None]:
        return parse_unannounced_objects(self, scanner, reply, is_first)

    @cached_property
    def _as_xml(self) -> QwenCoder:
        return QwenCoder(self.tools)

    def call_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        arguments = simplify(parameters)
        call = {
            "type": "object",
            "$defs": arguments.pop("$defs", {}),
            "properties": {"name": {"const": name}, "arguments": arguments},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        return f"{SPACE} {lark.simple_json(call)} {SPACE}"


class Granite(Qwen):
    """<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]. The small models often spell the marker another way."""

    markers: tuple[str, ...] = ("<|tool_call|>",)
    tags: tuple[str, ...] = ("</tool_call>",)
    openers: tuple[str, ...] = ("<|tool_call|>", "<tool_call>")
    separator = ","
    closer = "]"

    @property
    def triggers(self) -> tuple[str, ...]:
        return self.openers

    def after_opener_grammar(self, lark: Lark, tools: Tools, *, many: bool) -> str:
        return f'{SPACE} "[" {super().after_opener_grammar(lark, tools, many=many)}'


class Mistral(Granite):
    """[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}}]. Later models write [TOOL_CALLS]f[ARGS]{"a": 1}."""

    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    tags = ()
    openers = ("[TOOL_CALLS]",)

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        return *_OBJECT_STARTS, *(f"{name}[ARGS]" for name in self.tools)

    def parse_bare_calls(self, scanner: Scanner, reply: Reply, is_first: bool) -> Parsing[None]:
        if (yield from scanner.is_next(*_OBJECT_STARTS)):
            yield from super().parse_bare_calls(scanner, reply, is_first)
        else:
            yield from self.parse_calls(scanner, reply)

    def reach_arguments(self, scanner: Scanner) -> Parsing[bool]:
        if (yield from scanner.accept("[CALL_ID]")):
            yield from read_name(scanner)
        return bool((yield from scanner.accept("[ARGS]")) or (yield from scanner.is_next("{")))

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9]  # the template refuses any other length


class Llama(UnmarkedFormat):
    """{"name": "f", "parameters": {"a": 1}}, which some models announce with a token."""

    markers = ("<|python_tag|>", "<|python_start|>", "<|python_end|>")
    openers = markers[:2]
    separator = ";"

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        return _OBJECT_STARTS

    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        return parse_objects(self, scanner, reply)

    def parse_bare_calls(self, scanner: Scanner, reply: Reply, is_first: bool) -> Parsing[None]:
        return parse_objects(self, scanner, reply, Proof.KEYS if is_first else Proof.NAME)

    def heading(self, name: str) -> str:
        return f'{{"name": {to_json(name)}, "parameters":'

    def arguments_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        return f"{literal(' ')} {lark.json(parameters)} {literal('}')}"
