"""Turns tokens into text as they arrive, and stops at stop strings."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from moemesh.text.tokenizer import ReplyReader


class Piece(NamedTuple):
    text: str = ""
    reasoning: str = ""


class TextStream:
    """The pieces that it returns join up to the whole reply, wherever the tokens cut characters or stops.

    Stop strings apply to the text, and not to the reasoning.
    """

    def __init__(self, reader: ReplyReader, stops: Sequence[str] = ()) -> None:
        self._reader, self._stops = reader, StopFinder(stops)
        self._utf8 = {channel: codecs.getincrementaldecoder("utf-8")("replace") for channel in Piece._fields}

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def add(self, token_id: int) -> Piece:
        """What is now certain."""
        channel, added = self._reader.read(token_id)
        characters = self._utf8[channel].decode(added)
        return Piece(text=self._stops.add(characters)) if channel == "text" else Piece(reasoning=characters)

    def finish(self) -> Piece:
        """What was held back."""
        text, reasoning = (decoder.decode(b"", final=True) for decoder in self._utf8.values())
        return Piece(self._stops.add(text) + self._stops.release(), reasoning)


def join(pieces: Sequence[Piece]) -> Piece:
    return Piece("".join(piece.text for piece in pieces), "".join(piece.reasoning for piece in pieces))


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
