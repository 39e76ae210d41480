"""The tokens that only add their own text to a reply, as most do. The engine hands these over without any check."""

from moemesh.text.reply import NOTHING, Piece
from moemesh.text.tokenizers.base import TokenizerBackend


class PlainTokens(dict[int, Piece | None]):
    """The text of each token, or None if it could end a reply, start a stop string or be part of a character.

    A token is examined when it is first looked up. Requests that have the same stops and end tokens share a table.
    """

    def __init__(self, backend: TokenizerBackend | None, stops: tuple[str, ...], end_tokens: frozenset[int]) -> None:
        super().__init__(dict.fromkeys(end_tokens))
        self._backend = backend
        self._stop_letters = {stop[0] for stop in stops}

    def __missing__(self, token: int) -> Piece | None:
        if token < 0:  # the sampler found no token
            return None
        piece = NOTHING if self._backend is None else self._backend.plain_pieces[token]
        if piece is not None and not self._stop_letters.isdisjoint(piece.text):
            piece = None
        self[token] = piece
        return piece
