"""The grammar of the formats that have no marker, in which a call is told from text by its heading."""

from abc import abstractmethod
from functools import cached_property

from moemesh.text.grammars.lark import ANYTHING, SPACE, Lark, either, literal
from moemesh.text.grammars.schemas import Schema
from moemesh.text.tools.base import ToolFormat
from moemesh.text.tools.declarations import Tools


class UnmarkedFormat(ToolFormat):
    """Under a grammar, calls are the whole answer."""

    bracket = ""  # before the first call

    @abstractmethod
    def heading(self, name: str) -> str: ...

    @abstractmethod
    def arguments_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        """All of a call that follows its heading."""

    @property
    def triggers(self) -> tuple[str, ...]:
        return ()

    @cached_property
    def answer_starts(self) -> tuple[str, ...]:
        return tuple(self.bracket + self.heading(name) for name in self.tools)

    def call_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        return f"{literal(self.heading(name))} {self.arguments_grammar(lark, name, parameters)}"

    def calls_grammar(self, lark: Lark, tools: Tools, *, many: bool, space: str = "") -> str:
        # The first heading is one lexeme with all that precedes it, since the lexer cannot step back out of a text.
        firsts = []
        others = []
        for name, parameters in tools.items():
            arguments = lark.rule(self.arguments_grammar(lark, name, parameters))
            firsts.append(f"{lark.terminal(f'{space} {literal(self.bracket + self.heading(name))}')} {arguments}")
            others.append(f"{literal(self.heading(name))} {arguments}")
        more = f"({literal(self.separator)} {either(*others)})*" if many else ""
        return f"{either(*firsts)} {more} {lark.markup(self.closer)}"

    def free_answer_grammar(self, lark: Lark, tools: Tools, *, many: bool) -> str:
        starts = either(*map(literal, self.answer_starts))
        text = lark.terminal(rf"/(?s:.+)/ & ~(/[\s\x1c-\x1f]*/ {starts} {ANYTHING})")
        return either(f"{text}?", self.calls_grammar(lark, tools, many=many, space=SPACE))
