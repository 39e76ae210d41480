"""Turns tokens into text as they arrive, and stops at stop strings."""

import codecs
from collections.abc import Sequence

from moemesh.text.tokenizer import Tokenizer


class TextStream:
    """The pieces that it returns join up to the whole text, wherever the tokens cut characters or stops."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), *, continues_text: bool = False) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopFinder(stops)
        self._is_first = not continues_text

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def add(self, token_id: int) -> str:
        """The text that is now certain."""
        if self._tokenizer.is_special(token_id):
            return ""
        piece = self._tokenizer.token_bytes(token_id, first=self._is_first)
        self._is_first = False
        return self._stops.add(self._utf8.decode(piece))

    def finish(self) -> str:
        """The text that was held back."""
        return self._stops.add(self._utf8.decode(b"", final=True)) + self._stops.release()


class StopFinder:
    """Passes text through up to the first stop string to be completed, holding back what could begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def add(self, text: str) -> str:
        if self.found:
            return ""
        text, self._held = self._held + text, ""
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.found = True
            return text[: min(matches)[1]]
        certain = min((_start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[:certain]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; len(text) if there is none."""
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
