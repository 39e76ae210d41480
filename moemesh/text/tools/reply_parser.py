"""Splits a reply into reasoning, text and calls, whichever of its markers the model forgets or repeats."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from moemesh.text.reply import Prose, Reply, ToolCall, join
from moemesh.text.streaming.scanner import STAND_INS, EndOfReply, Parsing, Scanner

if TYPE_CHECKING:
    from moemesh.text.tools.base import ToolFormat

THINK = "<think>"
END_THINK = "</think>"
# A failed call is read again for others inside it, but not a longer one than this, so that parsing stays linear.
MAX_REREAD = 256
# Once this much reasoning has followed a call, the call was a draft, and the reasoning is held back no longer.
MAX_AFTERTHOUGHT = 1024
_STAND_IN = re.compile(f"[{STAND_INS}]")
_PLAIN_TAG = re.compile(r"</?\w+>")
_UNSPACED = r"[\u3040-\u9fff]"  # letters of the scripts that put no space between words
_BEFORE_MENTION = re.compile(rf"""[ `"'(*“「（]|{_UNSPACED}""")
_AFTER_MENTION = re.compile(rf"""[`"').,:;*”」）、，。]| [^\W_]|{_UNSPACED}""")
_BEFORE_REASONING = tuple("\n.!?。")


class _Thought(NamedTuple):
    """Calls inside the reasoning, which may prove to be drafts, and the reasoning that follows them."""

    calls: tuple[ToolCall, ...]
    written: str
    afterwards: list[str]


class ReplyParser:
    def __init__(self, tool_format: "ToolFormat", scanner: Scanner, reply: Reply) -> None:
        self._format = tool_format
        self._scanner = scanner
        self._reply = reply
        self._text = Prose(reply.text)
        self._reasoning = Prose(reply.reasoning)
        self._thoughts: list[_Thought] = []
        self._made_in_reasoning: set[tuple[str, str]] = set()
        self._awaited_closer = ""  # of the tag that the text has last mentioned
        self._is_reasoning = False

    def parse(self) -> Parsing[None]:
        """Without tools, it returns where the answer starts."""
        with suppress(EndOfReply):
            yield from self._parse_start()
            if self._format.tools:
                yield from self._parse_answer()
        self._settle_thoughts(are_calls=self._format.calls_while_thinking)  # of a reply that was cut short
        if self._is_reasoning:
            self._reasoning.add(self._scanner.spelt(self._scanner.take_rest()))
            self._reasoning.flush()
        elif self._format.tools:
            self._text.add(_STAND_IN.sub("", self._scanner.take_rest()))
            self._text.flush()

    def _parse_start(self) -> Parsing[None]:
        if self._format.thinks:
            yield from self._parse_reasoning()
        while marker := (yield from self._scanner.accept(THINK, END_THINK)):
            if marker == THINK:
                yield from self._parse_reasoning()
            else:
                yield from self._scanner.skip_space()

    def _parse_answer(self) -> Parsing[None]:
        scanner = self._scanner
        form = self._format
        if form.answer_starts and (yield from scanner.is_next(*form.answer_starts)):
            yield from self._parse_calls(None, self._reply)
        if form.is_enforced:
            starts = form.triggers
            markup = (*starts, form.closer) if form.closer in form.markers else starts
        else:
            markup = (*form.all_markers(), *form.tags, *form.openers)
            starts = (*form.openers, *form.bare_starts)

        while found := (yield from scanner.find(*starts, *markup, sink=self._text.add)):
            if found in starts and not self._is_quoted(found) and (yield from self._parse_answer_calls(found)):
                continue
            if found in markup:
                yield from self._parse_stray(found)
            else:
                yield from scanner.peek()
                self._text.add(scanner.spelt(scanner.take(1)))

    def _is_quoted(self, start: str) -> bool:
        """Code holds no calls, but an opener counts unless a backtick has just opened the code."""
        if self._format.is_enforced or not self._text.is_in_code:
            return False
        return start not in self._format.openers or self._text.last == "`"

    def _parse_stray(self, marker: str) -> Parsing[None]:
        """Drops markup that is part of no call, unless the model is writing about it."""
        yield from self._scanner.accept(marker)
        is_in_answer = self._format.is_enforced and not self._reply.calls  # such as in a JSON string
        if is_in_answer or (yield from self._is_mention(marker)):
            self._text.add(marker)
            self._awaited_closer = marker.replace("<", "</")
            return
        self._text.gap()
        if marker == THINK:
            yield from self._parse_reasoning()
        elif marker in self._format.openers:
            yield from self._scanner.accept("[]", "{}")

    def _parse_answer_calls(self, start: str) -> Parsing[bool]:
        if not self._made_in_reasoning:
            return (yield from self._parse_calls(start, self._reply))
        trial = Reply()  # a model that has made a call in its reasoning often makes it again
        try:
            return (yield from self._parse_calls(start, trial))
        finally:
            calls = join(trial.pieces).tool_calls
            self._reply.add_calls(call for call in calls if _essence(call) not in self._made_in_reasoning)

    def _parse_calls(self, start: str | None, reply: Reply) -> Parsing[bool]:
        """Whether it read anything."""
        scanner = self._scanner
        mark = scanner.mark()
        calls_before = reply.calls
        try:
            yield from self._call_format(start, reply)
        except EndOfReply:
            if reply.calls > calls_before:
                self._text.gap()
                scanner.take_rest()  # at most the start of a marker
            else:
                scanner.rewind(mark)
            raise
        if reply.calls > calls_before:
            self._text.gap()
            return True
        written = scanner.since(mark)
        if len(written) > MAX_REREAD:
            self._text.add(_STAND_IN.sub("", written))
            return True
        scanner.rewind(mark)
        return False

    def _call_format(self, start: str | None, reply: Reply) -> Parsing[None]:
        if start is not None and start in self._format.openers:
            self._scanner.skip(start)
            return self._format.parse_calls(self._scanner, reply)
        return self._format.parse_bare_calls(self._scanner, reply, not self._text.has_words)

    def _is_mention(self, marker: str) -> Parsing[bool]:
        """Whether the marker just read is in code, or is a word of a sentence, as in "the <think> tag"."""
        text = self._text
        if text.is_in_gap or not _PLAIN_TAG.fullmatch(marker):
            return False
        if text.is_in_code or marker in self._format.tags:  # those could be any XML's
            return True
        if marker == self._awaited_closer:
            return True
        if marker == THINK and text.has_words:  # taken for reasoning, it could swallow the rest of the answer
            return not (self._scanner.is_token(THINK) and text.last in _BEFORE_REASONING)
        if not _BEFORE_MENTION.match(text.last):
            return False
        with suppress(EndOfReply):
            return _AFTER_MENTION.match((yield from self._scanner.peek(2))) is not None
        return False

    def _parse_reasoning(self) -> Parsing[None]:
        scanner = self._scanner
        form = self._format
        self._is_reasoning = True
        self._reasoning.gap()
        yield from scanner.accept_all(THINK)
        starts: tuple[str, ...] = ()
        if form.tools and not form.is_enforced:
            marked = [start for start in form.bare_starts if "<" in start or form.calls_while_thinking]
            starts = (*form.openers, *marked)

        while (found := (yield from scanner.find(END_THINK, *starts, sink=self._add_reasoning))) in starts:
            if not (yield from self._parse_thought(found)):
                starts = ()
        if found is None:  # the first call ended the reasoning
            self._is_reasoning = not self._thoughts
            self._settle_thoughts(are_calls=True, afterwards=self._text)
            return
        scanner.skip(END_THINK)
        self._is_reasoning = False
        yield from scanner.skip_space()
        if self._thoughts:
            self._settle_thoughts(are_calls=(yield from self._are_thoughts_calls()))

    def _parse_thought(self, start: str) -> Parsing[bool]:
        """Reads what may be calls. False if it ran past the end of the reasoning, and so has read nothing."""
        scanner = self._scanner
        mark = scanner.mark()
        trial = Reply()
        trial.calls = self._reply.calls + len(self._thoughts)  # some ids hold the call's number
        try:
            yield from self._call_format(start, trial)
            if trial.pieces:
                yield from scanner.accept_all(*self._closers())
            has_overrun = scanner.has_read(END_THINK, mark)
        except EndOfReply:
            has_overrun = True
        written = scanner.since(mark)
        if has_overrun:
            scanner.rewind(mark)
        elif trial.pieces:
            self._thoughts.append(_Thought(join(trial.pieces).tool_calls, scanner.spelt(written), []))
        elif len(written) > MAX_REREAD:
            self._add_reasoning(scanner.spelt(written))
        else:
            scanner.rewind(mark)
            yield from scanner.accept(start)
            if _PLAIN_TAG.fullmatch(start) or start not in self._format.openers:
                self._add_reasoning(start)
            else:
                yield from scanner.accept_all(*self._closers())
        return not has_overrun

    def _closers(self) -> list[str]:
        form = self._format
        return [marker for marker in (*form.markers, *form.tags) if marker not in form.openers]

    def _add_reasoning(self, text: str) -> None:
        if not self._thoughts:
            self._reasoning.add(text)
            return
        afterwards = self._thoughts[-1].afterwards
        afterwards += text  # by character, so that the limit does not depend on where the tokens cut it
        if len(afterwards) > MAX_AFTERTHOUGHT:
            self._settle_thoughts(are_calls=self._format.calls_while_thinking)

    def _are_thoughts_calls(self) -> Parsing[bool]:
        """Calls in the reasoning were drafts if the answer opens with calls, or if the model thought on and spoke."""
        if self._format.calls_while_thinking or (yield from self._scanner.is_at_end()):
            return True
        if (yield from self._scanner.is_next(*self._format.openers, *self._format.bare_starts)):
            return False
        return not "".join(self._thoughts[-1].afterwards).strip()

    def _settle_thoughts(self, *, are_calls: bool, afterwards: Prose | None = None) -> None:
        prose = afterwards or self._reasoning
        for thought in self._thoughts:
            if are_calls:
                self._reply.add_calls(thought.calls)
                self._made_in_reasoning.update(map(_essence, thought.calls))
                prose.gap()
            else:
                prose.add(thought.written)
            prose.add("".join(thought.afterwards))
        self._thoughts.clear()


def _essence(call: ToolCall) -> tuple[str, str]:
    """What two spellings of one call share."""
    return call.name, re.sub(r'("(?:[^"\\]|\\.)*+"?)|\s+', r"\1", call.arguments)
