"""Turns tokens into the parts of a reply as they arrive, and stops at stop strings."""

import codecs
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from moemesh.text.reply import Piece, Reply, join
from moemesh.text.scanner import EndOfReply, Parsing, Scanner, start_of_partial
from moemesh.text.tokenizer import Tokenizer

type Parser = Callable[[Scanner, Reply], Parsing[object]]


class TextStream:
    """The pieces that it returns join up to the whole reply, wherever the tokens cut characters or stops.

    Without a parser everything is text. Stop strings apply only to the text. Special tokens have none, unless they
    are among the parser's `markers`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        parser: Parser | None = None,
        markers: Collection[str] = (),
        *,
        continues_text: bool = False,
    ) -> None:
        self._tokenizer, self._is_first, self._stops = tokenizer, not continues_text, StopFinder(stops)
        self._utf8, self._reply = codecs.getincrementaldecoder("utf-8")("replace"), Reply()
        self._scanner = Scanner(tokenizer._tokens_among(markers))
        self._parsing = parser(self._scanner, self._reply) if parser else None

    @property
    def stop(self) -> str | None:
        """The stop string that was found."""
        return self._stops.found

    def add(self, token_id: int) -> Piece:
        """What is now certain."""
        if stand_in := self._scanner.stand_ins.get(token_id):
            return self._parse(self._utf8.decode(b"", final=True) + stand_in)
        if token_id in self._tokenizer._special_ids:
            return Piece()
        is_first, self._is_first = self._is_first, False
        return self._parse(self._utf8.decode(self._tokenizer.token_bytes(token_id, first=is_first)))

    def finish(self) -> Piece:
        """What was held back."""
        pieces = [self._parse(self._utf8.decode(b"", final=True))]
        if self._parsing:
            with suppress(EndOfReply, StopIteration):
                self._parsing.throw(EndOfReply())
            pieces.append(self._take_reply())
        return join([*pieces, Piece(self._stops.release())])

    def _parse(self, text: str) -> Piece:
        if self._parsing is None:
            return Piece(self._stops.add(text))
        self._scanner.pending += text
        next(self._parsing, None)
        return self._take_reply()

    def _take_reply(self) -> Piece:
        pieces, self._reply.pieces = self._reply.pieces, []
        piece = pieces[0] if len(pieces) == 1 else join(pieces)
        return Piece(self._stops.add(piece.text), piece.reasoning, piece.tool_calls)


class StopFinder:
    """Passes text through up to the first stop string to be completed, holding back what could begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def add(self, text: str) -> str:
        if self.found or not self._stops:
            return "" if self.found else text
        text, self._held = self._held + text, ""
        if matches := [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            _, start, self.found = min(matches)
            return text[:start]
        certain = min(start_of_partial(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held
