"""What the formats share that give each argument a key and a value of its own, with strings left unquoted."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

from moemesh.text.grammars.lark import ANYTHING, Lark, either, literal
from moemesh.text.grammars.schemas import Schema
from moemesh.text.reply import Reply
from moemesh.text.streaming.scanner import EndOfReply, Parsing, Scanner, Sink
from moemesh.text.tools.base import ToolFormat
from moemesh.text.tools.loose_json import copy_value
from moemesh.text.tools.parameters import FREE_KEY, Choice, Parameters, Signatures
from moemesh.text.tools.raw_values import ValueWriter, string_grammar

MAX_TAGS_AHEAD = 64  # in the search for a value's closer, which would otherwise take quadratic time

type IsKey = Callable[[str], Parsing[bool]]  # whether one of `next_value`, just read, does start another value


class KeyedFormat(ToolFormat):
    value_closer: str
    after_value: tuple[str, ...]  # the tags that may follow the closer, and so end a value that lacks it
    next_value: tuple[str, ...]  # those that may show that another value has begun

    @cached_property
    def signatures(self) -> Signatures:
        return Signatures(self.tools)

    def parse_value(
        self, scanner: Scanner, reply: Reply, choices: Sequence[Choice], closers: tuple[str, ...], is_key: IsKey
    ) -> Parsing[None]:
        """Reads a value and its closer. The first of `closers` is the usual one."""
        types = {choice.type for choice in choices}
        if "string" not in types and types & {"object", "array"} and (yield from _is_container_next(scanner)):
            yield from copy_value(scanner, reply.arguments)
            yield from self._read_to_end(scanner, len, closers, is_key)
        else:
            writer = ValueWriter(reply, choices)
            yield from self._read_to_end(scanner, writer.add, closers, is_key)
            writer.close()

    def _read_to_end(self, scanner: Scanner, sink: Sink, closers: tuple[str, ...], is_key: IsKey) -> Parsing[None]:
        """A value may lack its closer, or hold the format's own tags, as a file about the format does."""
        if self.is_enforced:
            yield from scanner.until(closers[0], sink=sink)
            return
        ends = (*closers, *self.after_value, *(f"\n{tag}" for tag in self.after_value))
        while tag := (yield from scanner.find(*ends, sink=sink)):
            mark = scanner.mark()
            scanner.skip(tag)
            is_end = True
            with suppress(EndOfReply):
                if tag.lstrip() in self.next_value:
                    is_end = yield from is_key(tag)
                elif tag not in closers or not (yield from self._is_surely_closed(scanner, tag)):
                    is_end = not (yield from self._reach_closer(scanner, closers, is_key))
            if is_end:
                scanner.rewind(mark)
                yield from scanner.accept(*closers, after_space=False)
                return
            sink(scanner.spelt(scanner.since(mark)))

    def _is_surely_closed(self, scanner: Scanner, closer: str) -> Parsing[bool]:
        if scanner.is_token(closer) or closer.strip() != self.value_closer.strip():
            return True
        return (yield from scanner.is_next(closer.strip(), *self.after_value)) is not None

    def _reach_closer(self, scanner: Scanner, closers: tuple[str, ...], is_key: IsKey) -> Parsing[bool]:
        """Whether a closer comes before another value starts."""
        for _ in range(MAX_TAGS_AHEAD):
            tag = yield from scanner.find(*closers, *self.next_value, *self.openers)
            if tag is None or tag in closers:
                return tag is not None
            scanner.skip(tag)
            if tag in self.next_value and (yield from is_key(tag)):
                break
        return False

    def arguments_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        parameters = Parameters(name, schema)
        forms = []
        for form in parameters.forms():
            parts = []
            for key, choices, is_required in form:
                key_grammar = FREE_KEY if key is None else self.key_grammar(key)
                options = [self._argument_grammar(lark, parameters, key_grammar, one, choices) for one in choices]
                parts.append(either(*options) + ("" if is_required else "*" if key is None else "?"))
            forms.append(" ".join(parts) or '""')
        return either(*forms)

    def _argument_grammar(
        self, lark: Lark, parameters: Parameters, key: str, choice: Choice, choices: Sequence[Choice]
    ) -> str:
        start = self.before_value(lark, key, choice.type)
        end = self.value_closer
        if choice.type != "string":
            return f"{start} {lark.simple_json(parameters.schema_of(choice))} {lark.markup(end)}"
        text = string_grammar(choice, self.rivals(choices))
        if end.startswith(tuple(lark.marker_tokens)):
            return f"{start} {lark.terminal(text)} {lark.markup(end)}"
        text = lark.terminal(f"{text} & ~({ANYTHING} {literal(end)} {ANYTHING})")
        return f"{start} {lark.rule(f'{text} {literal(end)}', '[lazy]')}"

    def rivals(self, choices: Sequence[Choice]) -> Sequence[Choice]:
        """The choices that a string could be taken for."""
        return choices

    def key_grammar(self, key: str) -> str:
        return literal(key)

    @abstractmethod
    def before_value(self, lark: Lark, key: str, kind: str) -> str:
        """The grammar of what precedes a value, given that of its key."""


def _is_container_next(scanner: Scanner) -> Parsing[bool]:
    """Whether a value starts as JSON or Python does, and not as "[draft] notes" does."""
    mark = scanner.mark()
    is_container = (yield from scanner.accept("[", "{")) and (yield from scanner.is_next(*"\"'[{"))
    scanner.rewind(mark)
    return bool(is_container)
