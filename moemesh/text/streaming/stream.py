"""Turns tokens into the parts of a reply as they arrive, and stops at stop strings."""

import codecs
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from moemesh.text.reply import Piece, join
from moemesh.text.streaming.scanner import EndOfReply, Parsing, Scanner
from moemesh.text.streaming.stops import StopFinder
from moemesh.text.streaming.writer import ReplyWriter
from moemesh.text.tokenizers.base import TokenizerBackend

type Parser = Callable[[Scanner, ReplyWriter], Parsing[object]]


class TextStream:
    """Detokenises one completion. Its pieces join up to the whole reply, wherever the tokens cut characters or stops.

    Without a parser, or once it has returned, everything is text. Stop strings apply only to the text. Special tokens
    have none, but a parser sees those among its `markers`, and a stop string may spell the others.
    """

    def __init__(
        self,
        backend: TokenizerBackend,
        stops: Sequence[str] = (),
        parser: Parser | None = None,
        markers: Collection[str] = (),
        *,
        continues_text: bool = False,
        keeps_stop: bool = False,
        skips_special: bool = True,
    ) -> None:
        """Makes the stream of one completion.

        Args:
            continues_text: the reply goes on from its prompt, so its first token keeps a leading space.
            keeps_stop: the text includes the stop string or end token that ended it.
            skips_special: without this, the special tokens that no parser takes are spelt out.
        """
        self.stop: str | None = None  # the stop string that was found

        self._backend = backend
        self._plain_pieces = backend.plain_pieces
        self._skipped_ids = backend.special_ids if skips_special else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_first = not continues_text
        self._is_mid_character = False

        self._stop_finder = StopFinder(stops, keeps_stop=keeps_stop)
        self._stop_letters = self._stop_finder.first_letters
        self._special_spellings: dict[int, str] = {}  # by token id; empty for a token that no stop string spells

        self._writer = ReplyWriter()
        self._scanner = Scanner(backend.marker_tokens(markers))
        self._parsing = parser(self._scanner, self._writer) if parser else None  # None once it has returned

        self.is_settled = False  # whether no parser runs, and nothing is held back

    @property
    def is_plain(self) -> bool:
        """Whether all further tokens are simply text."""
        return self._parsing is None and not self._stop_finder.stops and not self._is_first

    def add(self, token_id: int) -> Piece:
        """Takes the next token, and returns what has become certain with it."""
        piece = self._plain_pieces[token_id]
        if piece and self.is_settled and self._stop_letters.isdisjoint(piece.text):
            return piece  # the usual case

        if piece and not (self._is_mid_character or self._is_first):
            piece = self._parse(piece.text)
        else:
            piece = self._parse(self._decode(token_id))
            if self._stop_finder.stops and token_id in self._skipped_ids:
                released = self._match_stops_to_special(token_id)
                piece = join([piece, Piece(released)])

        is_busy = self._parsing or self._is_mid_character or self._is_first or self._stop_finder.is_busy
        self.is_settled = not is_busy
        return piece

    def add_plain(self, token_ids: Sequence[int]) -> Piece:
        """Takes many tokens at once. The stream must be `is_plain`."""
        self.is_settled = False
        pieces = list(map(self._plain_pieces.__getitem__, token_ids))
        if all(pieces) and not self._is_mid_character:
            return join(filter(None, pieces))

        texts = []
        for token_id, piece in zip(token_ids, pieces, strict=True):
            if piece and not self._is_mid_character:
                texts.append(piece.text)
            else:
                texts.append(self._decode(token_id))
        return Piece("".join(texts))

    def finish(self, *, is_complete: bool = False, end_token: int | None = None) -> Piece:
        """Returns what was held back.

        Args:
            is_complete: the model ended the reply, and no limit cut it short.
            end_token: the token with which it did, which was not added.
        """
        unfinished_character = self._utf8.decode(b"", final=True)
        pieces = [self._parse(unfinished_character)]

        if self._parsing:
            end = EndOfReply(is_complete=is_complete and self.stop is None)
            with suppress(EndOfReply, StopIteration):
                self._parsing.throw(end)
            self._end_parsing()
            pieces.append(self._take_parsed())

        pieces.append(Piece(self._stop_finder.release()))
        if end_token is not None and self._stop_finder.keeps_stop and self.stop is None:
            pieces.append(Piece(self._decode(end_token) + self._utf8.decode(b"", final=True)))
        return join(pieces)

    def _decode(self, token_id: int) -> str:
        """The whole characters that a token completes. For a parser's marker, that ends with its stand-in."""
        if self._parsing and token_id in self._scanner.stand_ins:
            self._is_mid_character = False
            return self._utf8.decode(b"", final=True) + self._scanner.stand_ins[token_id]
        if token_id in self._skipped_ids:
            return ""

        if self._is_first:
            token_bytes = self._backend.token_bytes(token_id, first=True)
        else:
            token_bytes = self._backend.later_bytes(token_id)
        text = self._utf8.decode(token_bytes)
        self._is_first = False
        self._is_mid_character = bool(self._utf8.buffer)
        return text

    def _parse(self, text: str) -> Piece:
        if self._parsing is None:
            return Piece(self._match_stops(text))

        self._scanner.pending += text
        has_returned = next(self._parsing, True)  # a parser that waits for more text yields None
        if has_returned:
            self._end_parsing()
        return self._take_parsed()

    def _end_parsing(self) -> None:
        """Drops the parser. What it left unread is text."""
        self._parsing = None
        rest = self._scanner.take_rest()
        for token_id, stand_in in self._scanner.stand_ins.items():
            if token_id in self._skipped_ids:
                rest = rest.replace(stand_in, "")
        self._writer.add_text(self._scanner.spell_markers(rest))

    def _take_parsed(self) -> Piece:
        """Takes what the parser has written, and passes its text through the stop strings."""
        pieces = self._writer.pieces
        self._writer.pieces = []
        piece = pieces[0] if len(pieces) == 1 else join(pieces)
        if not piece.text:
            return piece
        return Piece(self._match_stops(piece.text), piece.reasoning, piece.tool_calls)

    def _match_stops_to_special(self, token_id: int) -> str:
        """Unless some stop has the start of its spelling, a special token is skipped, and stops match across it."""
        if self._parsing and token_id in self._scanner.stand_ins:
            return ""
        if token_id not in self._special_spellings:
            spelling = self._backend.token_bytes(token_id).decode(errors="replace")
            is_in_a_stop = any(spelling[:2] in stop for stop in self._stop_finder.stops)
            self._special_spellings[token_id] = spelling if is_in_a_stop else ""
        return self._match_stops(self._special_spellings[token_id], is_hidden=True)

    def _match_stops(self, text: str, *, is_hidden: bool = False) -> str:
        """Returns the text that is certain to come before any stop string."""
        if self._stop_finder.stops:
            text = self._stop_finder.add(text, is_hidden=is_hidden)
            self.stop = self._stop_finder.found
        return text
