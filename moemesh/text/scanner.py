"""Reads a reply while it is still being written.

A parser is a generator that calls a `Scanner`'s methods with `yield from`, and so pauses whenever it needs more
text. What it makes of a reply therefore cannot depend on where the tokens cut it.

Where the vocabulary has a token for a marker, only that token counts as the marker, and its spelling stays text.
Such a token stands in the text as a lone surrogate, which no decoded text can hold.
"""

import re
from collections.abc import Callable, Generator, Mapping

type Parsing[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

_SURROGATES = 0xD800
_STRUCTURE = re.compile(r"""[][{}(),"'\\\ud800-\udfff]""")


class EndOfReply(Exception):
    """Thrown into a parser, at the point where it waits."""


class Scanner:
    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        self._spellings = {_SURROGATES + index: marker for index, marker in enumerate(marker_tokens)}
        self.stand_ins = {marker_tokens[marker]: chr(code) for code, marker in self._spellings.items()}
        self.pending = ""

    def spelt(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._spellings)

    def until(self, *ends: str, sink: Sink | None = None) -> Parsing[str]:
        """Passes text on up to the first of `ends`, which it consumes and returns."""
        sink, wanted = sink or len, {self._as_read(end): end for end in ends}
        first_letters = {end[0] for end in wanted}
        while True:
            certain = len(self.pending)
            if not first_letters.isdisjoint(self.pending):
                if found := [(at, -len(end), end) for end in wanted if (at := self.pending.find(end)) >= 0]:
                    break
                certain = min(start_of_partial(self.pending, end) for end in wanted)
            sink(self.spelt(self.take(certain)))
            try:
                yield
            except EndOfReply:
                sink(self.spelt(self.take(len(self.pending))))
                raise
        at, _, end = min(found)
        sink(self.spelt(self.take(at)))
        self.take(len(end))
        return wanted[end]

    def collect(self, *ends: str) -> Parsing[tuple[str, str]]:
        """The text up to the first of `ends`, and that end."""
        parts: list[str] = []
        end = yield from self.until(*ends, sink=parts.append)
        return "".join(parts), end

    def is_next(self, *starts: str) -> Parsing[str | None]:
        """Which of `starts` follows any whitespace. It consumes nothing."""
        wanted = {self._as_read(start): start for start in starts}
        while True:
            text = self.pending.lstrip()
            if found := next((start for read, start in wanted.items() if text.startswith(read)), None):
                return found
            if not any(read.startswith(text) for read in wanted):
                return None
            yield

    def accept(self, *starts: str) -> Parsing[str | None]:
        """As `is_next`, but it consumes what it finds."""
        if found := (yield from self.is_next(*starts)):
            self.pending = self.pending.lstrip()[len(self._as_read(found)) :]
        return found

    def skip_space(self) -> Parsing[None]:
        while not (text := self.pending.lstrip()):
            self.pending = ""
            yield
        self.pending = text

    def read(self, count: int) -> Parsing[str]:
        while len(self.pending) < count:
            yield
        return self.spelt(self.take(count))

    def value(self, sink: Sink) -> Parsing[None]:
        """Passes on one JSON or Python value, without checking it. A marker token outside a string ends it early."""
        yield from self.skip_space()
        depth, quote = 0, None
        while True:
            match = _STRUCTURE.search(self.pending)
            sink(self.take(match.start() if match else len(self.pending)))
            if not match:
                yield
                continue
            mark = match[0]
            if not quote and (ord(mark) >= _SURROGATES or (mark in ",)]}" and not depth)):
                return
            sink((yield from self.read(2 if mark == "\\" else 1)))
            if mark in "\"'" and quote in (None, mark):
                quote = None if quote else mark
            elif not quote:
                depth += (mark in "([{") - (mark in ")]}")
            if not quote and not depth:
                return

    def take(self, count: int) -> str:
        taken, self.pending = self.pending[:count], self.pending[count:]
        return taken

    def _as_read(self, text: str) -> str:
        for code, marker in self._spellings.items():
            text = text.replace(marker, chr(code))
        return text


def start_of_partial(text: str, end: str) -> int:
    """Where the longest ending of `text` that begins `end` starts; len(text) if there is none."""
    start = text.find(end[0], max(len(text) - len(end), 0))
    while start >= 0 and not end.startswith(text[start:]):
        start = text.find(end[0], start + 1)
    return start if start >= 0 else len(text)
