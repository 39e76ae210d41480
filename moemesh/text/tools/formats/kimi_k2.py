"""Kimi-K2's calls: a section in which each call's heading, as in functions.f:0, is also its id."""

import re
import string
from collections.abc import Sequence
from functools import cached_property

from moemesh.text.grammars.lark import literal
from moemesh.text.streaming.scanner import Parsing, Scanner
from moemesh.text.streaming.writer import ReplyWriter
from moemesh.text.tools.calls import Call
from moemesh.text.tools.declarations import is_name
from moemesh.text.tools.headed import HeadedFormat
from moemesh.text.tools.json_objects import read_name

_NUMBERED = re.compile(r"(?P<name>.*?)[:._/-]+(?P<number>[0-9]+)")


class KimiK2(HeadedFormat):
    """<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|>, inside a section."""

    section_begin = "<|tool_calls_section_begin|>"
    call_begin = "<|tool_call_begin|>"
    arguments_begin = "<|tool_call_argument_begin|>"
    call_end = "<|tool_call_end|>"
    closer = "<|tool_calls_section_end|>"

    markers = (section_begin, call_begin, arguments_begin, call_end, closer)
    tags = ("<|tool_call_section_begin|>", "<|tool_call_section_end|>")  # as the model sometimes misspells them
    openers = (section_begin, call_begin, tags[0])
    calls_while_thinking = True

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        return ("functions.",)

    def read_heading(self, scanner: Scanner) -> Parsing[str]:
        heading = yield from read_name(scanner)
        if heading.endswith(":"):  # there is a space before the number
            heading += yield from read_name(scanner)
        return heading

    def start_headed_call(self, reply: ReplyWriter, heading: str) -> bool:
        """The id gets the usual form, since the model will read it in the next prompt."""
        heading = self._punctuated(heading)
        numbered = _NUMBERED.fullmatch(heading)
        unnumbered = numbered["name"] if numbered else heading
        name_if_usual = heading.removeprefix("functions.").rsplit(":", 1)[0]
        name = self.names.find(name_if_usual, heading, unnumbered)
        if name is None:
            name = name_if_usual
        if not is_name(name):
            return False

        is_only_name = ":" not in heading and self.names.find(heading) == name  # as for a tool named get_2
        number = numbered["number"] if numbered and not is_only_name else reply.num_calls
        reply.start_call(name, f"functions.{name}:{number}")
        return True

    def _punctuated(self, heading: str) -> str:
        """Mends a heading that has lost all its punctuation, as in functionsf0."""
        if not (heading.startswith("functions") and heading.isalnum()):
            return heading

        first_digit = len(heading.rstrip(string.digits))
        for number_start in reversed(range(first_digit, len(heading))):  # a name may end in digits too
            name = self.names.find(heading[len("functions") : number_start])
            if name:
                return f"functions.{name}:{heading[number_start:]}"
        return heading

    @classmethod
    def write_calls(cls, calls: Sequence[Call]) -> str:
        text = cls.section_begin
        for call in calls:
            heading = f"functions.{call.name}:{call.number}"
            text += f"{cls.call_begin}{heading}{cls.arguments_begin}{call.arguments_text}{cls.call_end}"
        return text + cls.closer

    def inner_grammar(self, name: str, arguments_begin: str, arguments: str) -> str:
        heading = literal(f"functions.{name}:")
        return f"{heading} /[0-9]{{1,4}}/ {arguments_begin} {arguments}"
