"""Llama 3's calls: JSON objects that need no marker."""

from collections.abc import Sequence
from functools import cached_property

from moemesh.text.grammars.lark import Lark
from moemesh.text.grammars.schemas import Schema
from moemesh.text.streaming.scanner import Parsing, Scanner
from moemesh.text.streaming.writer import ReplyWriter, to_json
from moemesh.text.tools.calls import Call
from moemesh.text.tools.json_objects import OBJECT_STARTS, Proof, parse_objects
from moemesh.text.tools.unmarked import UnmarkedFormat


class Llama(UnmarkedFormat):
    """{"name": "f", "parameters": {"a": 1}}, which some models announce with a token."""

    openers = ("<|python_tag|>", "<|python_start|>")
    markers = (*openers, "<|python_end|>")
    separator = ";"

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        return OBJECT_STARTS

    def parse_calls(self, scanner: Scanner, reply: ReplyWriter) -> Parsing[None]:
        return parse_objects(self, scanner, reply)

    def parse_bare_calls(self, scanner: Scanner, reply: ReplyWriter, is_first: bool) -> Parsing[None]:
        proof = Proof.KEYS if is_first else Proof.NAME
        return parse_objects(self, scanner, reply, proof)

    @classmethod
    def write_calls(cls, calls: Sequence[Call]) -> str:
        return "; ".join(call.to_json(arguments_key="parameters") for call in calls)

    def heading(self, name: str) -> str:
        return f'{{"name": {to_json(name)}, "parameters":'

    def arguments_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        return f'" " {lark.json(parameters)} "}}"'
