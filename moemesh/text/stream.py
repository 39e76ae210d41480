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

    Without a parser, or once it has returned, everything is text. Stop strings apply only to the text. Special tokens
    have none, unless they are among the parser's `markers`.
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
        self._utf8, self._is_mid_character = codecs.getincrementaldecoder("utf-8")("replace"), False
        self._reply = Reply()
        self._scanner = Scanner(tokenizer._tokens_among(markers))
        self._parsing = parser(self._scanner, self._reply) if parser else None  # None once it has returned
        self.stop: str | None = None  # the stop string that was found
        self._plain_pieces, self._stop_letters = tokenizer._plain_pieces, self._stops.first_letters
        self._is_settled = False  # no parser runs, and nothing is held back

    @property
    def is_plain(self) -> bool:
        """Whether all further tokens are simply text."""
        return self._parsing is None and not self._stops.stops and not self._is_first

    def add(self, token_id: int) -> Piece:
        """What is now certain."""
        piece = self._plain_pieces[token_id]
        if piece and self._is_settled and self._stop_letters.isdisjoint(piece.text):
            return piece
        is_whole = not (self._is_mid_character or self._is_first)
        piece = self._parse(piece.text if piece and is_whole else self._decode(token_id))
        self._is_settled = not (self._parsing or self._is_mid_character or self._is_first or self._stops.is_busy)
        return piece

    def add_plain(self, token_ids: Sequence[int]) -> Piece:
        """Many at once, when `is_plain`."""
        pieces, self._is_settled = map(self._plain_pieces.__getitem__, token_ids), False
        texts = [
            piece.text if piece and not self._is_mid_character else self._decode(token)
            for token, piece in zip(token_ids, pieces, strict=True)
        ]
        return Piece("".join(texts))

    def finish(self) -> Piece:
        """What was held back."""
        pieces = [self._parse(self._utf8.decode(b"", final=True))]
        if self._parsing:
            with suppress(EndOfReply, StopIteration):
                self._parsing.throw(EndOfReply())
            pieces.append(self._take_reply())
        return join([*pieces, Piece(self._stops.release())])

    def _decode(self, token_id: int) -> str:
        if stand_in := self._scanner.stand_ins.get(token_id):
            self._is_mid_character = False
            return self._utf8.decode(b"", final=True) + (stand_in if self._parsing else self._scanner.spelt(stand_in))
        if token_id in self._tokenizer._special_ids:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token_id, first=self._is_first))
        self._is_first, self._is_mid_character = False, bool(self._utf8.buffer)
        return text

    def _parse(self, text: str) -> Piece:
        if self._parsing is None:
            return Piece(self._pass_stops(text))
        self._scanner.pending += text
        if next(self._parsing, True):
            self._parsing = None
            self._reply.text(self._scanner.spelt(self._scanner.pending))
        return self._take_reply()

    def _take_reply(self) -> Piece:
        pieces, self._reply.pieces = self._reply.pieces, []
        piece = pieces[0] if len(pieces) == 1 else join(pieces)
        return Piece(self._pass_stops(piece.text), *piece[1:]) if piece.text else piece

    def _pass_stops(self, text: str) -> str:
        if self._stops.stops:
            text, self.stop = self._stops.add(text), self._stops.found
        return text


class StopFinder:
    """Passes text through up to the first stop string to be completed, holding back what could begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.first_letters = stops, {stop[0] for stop in stops}
        self._held = ""
        self.found: str | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._held or self.found)

    def add(self, text: str) -> str:
        if self.found or (not self._held and self.first_letters.isdisjoint(text)):
            return "" if self.found else text
        text, self._held = self._held + text, ""
        if matches := [(start + len(stop), start, stop) for stop in self.stops if (start := text.find(stop)) >= 0]:
            _, start, self.found = min(matches)
            return text[:start]
        certain = min(start_of_partial(text, stop) for stop in self.stops)
        self._held = text[certain:]
        return text[:certain]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held
