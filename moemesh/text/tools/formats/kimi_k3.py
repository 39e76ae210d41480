"""Kimi-K3's replies, which are nested elements throughout."""

import html
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from moemesh.text.chat.kimi_k3 import CLOSE, OPEN, SEPARATOR, escape_attribute
from moemesh.text.grammars.lark import Lark, either, literal
from moemesh.text.grammars.schemas import Schema
from moemesh.text.reply import Prose, Reply
from moemesh.text.streaming.scanner import STAND_INS, EndOfReply, Parsing, Scanner
from moemesh.text.tools.declarations import Tools
from moemesh.text.tools.json_objects import parse_arguments
from moemesh.text.tools.keyed import KeyedFormat
from moemesh.text.tools.parameters import Choice

_ELEMENTS = ("think", "response", "message", "tools", "call", "argument", "json")
_ATTRIBUTE = re.compile(r"""(\w+)=(?:"([^"]*)"?|'([^']*)'?|(\S+))""")
_WHOLE_ATTRIBUTES = re.compile(r'^(?: \w+="[^"]*")*')
_IN_TAG = re.compile(f"[^<\n{STAND_INS}]*")
_UNOPENED_TAGS = tuple(element + SEPARATOR for element in _ELEMENTS)
_MAX_TAG = 2048


def _opening(tag: str) -> str:
    return f"{OPEN}{tag}{SEPARATOR}"


def _closing(tag: str) -> str:
    return f"{CLOSE}{tag}{SEPARATOR}"


class _Tag(NamedTuple):
    name: str
    attributes: dict[str, str]


class KimiK3(KeyedFormat):
    """The reply starts inside the element that the prompt opened. Any tag that does not belong in one ends it."""

    markers = (OPEN, CLOSE, SEPARATOR)
    openers = (_opening("tools"),)
    closer = _closing("tools")
    value_closer = _closing("argument")
    after_value = (OPEN, CLOSE)
    next_value = after_value

    @classmethod
    def all_markers(cls) -> tuple[str, ...]:
        return cls.markers

    @classmethod
    def opens_reasoning(cls, end_of_prompt: str) -> bool:
        return end_of_prompt.endswith(_opening("think"))

    def parse(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        text = Prose(reply.text)
        reasoning = Prose(reply.reasoning)
        prose = reasoning if self.thinks else text
        with suppress(EndOfReply):
            while marker := (yield from self._parse_prose(scanner, prose)):
                calls_before = reply.calls
                yield from self.parse_calls(scanner, reply)
                if reply.calls > calls_before:
                    text.gap()
                    prose = text
                    continue
                prose.flush()
                yield from scanner.accept(marker)
                if marker != SEPARATOR:
                    tag = yield from _read_tag(scanner)
                    prose = reasoning if (marker, tag.name) == (OPEN, "think") else text
        prose.flush()
        scanner.take_rest()  # at most the start of a tag

    def _parse_prose(self, scanner: Scanner, prose: Prose) -> Parsing[str | None]:
        """Up to the next marker, which it returns."""
        try:
            yield from scanner.accept(*_UNOPENED_TAGS, after_space=False)
            return (yield from scanner.find(*self.markers, sink=prose.add))
        except EndOfReply:
            prose.add(scanner.take_rest())
            raise

    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        """Calls in a row, with or without the element around them."""
        while True:
            mark = scanner.mark()
            yield from scanner.accept(self.openers[0])
            tag = yield from _accept_opening(scanner, "call")
            name = tag and self.start_call(reply, tag.attributes.get("tool") or tag.attributes.get("name", ""))
            if not name:
                scanner.rewind(mark)
                return
            if (yield from _accept_opening(scanner, "json")) or (yield from scanner.is_next("{")):
                yield from parse_arguments(scanner, reply)
            else:
                yield from self._parse_arguments(scanner, reply, name)
            yield from scanner.accept_all(_closing("json"), _closing("call"))

    def _parse_arguments(self, scanner: Scanner, reply: Reply, name: str) -> Parsing[None]:
        closers = (self.value_closer, f"{CLOSE}argument", f"argument{SEPARATOR}", CLOSE + SEPARATOR)
        while tag := (yield from _accept_opening(scanner, "argument")):
            key = tag.attributes.get("key") or tag.attributes.get("name", "")
            reply.key(key)
            choices = _narrowed(self.signatures.choices(name, key), tag.attributes.get("type"))
            yield from self.parse_value(scanner, reply, choices, closers, partial(_is_element, scanner))
            yield from scanner.accept_all(*closers, CLOSE + self.value_closer, SEPARATOR)
        reply.end_keys()

    def reply_grammar(self, lark: Lark, text: str | None, calls: str | None) -> str:
        end = lark.markup(_closing("response"))
        answer = either(*filter(None, (text and f"{text} ({end})?", calls and f"{end} {calls}")))
        return self._after_thinking(lark, answer)

    def free_reply_grammar(self, lark: Lark, tools: Tools, *, many: bool) -> str:
        ending = either(self.calls_grammar(lark, tools, many=many), lark.markup(_closing("message")))
        return self._after_thinking(lark, f"{lark.anything_until(_closing('response'), OPEN)} {ending}?")

    def _after_thinking(self, lark: Lark, answer: str) -> str:
        return f"{lark.anything_until(_closing('think') + _opening('response'))} {answer}" if self.thinks else answer

    def call_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        start = lark.markup(f'{OPEN}call tool="{name}" index="')
        heading = f"{start} /[1-9][0-9]?/ {lark.markup(f'"{SEPARATOR}')}"
        return f"{heading} {self.arguments_grammar(lark, name, parameters)} {lark.markup(_closing('call'))}"

    def rivals(self, choices: Sequence[Choice]) -> Sequence[Choice]:
        return ()  # the tag gives the type

    def key_grammar(self, key: str) -> str:
        return literal(escape_attribute(key))

    def before_value(self, lark: Lark, key: str, kind: str) -> str:
        typed = literal(f'" type="{_written_type(kind)}"')
        tag = lark.terminal(f"""{literal('argument key="')} {key} {typed}""")
        return f"{lark.markup(OPEN)} {tag} {lark.markup(SEPARATOR)}"


def _written_type(kind: str) -> str:
    return "number" if kind == "integer" else kind


def _narrowed(choices: Sequence[Choice], kind: str | None) -> Sequence[Choice]:
    """The type in the tag decides among those that the schema allows."""
    return [choice for choice in choices if _written_type(choice.type) == _written_type(kind or "")] or choices


def _accept_opening(scanner: Scanner, element: str) -> Parsing[_Tag | None]:
    """The tag that opens `element`, even without its first marker; or else nothing."""
    mark = scanner.mark()
    has_marker = yield from scanner.accept(OPEN)
    yield from scanner.accept(OPEN)
    if (yield from scanner.is_next(element)):
        tag = yield from _read_tag(scanner)
        if has_marker or scanner.has_read(SEPARATOR, mark):
            return tag
    scanner.rewind(mark)
    return None


def _is_element(scanner: Scanner, marker: str) -> Parsing[bool]:
    return scanner.is_token(marker) or (yield from scanner.is_next(*_ELEMENTS)) is not None


def _read_tag(scanner: Scanner) -> Parsing[_Tag]:
    """From after its first marker. Without its last, a tag ends with its name or its last attribute."""
    name = yield from scanner.accept(*_ELEMENTS)
    mark = scanner.mark()
    rest = yield from scanner.span(_IN_TAG, _MAX_TAG)
    attributes = {key: html.unescape("".join(value)) for key, *value in _ATTRIBUTE.findall(rest)}
    is_closed = yield from scanner.accept(SEPARATOR, after_space=False)
    if name and not attributes and rest.strip():  # words after a tag that lacks its end
        scanner.rewind(mark)
    elif not is_closed:
        scanner.rewind(mark)
        yield from scanner.accept(_WHOLE_ATTRIBUTES.findall(rest)[0], after_space=False)
    while (yield from scanner.accept(SEPARATOR, after_space=False)):
        pass
    return _Tag(name or "", attributes)
