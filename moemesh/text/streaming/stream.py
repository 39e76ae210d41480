"""Turns tokens into the parts of a reply as they arrive, and stops at stop strings."""

import codecs
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from moemesh.text.reply import Piece, Reply, join
from moemesh.text.streaming.scanner import EndOfReply, Parsing, Scanner
from moemesh.text.streaming.stops import StopFinder
from moemesh.text.tokenizers.base import TokenizerBackend

type Parser = Callable[[Scanner, Reply], Parsing[object]]


class TextStream:
    """The pieces that it returns join up to the whole reply, wherever the tokens cut characters or stops.

    Without a parser, or once it has returned, everything is text. Stop strings apply only to the text. Special tokens
    have none, but a parser sees those among its `markers`, and a stop string may spell the others.
    """

    def __init__(
        self,
        tokenizer: TokenizerBackend,
        stops: Sequence[str] = (),
        parser: Parser | None = None,
        markers: Collection[str] = (),
        *,
        continues_text: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._plain_pieces = tokenizer.plain_pieces
        self._stops = StopFinder(stops)
        self._stop_letters = self._stops.first_letters
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._reply = Reply()
        self._scanner = Scanner(tokenizer.marker_tokens(markers))
        self._parsing = parser(self._scanner, self._reply) if parser else None  # None once it has returned
        self._is_first = not continues_text
        self._is_mid_character = False
        self._is_settled = False  # no parser runs, and nothing is held back
        self._spelt_in_stops: dict[int, str] = {}  # of each special token so far; empty if no stop spells it
        self.stop: str | None = None  # the stop string that was found

    @property
    def is_plain(self) -> bool:
        """Whether all further tokens are simply text."""
        return self._parsing is None and not self._stops.stops and not self._is_first

    def add(self, token_id: int) -> Piece:
        """What is now certain."""
        piece = self._plain_pieces[token_id]
        if piece and self._is_settled and self._stop_letters.isdisjoint(piece.text):
            return piece
        if piece and not (self._is_mid_character or self._is_first):
            piece = self._parse(piece.text)
        else:
            piece = self._parse(self._decode(token_id))
            if self._stops.stops and token_id in self._tokenizer.special_ids:
                piece = join([piece, Piece(self._pass_special(token_id))])
        self._is_settled = not (self._parsing or self._is_mid_character or self._is_first or self._stops.is_busy)
        return piece

    def add_plain(self, token_ids: Sequence[int]) -> Piece:
        """Many at once, when `is_plain`."""
        self._is_settled = False
        pieces = map(self._plain_pieces.__getitem__, token_ids)
        texts = [
            piece.text if piece and not self._is_mid_character else self._decode(token)
            for token, piece in zip(token_ids, pieces, strict=True)
        ]
        return Piece("".join(texts))

    def finish(self, *, is_complete: bool = False) -> Piece:
        """What was held back. `is_complete` says that the model ended the reply, and no limit cut it short."""
        pieces = [self._parse(self._utf8.decode(b"", final=True))]
        if self._parsing:
            with suppress(EndOfReply, StopIteration):
                self._parsing.throw(EndOfReply(is_complete=is_complete and self.stop is None))
            self._end_parsing()
            pieces.append(self._take_reply())
        return join([*pieces, Piece(self._stops.release())])

    def _decode(self, token_id: int) -> str:
        if self._parsing and token_id in self._scanner.stand_ins:
            self._is_mid_character = False
            return self._utf8.decode(b"", final=True) + self._scanner.stand_ins[token_id]
        if token_id in self._tokenizer.special_ids:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token_id, first=self._is_first))
        self._is_first = False
        self._is_mid_character = bool(self._utf8.buffer)
        return text

    def _parse(self, text: str) -> Piece:
        if self._parsing is None:
            return Piece(self._pass_stops(text))
        self._scanner.pending += text
        if next(self._parsing, True):
            self._end_parsing()
        return self._take_reply()

    def _end_parsing(self) -> None:
        """What the parser left unread is text."""
        self._parsing = None
        rest = self._scanner.take_rest()
        for token_id, stand_in in self._scanner.stand_ins.items():
            if token_id in self._tokenizer.special_ids:
                rest = rest.replace(stand_in, "")
        self._reply.text(self._scanner.spelt(rest))

    def _take_reply(self) -> Piece:
        pieces = self._reply.pieces
        self._reply.pieces = []
        piece = pieces[0] if len(pieces) == 1 else join(pieces)
        return Piece(self._pass_stops(piece.text), *piece[1:]) if piece.text else piece

    def _pass_special(self, token_id: int) -> str:
        """Unless some stop has the start of its spelling, a special token is skipped, and stops match across it."""
        if self._parsing and token_id in self._scanner.stand_ins:
            return ""
        if token_id not in self._spelt_in_stops:
            spelling = self._tokenizer.token_bytes(token_id).decode(errors="replace")
            is_wanted = any(spelling[:2] in stop for stop in self._stops.stops)
            self._spelt_in_stops[token_id] = spelling if is_wanted else ""
        return self._pass_stops(self._spelt_in_stops[token_id], is_hidden=True)

    def _pass_stops(self, text: str, *, is_hidden: bool = False) -> str:
        if self._stops.stops:
            text = self._stops.add(text, is_hidden=is_hidden)
            self.stop = self._stops.found
        return text
