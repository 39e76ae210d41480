"""Calls written as Python, as Llama 4 writes them. Nothing is evaluated."""

import json
import re
from collections.abc import Sequence
from functools import cached_property

from moemesh.text.grammars.lark import Lark, either, literal
from moemesh.text.grammars.schemas import Schema
from moemesh.text.streaming.scanner import STAND_INS, Parsing, Scanner
from moemesh.text.streaming.writer import ReplyWriter
from moemesh.text.tokenizers.markers import BREAK
from moemesh.text.tools.calls import Call
from moemesh.text.tools.declarations import MAX_NAME, NAME_LETTERS
from moemesh.text.tools.loose_json import copy_value
from moemesh.text.tools.parameters import FREE_KEY, Parameter, Parameters, Signatures
from moemesh.text.tools.unmarked import UnmarkedFormat
from moemesh.text.tools.value_types import ValueType

_KEY_LETTERS = re.compile(rf"""[^=,(){{}}"'\n{STAND_INS}]*""")
_FENCES = ("```python", "```")
_LITERAL_STARTS = (*"\"'[{(-0123456789", "True", "False", "None")
_CONSTANTS: dict[str, list[bool | None]] = {"boolean": [True, False], "null": [None]}  # which JSON spells otherwise


class Pythonic(UnmarkedFormat):
    """[f(a=1), g(b="x")]"""

    openers = ("<|python_tag|>", "<|python_start|>")
    markers = (*openers, "<|python_end|>")
    bracket = "["
    separator = ", "
    closer = "]"

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        return "[", *_FENCES, *self.headings

    @cached_property
    def headings(self) -> tuple[str, ...]:
        return tuple(self.heading(name) for name in self.tools)

    def heading(self, name: str) -> str:
        return f"{name}("

    @cached_property
    def _signatures(self) -> Signatures:
        return Signatures(self.tools)

    # Parsing

    def parse_calls(self, scanner: Scanner, reply: ReplyWriter) -> Parsing[None]:
        yield from scanner.accept("[")
        yield from self._parse_list(scanner, reply)

    def parse_bare_calls(self, scanner: Scanner, reply: ReplyWriter, is_first: bool) -> Parsing[None]:
        """Code that uses a tool is no call, so calls in a fence or without their bracket must be the whole answer."""
        if (yield from scanner.accept("[")):
            yield from self._parse_list(scanner, reply)
        elif is_first:
            trial = ReplyWriter()
            yield from scanner.accept(*_FENCES)
            yield from self.parse_calls(scanner, trial)
            yield from scanner.accept("```")
            if trial.num_calls and (yield from scanner.is_at_end()):
                reply.add_calls(trial.whole_calls())

    def _parse_list(self, scanner: Scanner, reply: ReplyWriter) -> Parsing[None]:
        is_call = yield from self._parse_call(scanner, reply, must_be_declared=True)
        if not is_call:
            return
        while True:
            has_comma = yield from scanner.accept(",")
            mark = scanner.mark()
            is_call = yield from self._parse_call(scanner, reply, must_be_declared=not has_comma)
            if not is_call:
                scanner.rewind(mark)
                break
        yield from scanner.accept("]")

    def _parse_call(self, scanner: Scanner, reply: ReplyWriter, *, must_be_declared: bool) -> Parsing[bool]:
        """Returns whether it has read a call."""
        yield from scanner.skip_space()
        written = yield from scanner.read_span(NAME_LETTERS, MAX_NAME)
        if not written or not (yield from scanner.accept("(", after_space=False)):
            return False
        key = yield from _read_keyword(scanner)
        if key is None and not (yield from scanner.is_next(")", *_LITERAL_STARTS)):
            return False
        name = self.start_call(reply, written, must_be_declared=must_be_declared)
        if name is None:
            return False

        positional_keys = iter(self._signatures.keys(name))
        while True:
            if key is None and (yield from scanner.is_next(*_LITERAL_STARTS)):
                key = next(positional_keys, None)
            if key is None:
                break
            reply.start_argument(key)
            yield from copy_value(scanner, reply.add_arguments)
            yield from scanner.accept(",")
            key = yield from _read_keyword(scanner)
        reply.end_arguments()
        yield from scanner.accept(")")
        return True

    # Writing

    @classmethod
    def write_calls(cls, calls: Sequence[Call]) -> str:
        written = []
        for call in calls:
            arguments = ", ".join(f"{key}={_to_python(value)}" for key, value in call.keyed_arguments.items())
            name = call.name.replace("]", f"{BREAK}]")  # after the list's bracket, `INST]` would make a marker
            written.append(f"{name}({arguments})")
        return "[" + ", ".join(written) + "]"

    # Grammars

    def arguments_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        parameters = Parameters(name, schema)
        overloads = [_overload_grammar(lark, parameters, overload) for overload in parameters.overloads()]
        return either(*overloads)


def _read_keyword(scanner: Scanner) -> Parsing[str | None]:
    """Reads a key and its equals sign, or else nothing."""
    mark = scanner.mark()
    yield from scanner.skip_space()
    key = yield from scanner.read_span(_KEY_LETTERS, MAX_NAME)
    if key and (yield from scanner.accept("=", after_space=False)):
        return key.strip()
    scanner.rewind(mark)
    return None


def _to_python(value: object) -> str:
    """A JSON value as Python, with strings in double quotes, as the models write them."""
    if isinstance(value, dict):
        members = [f"{_to_python(key)}: {_to_python(item)}" for key, item in value.items()]
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_to_python, value)) + "]"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return repr(value)


def _overload_grammar(lark: Lark, parameters: Parameters, overload: list[Parameter]) -> str:
    """The arguments and the closing parenthesis. A comma stands only between two, so it is built from the last back."""
    as_first = '")"'  # the remaining arguments, if none has been written yet
    as_later = '")"'  # the same, if one has
    for parameter in reversed(overload):
        is_free = parameter.key is None
        keyword = lark.terminal(f'{FREE_KEY} "="') if is_free else literal(f"{parameter.key}=")
        values = [_value_grammar(lark, parameters, value_type) for value_type in parameter.types]
        argument = f"{keyword} {either(*values)}"
        repeats = f'(", " {argument})*' if is_free and not parameter.is_required else ""

        from_here = lark.rule(f"{argument} {repeats} {as_later}")
        if parameter.is_required:
            as_later = lark.rule(f'", " {from_here}')
            as_first = from_here
        else:
            as_later = lark.rule(f'", " {from_here} | {as_later}')
            as_first = lark.rule(f"{from_here} | {as_first}")
    return as_first


def _value_grammar(lark: Lark, parameters: Parameters, value_type: ValueType) -> str:
    if value_type.name not in _CONSTANTS:
        return lark.simple_json(parameters.schema_of(value_type))
    constants = value_type.values if value_type.values else _CONSTANTS[value_type.name]
    spellings = [literal(repr(constant)) for constant in constants]
    return either(*spellings)
