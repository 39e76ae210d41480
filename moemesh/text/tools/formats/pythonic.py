"""Calls written as Python: [f(a=1), g(b="x")]. Nothing is evaluated."""

import re
from functools import cached_property

from moemesh.text.grammars.lark import Lark, either, literal
from moemesh.text.grammars.schemas import Schema
from moemesh.text.reply import Reply, join
from moemesh.text.streaming.scanner import STAND_INS, Parsing, Scanner
from moemesh.text.tools.declarations import MAX_NAME, NAME_LETTERS
from moemesh.text.tools.loose_json import copy_value
from moemesh.text.tools.parameters import FREE_KEY, Choice, Parameters, Signatures
from moemesh.text.tools.unmarked import UnmarkedFormat

_KEY_LETTERS = re.compile(rf"""[^=,(){{}}"'\n{STAND_INS}]*""")
_FENCES = ("```python", "```")
_LITERAL_STARTS = (*"\"'[{(-0123456789", "True", "False", "None")


class Pythonic(UnmarkedFormat):
    markers = ("<|python_tag|>", "<|python_start|>", "<|python_end|>")
    openers = markers[:2]
    bracket = "["
    separator = ", "
    closer = "]"

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        return "[", *_FENCES, *self.headings

    @cached_property
    def headings(self) -> tuple[str, ...]:
        return tuple(map(self.heading, self.tools))

    @cached_property
    def _signatures(self) -> Signatures:
        return Signatures(self.tools)

    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        yield from scanner.accept("[")
        yield from self._parse_list(scanner, reply)

    def parse_bare_calls(self, scanner: Scanner, reply: Reply, is_first: bool) -> Parsing[None]:
        """Code that uses a tool is no call, so calls in a fence or without their bracket must be the whole answer."""
        if (yield from scanner.accept("[")):
            yield from self._parse_list(scanner, reply)
        elif is_first:
            trial = Reply()
            yield from scanner.accept(*_FENCES)
            yield from self.parse_calls(scanner, trial)
            yield from scanner.accept("```")
            if trial.calls and (yield from scanner.is_at_end()):
                reply.add_calls(join(trial.pieces).tool_calls)

    def _parse_list(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        if not (yield from self._parse_call(scanner, reply, must_be_declared=True)):
            return
        while True:
            has_comma = yield from scanner.accept(",")
            mark = scanner.mark()
            if not (yield from self._parse_call(scanner, reply, must_be_declared=not has_comma)):
                scanner.rewind(mark)
                break
        yield from scanner.accept("]")

    def _parse_call(self, scanner: Scanner, reply: Reply, *, must_be_declared: bool) -> Parsing[bool]:
        yield from scanner.skip_space()
        written = yield from scanner.span(NAME_LETTERS, MAX_NAME)
        if not written or not (yield from scanner.accept("(", after_space=False)):
            return False
        key = yield from _read_keyword(scanner)
        if key is None and not (yield from scanner.is_next(")", *_LITERAL_STARTS)):
            return False
        name = self.start_call(reply, written, must_be_declared=must_be_declared)
        if name is None:
            return False

        positions = iter(self._signatures.keys(name))
        while True:
            if key is None and (yield from scanner.is_next(*_LITERAL_STARTS)):
                key = next(positions, None)
            if key is None:
                break
            reply.key(key)
            yield from copy_value(scanner, reply.arguments)
            yield from scanner.accept(",")
            key = yield from _read_keyword(scanner)
        reply.end_keys()
        yield from scanner.accept(")")
        return True

    def heading(self, name: str) -> str:
        return f"{name}("

    def arguments_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        parameters = Parameters(name, schema)

        def value(choice: Choice) -> str:
            if choice.type not in ("boolean", "null"):
                return lark.simple_json(parameters.schema_of(choice))
            constants = choice.values or ([True, False] if choice.type == "boolean" else [None])
            return either(*(literal(repr(constant)) for constant in constants))

        forms = []
        for form in parameters.forms():
            # From the last argument back: the rest as they follow another, and as they start the list.
            following = '")"'
            first = '")"'
            for key, choices, is_required in reversed(form):
                keyword = lark.terminal(f'{FREE_KEY} "="') if key is None else literal(f"{key}=")
                argument = f"{keyword} {either(*map(value, choices))}"
                repeats = f'(", " {argument})*' if key is None and not is_required else ""
                rest = lark.rule(f"{argument} {repeats} {following}")
                following = lark.rule(f'", " {rest}' + ("" if is_required else f" | {following}"))
                first = rest if is_required else lark.rule(f"{rest} | {first}")
            forms.append(first)
        return either(*forms)


def _read_keyword(scanner: Scanner) -> Parsing[str | None]:
    """A key and its equals sign, or else nothing."""
    mark = scanner.mark()
    yield from scanner.skip_space()
    key = yield from scanner.span(_KEY_LETTERS, MAX_NAME)
    if key and (yield from scanner.accept("=", after_space=False)):
        return key.strip()
    scanner.rewind(mark)
    return None
