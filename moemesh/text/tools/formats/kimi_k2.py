"""The formats with a section of calls, each of which has a heading and then its arguments in JSON."""

import re
import string
from functools import cached_property

from moemesh.text.grammars.lark import Lark, literal
from moemesh.text.grammars.schemas import Schema
from moemesh.text.reply import Reply
from moemesh.text.streaming.scanner import Parsing, Scanner
from moemesh.text.tools.base import ToolFormat
from moemesh.text.tools.declarations import is_name
from moemesh.text.tools.json_objects import FENCES, parse_arguments, parse_objects, read_name

_NUMBERED = re.compile(r"(?P<name>.*?)[:._/-]+(?P<number>[0-9]+)")


class KimiK2(ToolFormat):
    """The heading, as in functions.f:0, is also the call's id."""

    markers = (
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    )
    tags: tuple[str, ...] = ("<|tool_call_section_begin|>", "<|tool_call_section_end|>")
    openers: tuple[str, ...] = (*markers[:2], tags[0])
    closer = markers[-1]
    calls_while_thinking = True

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        return ("functions.",)

    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        """Reads to the end of the section, so that a call in it needs no marker of its own."""
        yield from scanner.accept(self.markers[1])
        if (yield from scanner.is_next("{", "[", *FENCES)):
            yield from parse_objects(self, scanner, reply)
        else:
            yield from self._parse_section(scanner, reply, is_bare=False)

    def parse_bare_calls(self, scanner: Scanner, reply: Reply, is_first: bool) -> Parsing[None]:
        return self._parse_section(scanner, reply, is_bare=True)

    def _parse_section(self, scanner: Scanner, reply: Reply, *, is_bare: bool) -> Parsing[None]:
        _, begin, middle, end, _ = self.markers
        while True:
            mark = scanner.mark()
            yield from scanner.accept(begin)
            heading = yield from self.read_heading(scanner)
            has_middle = scanner.has_read(middle, mark) or (yield from scanner.is_next(middle))
            has_arguments = not is_bare and (yield from scanner.is_next("{", end, self.closer, *FENCES))
            if not (has_middle or has_arguments) or not self.start_headed_call(reply, heading):
                scanner.rewind(mark)
                return
            yield from scanner.accept_all(middle)
            yield from parse_arguments(scanner, reply)
            yield from scanner.accept("```")
            yield from scanner.accept_all(end)
            is_bare = not (yield from scanner.is_next(begin))

    def read_heading(self, scanner: Scanner) -> Parsing[str]:
        heading = yield from read_name(scanner)
        if heading.endswith(":"):  # a space before the number
            heading += yield from read_name(scanner)
        return heading

    def start_headed_call(self, reply: Reply, heading: str) -> bool:
        """The id gets the usual form, since the model will read it in the next prompt."""
        heading = self._punctuated(heading)
        numbered = _NUMBERED.fullmatch(heading)
        stem = numbered["name"] if numbered else heading
        as_usual = heading.removeprefix("functions.").rsplit(":", 1)[0]
        name = self.names.find(as_usual, heading, stem) or as_usual
        if not is_name(name):
            return False
        is_numbered = ":" in heading or self.names.find(heading) != name
        number = numbered["number"] if numbered and is_numbered else reply.calls
        reply.start_call(name, f"functions.{name}:{number}")
        return True

    def _punctuated(self, heading: str) -> str:
        """From a heading that has lost all its punctuation, as in functionsf0."""
        if heading.startswith("functions") and heading.isalnum():
            for end in range(len(heading) - 1, len(heading.rstrip(string.digits)) - 1, -1):
                if name := self.names.find(heading[len("functions") : end]):
                    return f"functions.{name}:{heading[end:]}"
        return heading

    def call_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        begin, middle, end = map(lark.markup, self.markers[1:4])
        return f"{begin} {self.inner_grammar(name, middle, lark.json(parameters))} {end}"

    def inner_grammar(self, name: str, middle: str, arguments: str) -> str:
        return f"{literal(f'functions.{name}:')} /[0-9]{{1,4}}/ {middle} {arguments}"


class DeepSeek(KimiK2):
    """From V3.1 on, the heading is the name."""

    markers = (
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    )
    # The distilled models have no tokens for the markers, and misspell the first.
    tags = ("<｜tool_calls_begin｜>", "<｜tool calls begin｜>", "<｜tool\\_calls\\_begin｜>", "<｜tool▁calls｜>")
    openers = (*markers[:2], *tags)
    closer = markers[-1]
    calls_while_thinking = False

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        return tuple(name + self.markers[2] for name in ("function", *self.tools))

    def read_heading(self, scanner: Scanner) -> Parsing[str]:
        """In either layout, since each model sometimes writes the other's."""
        heading = yield from read_name(scanner)
        if heading == "function":
            yield from scanner.accept_all(self.markers[2])
            return (yield from read_name(scanner)) or heading
        if heading.startswith("function") and heading not in self.tools:  # the separator is missing
            return self.names.find(heading.removeprefix("function")) or heading
        return heading

    def start_headed_call(self, reply: Reply, heading: str) -> bool:
        return self.start_call(reply, heading, must_be_declared=heading == "function") is not None

    def inner_grammar(self, name: str, middle: str, arguments: str) -> str:
        return f"{literal(name)} {middle} {arguments}"


class DeepSeekV3(DeepSeek):
    """In V3 and R1 the heading is "function", and the name follows it, above a fenced block."""

    separator = "\n"

    def inner_grammar(self, name: str, middle: str, arguments: str) -> str:
        return f'"function" {middle} {literal(f"{name}\n```json\n")} {arguments} {literal("\n```")}'
