"""What each tool format provides: a parser for one call, and a grammar for its calls."""

import secrets
from abc import ABC, abstractmethod
from functools import cached_property

from moemesh.text.grammars.lark import SPACE, Lark, either
from moemesh.text.grammars.schemas import Schema
from moemesh.text.reply import Reply
from moemesh.text.streaming.scanner import Parsing, Scanner
from moemesh.text.tools.declarations import Names, Tools, is_name
from moemesh.text.tools.reply_parser import END_THINK, THINK, ReplyParser


class ToolFormat(ABC):
    """An instance serves one prompt's completions, and keeps nothing of any one.

    Args:
        thinks: whether the prompt opened the reasoning.
        is_enforced: whether a grammar governs the reply. Then only what the grammar takes for a call is one.
    """

    markers: tuple[str, ...]  # each may be one token of the vocabulary
    tags: tuple[str, ...] = ()  # further markup, which is always spelt
    openers: tuple[str, ...]  # the markers that announce a call; the first is the usual one
    separator = ""  # between calls
    closer = ""  # after the last
    calls_while_thinking = False  # whether the model is trained to; others only draft their calls there

    def __init__(self, tools: Tools, *, thinks: bool = False, is_enforced: bool = False) -> None:
        self.tools = tools
        self.thinks = thinks
        self.is_enforced = is_enforced

    @classmethod
    def all_markers(cls) -> tuple[str, ...]:
        return *cls.markers, THINK, END_THINK

    @classmethod
    def opens_reasoning(cls, end_of_prompt: str) -> bool:
        return end_of_prompt.rstrip().endswith(THINK)

    # Parsing

    def parse(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        return ReplyParser(self, scanner, reply).parse()

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        """What a call starts with when no opener announces it."""
        return ()

    @property
    def triggers(self) -> tuple[str, ...]:
        """The openers and bare starts that a grammar takes for the start of a call."""
        return self.openers[:1]

    @cached_property
    def answer_starts(self) -> tuple[str, ...]:
        """What a call may start with only at the start of the answer. These count under a grammar too."""
        return ()

    @abstractmethod
    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        """Reads on from an opener. If no call follows it writes nothing, and what it read is read again as text."""

    def parse_bare_calls(self, scanner: Scanner, reply: Reply, is_first: bool) -> Parsing[None]:
        """The same from a start that is still unread. `is_first` says that no text precedes it."""
        return self.parse_calls(scanner, reply)

    def start_call(self, reply: Reply, written: str, *, must_be_declared: bool = False) -> str | None:
        """The call's name, or None if it is no call. A tool that was not declared is the caller's to refuse."""
        name = self.names.find(written)
        if name is None and is_name(written) and written.strip(".") and not must_be_declared:
            name = written
        if name is not None:
            reply.start_call(name, self.new_id())
        return name

    @cached_property
    def names(self) -> Names:
        return Names(self.tools)

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    # Grammars

    def reply_grammar(self, lark: Lark, text: str | None, calls: str | None) -> str:
        """Free reasoning if the model wants it, and then the one answer or the other."""
        return self._after_reasoning(lark, either(*filter(None, (text, calls))), SPACE)

    def free_reply_grammar(self, lark: Lark, tools: Tools, *, many: bool) -> str:
        """Free reasoning and free text, and then perhaps calls."""
        return self._after_reasoning(lark, self.free_answer_grammar(lark, tools, many=many), "")

    def free_answer_grammar(self, lark: Lark, tools: Tools, *, many: bool) -> str:
        calls = lark.rule(self.after_opener_grammar(lark, tools, many=many))
        return lark.anything_then(dict.fromkeys(self.triggers, calls))

    def calls_grammar(self, lark: Lark, tools: Tools, *, many: bool) -> str:
        return f"{lark.markup(self.openers[0])} {self.after_opener_grammar(lark, tools, many=many)}"

    def after_opener_grammar(self, lark: Lark, tools: Tools, *, many: bool) -> str:
        call = lark.rule(either(*(self.call_grammar(lark, name, schema) for name, schema in tools.items())))
        more = f"({lark.markup(self.separator)} {call})*" if many else ""
        return f"{call} {more} {lark.markup(self.closer)}"

    @abstractmethod
    def call_grammar(self, lark: Lark, name: str, parameters: Schema) -> str: ...

    def _after_reasoning(self, lark: Lark, answer: str, space: str) -> str:
        if not self.thinks and THINK not in lark.marker_tokens:
            return answer
        # A model that would start a call inside its reasoning has to end the reasoning first.
        reasoning = lark.anything_until(END_THINK, "".join([THINK, *(self.openers if self.tools else ())]))
        if self.thinks:
            return f"{reasoning} {space} {answer}"
        lead = "" if space else SPACE  # GLM starts on a new line, which free text would take, and bar the reasoning
        return f"({lead} {lark.markup(THINK)} {reasoning} {space})? {answer}"
