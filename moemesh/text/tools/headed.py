"""What the formats share that have a section of calls, each with a heading and then its arguments in JSON."""

from abc import abstractmethod

from moemesh.text.grammars.lark import Lark
from moemesh.text.grammars.schemas import Schema
from moemesh.text.streaming.scanner import Parsing, Scanner
from moemesh.text.streaming.writer import ReplyWriter
from moemesh.text.tools.base import ToolFormat
from moemesh.text.tools.json_objects import FENCES, OBJECT_STARTS, parse_arguments, parse_objects


class HeadedFormat(ToolFormat):
    """A call is `call_begin`, a heading, `arguments_begin`, a JSON object and `call_end`."""

    call_begin: str
    arguments_begin: str
    call_end: str

    @abstractmethod
    def read_heading(self, scanner: Scanner) -> Parsing[str]: ...

    @abstractmethod
    def start_headed_call(self, reply: ReplyWriter, heading: str) -> bool:
        """Starts the call that a heading names. Returns False if it names none."""

    @abstractmethod
    def inner_grammar(self, name: str, arguments_begin: str, arguments: str) -> str:
        """What lies between `call_begin` and `call_end`, given the grammars of the marker and of the arguments."""

    def parse_calls(self, scanner: Scanner, reply: ReplyWriter) -> Parsing[None]:
        """Reads to the end of the section, so that a call in it needs no marker of its own."""
        yield from scanner.accept(self.call_begin)
        if (yield from scanner.is_next(*OBJECT_STARTS)):
            yield from parse_objects(self, scanner, reply)
        else:
            yield from self._parse_section(scanner, reply, is_bare=False)

    def parse_bare_calls(self, scanner: Scanner, reply: ReplyWriter, is_first: bool) -> Parsing[None]:
        return self._parse_section(scanner, reply, is_bare=True)

    def _parse_section(self, scanner: Scanner, reply: ReplyWriter, *, is_bare: bool) -> Parsing[None]:
        """A call that `is_bare` has no marker before it, and so counts only if it has `arguments_begin`."""
        while True:
            mark = scanner.mark()
            yield from scanner.accept(self.call_begin)
            heading = yield from self.read_heading(scanner)

            has_marker = scanner.has_read(self.arguments_begin, mark)
            if not has_marker:
                has_marker = yield from scanner.is_next(self.arguments_begin)
            has_body = False
            if not is_bare:
                has_body = yield from scanner.is_next("{", self.call_end, self.closer, *FENCES)

            is_started = False
            if has_marker or has_body:
                is_started = self.start_headed_call(reply, heading)
            if not is_started:
                scanner.rewind(mark)
                return

            yield from scanner.accept_all(self.arguments_begin)
            yield from parse_arguments(scanner, reply)
            yield from scanner.accept("```")
            yield from scanner.accept_all(self.call_end)
            is_bare = not (yield from scanner.is_next(self.call_begin))

    def call_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        inner = self.inner_grammar(name, lark.markup(self.arguments_begin), lark.json(parameters))
        return f"{lark.markup(self.call_begin)} {inner} {lark.markup(self.call_end)}"
