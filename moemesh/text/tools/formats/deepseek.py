"""DeepSeek's calls: a section in which each call has a heading, in one of two layouts."""

from collections.abc import Sequence
from functools import cached_property

from moemesh.text.grammars.lark import literal
from moemesh.text.streaming.scanner import Parsing, Scanner
from moemesh.text.streaming.writer import ReplyWriter
from moemesh.text.tools.calls import Call
from moemesh.text.tools.headed import HeadedFormat
from moemesh.text.tools.json_objects import read_name


class DeepSeek(HeadedFormat):
    """From V3.1 on, the heading is the tool's name."""

    section_begin = "<｜tool▁calls▁begin｜>"
    call_begin = "<｜tool▁call▁begin｜>"
    arguments_begin = "<｜tool▁sep｜>"
    call_end = "<｜tool▁call▁end｜>"
    closer = "<｜tool▁calls▁end｜>"

    markers = (section_begin, call_begin, arguments_begin, call_end, closer)
    # The distilled models have no tokens for the markers, and misspell the first.
    tags = ("<｜tool_calls_begin｜>", "<｜tool calls begin｜>", "<｜tool\\_calls\\_begin｜>", "<｜tool▁calls｜>")
    openers = (section_begin, call_begin, *tags)

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        headings = ("function", *self.tools)
        return tuple(heading + self.arguments_begin for heading in headings)

    def read_heading(self, scanner: Scanner) -> Parsing[str]:
        """Reads the name in either layout, since each model sometimes writes the other's."""
        heading = yield from read_name(scanner)
        name = None
        if heading == "function":
            yield from scanner.accept_all(self.arguments_begin)
            name = yield from read_name(scanner)
        elif heading.startswith("function") and heading not in self.tools:  # the marker between them is missing
            name = self.names.find(heading.removeprefix("function"))
        return name if name else heading

    def start_headed_call(self, reply: ReplyWriter, heading: str) -> bool:
        name = self.start_call(reply, heading, must_be_declared=heading == "function")
        return name is not None

    @classmethod
    def write_calls(cls, calls: Sequence[Call]) -> str:
        written = [cls.call_begin + cls.write_inner(call) + cls.call_end for call in calls]
        return cls.section_begin + cls.separator.join(written) + cls.closer

    @classmethod
    def write_inner(cls, call: Call) -> str:
        """What lies between `call_begin` and `call_end`."""
        return f"{call.name}{cls.arguments_begin}{call.arguments_text}"

    def inner_grammar(self, name: str, arguments_begin: str, arguments: str) -> str:
        return f"{literal(name)} {arguments_begin} {arguments}"


class DeepSeekV3(DeepSeek):
    """In V3 and R1 the heading is "function", and the name follows the marker, above a fenced block."""

    separator = "\n"

    @classmethod
    def write_inner(cls, call: Call) -> str:
        return f"function{cls.arguments_begin}{call.name}\n```json\n{call.arguments_text}\n```"

    def inner_grammar(self, name: str, arguments_begin: str, arguments: str) -> str:
        before = literal(f"{name}\n```json\n")
        after = literal("\n```")
        return f'"function" {arguments_begin} {before} {arguments} {after}'
