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


def discard(text: str) -> None:
    """A sink for text that nobody wants."""


class EndOfReply(Exception):
    """Thrown into a parser, at the point where it waits.

    If the model ended the reply, the scanner's methods return and the parser closes what the model left open.
    If the reply was cut short, they raise this, so that half a call never looks like a whole one.
    """

    def __init__(self, *, is_complete: bool = False) -> None:
        self.is_complete = is_complete


class Scanner:
    """The text of one completion, with a place in it that can move back. `marker_tokens` has each marker's token id."""

    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        self._markers = tuple(marker_tokens)
        self._spellings = dict(enumerate(self._markers, _FIRST_STAND_IN))  # by the code of each stand-in
        self.stand_ins = {marker_tokens[marker]: chr(code) for code, marker in self._spellings.items()}
        self.pending = ""  # what is next to be read; the stream adds new text here
        self._read: list[str] = []
        self._unread: deque[str] = deque()  # what follows `pending`, after a rewind
        self._end: EndOfReply | None = None

    def spell_markers(self, text: str) -> str:
        """Replaces each stand-in with its marker's text."""
        return text if text.isascii() else text.translate(self._spellings)

    def is_token(self, marker: str) -> bool:
        """Whether some of this markup is a token of the vocabulary."""
        return self._with_stand_ins(marker) != marker

    def find(self, *ends: str, sink: Sink = discard) -> Parsing[str | None]:
        """Passes text on up to the first of `ends`, which it returns and leaves unread, or to the reply's end."""
        wanted = _string_set(ends, self._markers)
        is_final = False
        while True:
            position, end = wanted.search(self.pending, is_final)
            if position:
                text = self.take(position)
                sink(self.spell_markers(text))
            if end is not None or is_final:
                return end
            has_more = yield from self._wait()
            is_final = not has_more

    def read_until(self, *ends: str, sink: Sink = discard) -> Parsing[str | None]:
        """As `find`, but it reads the end too."""
        end = yield from self.find(*ends, sink=sink)
        if end is not None:
            self.skip(end)
        return end

    def accept(self, *starts: str, after_space: bool = True) -> Parsing[str | None]:
        """Reads any whitespace and the longest of `starts` that follows it, or else nothing."""
        mark = self.mark()
        wanted = _string_set(starts, self._markers)
        try:
            if after_space:
                yield from self.skip_space()
            while wanted.may_grow(self.pending):
                has_more = yield from self._wait()
                if not has_more:
                    break
        except EndOfReply:
            self.rewind(mark)
            raise

        found = wanted.match(self.pending, 0)
        if found is None:
            self.rewind(mark)
        else:
            self.skip(found)
        return found

    def accept_all(self, *starts: str) -> Parsing[None]:
        """Reads any number of `starts`, with any whitespace before each."""
        while (yield from self.accept(*starts)):
            pass

    def is_next(self, *starts: str) -> Parsing[bool]:
        """Whether one of `starts` follows, after any whitespace. It reads nothing."""
        mark = self.mark()
        found = yield from self.accept(*starts)
        self.rewind(mark)
        return found is not None

    def which_is_next(self, *starts: str) -> Parsing[str | None]:
        """Returns what `accept` would, but reads nothing."""
        mark = self.mark()
        found = yield from self.accept(*starts)
        self.rewind(mark)
        return found

    def is_at_end(self) -> Parsing[bool]:
        """Whether only whitespace is left."""
        mark = self.mark()
        yield from self.skip_space()
        following = yield from self.peek()
        self.rewind(mark)
        return not following

    def peek(self, count: int = 1) -> Parsing[str]:
        """The next characters, or fewer at the reply's end. Marker tokens are not spelt."""
        while len(self.pending) < count:
            has_more = yield from self._wait()
            if not has_more:
                break
        return self.pending[:count]

    def read_span(self, characters: re.Pattern[str], limit: int | None = None) -> Parsing[str]:
        """Reads as much as a pattern of the form `[...]*` matches, up to `limit` characters."""
        parts: list[str] = []
        while True:
            end = len(self.pending) if limit is None else limit
            match = characters.match(self.pending, 0, end)
            length = match.end() if match else 0
            parts.append(self.take(length))
            if limit is not None:
                limit -= length

            if self.pending or limit == 0:
                break
            has_more = yield from self._wait()
            if not has_more:
                break
        return "".join(parts)

    def skip_space(self) -> Parsing[str]:
        return self.read_span(_SPACE)

    def skip(self, found: str) -> None:
        """Reads what `find` has just found."""
        self.take(len(self._with_stand_ins(found)))

    def take(self, count: int) -> str:
        """Reads characters that `peek` or `find` has shown to be there."""
        taken = self.pending[:count]
        if taken:
            self.pending = self.pending[count:]
            self._read.append(taken)
        return taken

    def take_rest(self) -> str:
        """Reads all that has arrived. Marker tokens are not spelt."""
        self.pending += "".join(self._unread)
        self._unread.clear()
        return self.take(len(self.pending))

    def mark(self) -> int:
        """The present place, for `since` and `rewind`."""
        return len(self._read)

    def since(self, mark: int) -> str:
        """What has been read since a mark. Marker tokens are not spelt."""
        return "".join(self._read[mark:])

    def has_read(self, marker: str, mark: int) -> bool:
        """Whether a marker has been read since a mark."""
        return self._with_stand_ins(marker) in self.since(mark)

    def rewind(self, mark: int) -> None:
        """Goes back to a mark, so that what was read since is read again."""
        text = self.since(mark)
        del self._read[mark:]
        self.put_back(text)

    def put_back(self, text: str) -> None:
        """Makes `text` the next to be read."""
        self.pending = text + self.pending
        if len(text) > _CHUNK:
            starts = range(_CHUNK, len(self.pending), _CHUNK)
            for start in reversed(starts):
                self._unread.appendleft(self.pending[start : start + _CHUNK])
            self.pending = self.pending[:_CHUNK]

    def _wait(self) -> Parsing[bool]:
        """Lets `pending` grow. Returns False if the model has ended the reply."""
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

    def _with_stand_ins(self, text: str) -> str:
        return _replace_markers(text, self._markers)


def _replace_markers(text: str, markers: tuple[str, ...]) -> str:
    """Puts each marker's stand-in in its place."""
    for code, marker in enumerate(markers, _FIRST_STAND_IN):
        text = text.replace(marker, chr(code))
    return text


class _StringSet:
    """Strings to look for. There may be thousands, since some formats look for each tool's name."""

    def __init__(self, strings: tuple[str, ...], markers: tuple[str, ...]) -> None:
        self._spellings = {}  # of each string, by its form in the scanner's text
        for string in strings:
            if string:
                self._spellings[_replace_markers(string, markers)] = string

        self._sorted = sorted(self._spellings)
        self._lengths = sorted({len(string) for string in self._spellings}, reverse=True)
        first_letters = "".join({re.escape(string[0]) for string in self._spellings})
        self._first_letter = re.compile(f"[{first_letters}]" if first_letters else "(?!)")

    def search(self, text: str, is_final: bool) -> tuple[int, str | None]:
        """Returns where the first of the strings starts, and which it is.

        If none is certain yet, it returns None with the first position at which more text could make one.
        """
        for candidate in self._first_letter.finditer(text):
            start = candidate.start()
            if not is_final and self.may_grow(text[start : start + self._lengths[0]]):
                return start, None
            found = self.match(text, start)
            if found is not None:
                return start, found
        return len(text), None

    def match(self, text: str, start: int) -> str | None:
        """The longest of the strings that `text` has at `start`."""
        for length in self._lengths:
            found = self._spellings.get(text[start : start + length])
            if found is not None:
                return found
        return None

    def may_grow(self, text: str) -> bool:
        """Whether one of the strings starts with `text` and goes on."""
        after = bisect_right(self._sorted, text)
        return after < len(self._sorted) and self._sorted[after].startswith(text)


_string_set = lru_cache(maxsize=256)(_StringSet)
