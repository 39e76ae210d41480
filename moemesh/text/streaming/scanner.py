"""Reads a reply while it is still being written.

A parser is a generator that calls a `Scanner`'s methods with `yield from`, and so pauses whenever it needs more
text. What it makes of a reply therefore cannot depend on where the tokens cut it.

Where the vocabulary has a token for a marker, only that token counts as the marker, and its spelling stays text.
Such a token stands in the text as a lone surrogate, which no decoded text can hold.
"""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Mapping
from functools import lru_cache

type Parsing[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

STAND_INS = r"\ud800-\udfff"  # as a range in a regex's class
_FIRST_STAND_IN = 0xD800
_CHUNK = 128  # characters to read again at a time: `pending` is copied at each step, so it must stay short
_SPACE = re.compile(r"\s*")


class EndOfReply(Exception):
    """Thrown into a parser, at the point where it waits.

    If the model ended the reply, the scanner's methods return and the parser closes what the model left open.
    If the reply was cut short, they raise this, so that half a call never looks like a whole one.
    """

    def __init__(self, *, is_complete: bool = False) -> None:
        self.is_complete = is_complete


class Scanner:
    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        self._markers = tuple(marker_tokens)
        self._spellings = dict(enumerate(self._markers, _FIRST_STAND_IN))
        self.stand_ins = {marker_tokens[marker]: chr(code) for code, marker in self._spellings.items()}
        self.pending = ""  # new text is added here
        self._read: list[str] = []
        self._unread: deque[str] = deque()  # what follows `pending`, after a rewind
        self._end: EndOfReply | None = None

    def spelt(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._spellings)

    def is_token(self, marker: str) -> bool:
        return self._as_read(marker) != marker

    def find(self, *ends: str, sink: Sink | None = None) -> Parsing[str | None]:
        """Passes text on up to the first of `ends`, which it returns and leaves unread. None if the reply ends."""
        sink = sink or len
        choices = _choices(ends, self._markers)
        is_final = False
        while True:
            at, end = choices.search(self.pending, is_final)
            if at:
                sink(self.spelt(self.take(at)))
            if end is not None or is_final:
                return end
            is_final = not (yield from self._wait())

    def until(self, *ends: str, sink: Sink | None = None) -> Parsing[str | None]:
        """As `find`, but it reads the end too."""
        end = yield from self.find(*ends, sink=sink)
        self.skip(end or "")
        return end

    def accept(self, *starts: str, after_space: bool = True) -> Parsing[str | None]:
        """Reads any whitespace and the longest of `starts` that follows it, or else nothing."""
        mark = self.mark()
        choices = _choices(starts, self._markers)
        try:
            if after_space:
                yield from self.skip_space()
            while choices.may_grow(self.pending) and (yield from self._wait()):
                pass
        except EndOfReply:
            self.rewind(mark)
            raise
        found = choices.match(self.pending, 0)
        if found is None:
            self.rewind(mark)
        else:
            self.skip(found)
        return found

    def accept_all(self, *starts: str) -> Parsing[None]:
        while (yield from self.accept(*starts)):
            pass

    def is_next(self, *starts: str) -> Parsing[str | None]:
        """As `accept`, but it reads nothing."""
        mark = self.mark()
        found = yield from self.accept(*starts)
        self.rewind(mark)
        return found

    def is_at_end(self) -> Parsing[bool]:
        """Whether only whitespace is left."""
        mark = self.mark()
        yield from self.skip_space()
        is_at_end = not (yield from self.peek())
        self.rewind(mark)
        return is_at_end

    def peek(self, count: int = 1) -> Parsing[str]:
        """The next characters, or fewer at the reply's end. Marker tokens are not spelt."""
        while len(self.pending) < count and (yield from self._wait()):
            pass
        return self.pending[:count]

    def span(self, characters: re.Pattern[str], limit: int | None = None) -> Parsing[str]:
        """Reads as much as a pattern of the form `[...]*` matches, up to `limit` characters."""
        parts: list[str] = []
        while True:
            match = characters.match(self.pending, 0, len(self.pending) if limit is None else limit)
            parts.append(self.take(match.end() if match else 0))
            if limit is not None:
                limit -= len(parts[-1])
            if self.pending or limit == 0 or not (yield from self._wait()):
                return "".join(parts)

    def skip_space(self) -> Parsing[str]:
        return self.span(_SPACE)

    def skip(self, found: str) -> None:
        """Reads what `find` has just found."""
        self.take(len(self._as_read(found)))

    def take(self, count: int) -> str:
        taken = self.pending[:count]
        if taken:
            self.pending = self.pending[count:]
            self._read.append(taken)
        return taken

    def take_rest(self) -> str:
        """All that has arrived. Marker tokens are not spelt."""
        self.pending += "".join(self._unread)
        self._unread.clear()
        return self.take(len(self.pending))

    def mark(self) -> int:
        """The present place, for `since` and `rewind`."""
        return len(self._read)

    def since(self, mark: int) -> str:
        """Marker tokens are not spelt."""
        return "".join(self._read[mark:])

    def has_read(self, marker: str, mark: int) -> bool:
        return self._as_read(marker) in self.since(mark)

    def rewind(self, mark: int) -> None:
        text = self.since(mark)
        del self._read[mark:]
        self.put_back(text)

    def put_back(self, text: str) -> None:
        """Makes `text` the next to be read."""
        self.pending = text + self.pending
        if len(text) > _CHUNK:
            starts = range(_CHUNK, len(self.pending), _CHUNK)
            self._unread.extendleft(self.pending[start : start + _CHUNK] for start in reversed(starts))
            self.pending = self.pending[:_CHUNK]

    def _wait(self) -> Parsing[bool]:
        """Lets `pending` grow. False if the model has ended the reply."""
        if self._unread:
            self.pending += self._unread.popleft()
            return True
        if self._end is None:
            try:
                yield
                return True
            except EndOfReply as end:
                self._end = end
        if not self._end.is_complete:
            raise EndOfReply
        return False

    def _as_read(self, text: str) -> str:
        return _with_stand_ins(text, self._markers)


def _with_stand_ins(text: str, markers: tuple[str, ...]) -> str:
    for code, marker in enumerate(markers, _FIRST_STAND_IN):
        text = text.replace(marker, chr(code))
    return text


class _Choices:
    """Strings to look for. There may be thousands, since some formats look for each tool's name."""

    def __init__(self, strings: tuple[str, ...], markers: tuple[str, ...]) -> None:
        self._spelt = {_with_stand_ins(string, markers): string for string in strings if string}
        self._sorted = sorted(self._spelt)
        self._lengths = sorted({len(string) for string in self._spelt}, reverse=True)
        first_letters = "".join({re.escape(string[0]) for string in self._spelt})
        self._first_letter = re.compile(f"[{first_letters}]" if first_letters else "(?!)")

    def search(self, text: str, is_final: bool) -> tuple[int, str | None]:
        """Where the first one starts, and which it is; or with None, where one could start once more text comes."""
        for candidate in self._first_letter.finditer(text):
            at = candidate.start()
            if not is_final and self.may_grow(text[at : at + self._lengths[0]]):
                return at, None
            found = self.match(text, at)
            if found is not None:
                return at, found
        return len(text), None

    def match(self, text: str, at: int) -> str | None:
        for length in self._lengths:
            found = self._spelt.get(text[at : at + length])
            if found is not None:
                return found
        return None

    def may_grow(self, text: str) -> bool:
        """Whether a longer one starts with `text`."""
        after = bisect_right(self._sorted, text)
        return after < len(self._sorted) and self._sorted[after].startswith(text)


_choices = lru_cache(maxsize=256)(_Choices)
