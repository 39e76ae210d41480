"""What every kind of tokenizer provides to the rest of moemesh."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, cached_property
from itertools import takewhile
from typing import TYPE_CHECKING

from moemesh import checks
from moemesh.text.length import check_characters, check_tokens, too_long
from moemesh.text.reply import Piece
from moemesh.text.tokenizers.markers import MarkerGuard
from moemesh.text.values import check_text

if TYPE_CHECKING:  # llguidance is loaded only when a request has a grammar
    from llguidance import LLTokenizer

# As <think> and [INST] do, DeepSeek's DSML between its wide bars, and MiniMax's [e~[ and ]~b].
_LOOKS_LIKE_MARKER = re.compile(r"<.+>|\[.+\]|｜.+｜|[\[\]].*\w.*[\[\]]", re.DOTALL)
_SUFFIXED_TAG = re.compile(r"(</?\w+):\w+>")
_NO_MARKERS = MarkerGuard([])


class TokenizerBackend(ABC):
    """A vocabulary, and the library that encodes with it. Users see it only through `Tokenizer`."""

    vocab_size: int
    eos_token_ids: tuple[int, ...]
    added_tokens: Mapping[str, int]  # the tokens that are matched whole, before any other
    special_ids: frozenset[int]  # the added tokens that have no text in a reply

    # What each subclass implements

    @abstractmethod
    def token_bytes(self, token_id: int, *, first: bool = False) -> bytes:
        """What a token adds to a text, which may be part of a character. Some drop a space when `first`."""

    @abstractmethod
    def _encode(self, protected: str, add_special_tokens: bool) -> list[int]:
        """Encodes text in which a `MarkerGuard` has broken the markers that must stay text."""

    @abstractmethod
    def _make_grammar_tokenizer(self) -> "LLTokenizer": ...

    # Encoding and decoding

    def encode(
        self, text: str, *, markers: bool = False, add_special_tokens: bool = True, token_limit: int | None = None
    ) -> list[int]:
        """Checks and encodes a user's text. `Tokenizer.encode` describes the arguments."""
        if token_limit is not None:
            check_characters(text, checks.integer("token_limit", token_limit, 0))
        check_text("the text", text)

        guard = _NO_MARKERS if markers else self.guard
        protected = guard.protect(text)
        return self.encode_protected(protected, add_special_tokens=add_special_tokens, token_limit=token_limit)

    def encode_protected(self, protected: str, *, add_special_tokens: bool, token_limit: int | None) -> list[int]:
        """Encodes text that has been through a `MarkerGuard`. The markers that are still whole become their tokens."""
        if token_limit is None:
            return self._encode(protected, add_special_tokens)

        check_tokens(protected, self._count_tokens, token_limit)
        token_ids = self._encode(protected, add_special_tokens)
        if len(token_ids) > token_limit:
            raise too_long(f"{len(token_ids)} tokens", token_limit)
        return token_ids

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        pieces: list[bytes] = []
        for given in token_ids:
            token_id = checks.integer("a token id", given, 0)
            if skip_special_tokens and token_id in self.special_ids:
                continue
            pieces.append(self.token_bytes(token_id, first=not pieces))
        return b"".join(pieces).decode(errors="replace")

    def _count_tokens(self, protected: str) -> int:
        return len(self._encode(protected, False))

    @cached_property
    def leading_tokens(self) -> tuple[int, ...]:
        """What `add_special_tokens` puts before a text, such as a BOS token."""
        first = self._encode("a", False)[:1]
        with_added = self._encode("a", True)
        return tuple(takewhile(lambda token_id: token_id not in first, with_added))

    # Markers

    def spells_marker(self, text: str) -> bool:
        """Whether `markers=True` would find a control token in a text. It is one quick scan, with no encoding."""
        return self.guard.finds(text)

    def marker_tokens(self, markers: Collection[str]) -> dict[str, int]:
        """The id of each of `markers` that is one token in this vocabulary."""
        return {marker: self._marker_ids[marker] for marker in markers if marker in self._marker_ids}

    @cached_property
    def _marker_ids(self) -> Mapping[str, int]:
        """Hy's tags have a suffix that differs between checkpoints, so `<think>` also names `<think:opensource>`."""
        unsuffixed = {}
        for text, token_id in self.added_tokens.items():
            suffixed = _SUFFIXED_TAG.fullmatch(text)
            if suffixed:
                unsuffixed[f"{suffixed[1]}>"] = token_id
        return {**unsuffixed, **self.added_tokens}

    @cached_property
    def control_tokens(self) -> frozenset[str]:
        """The special tokens, and added ones such as `<tool_call>`. Some vocabularies also add plain words."""
        controls = set()
        for text, token_id in self.added_tokens.items():
            if token_id in self.special_ids or _LOOKS_LIKE_MARKER.fullmatch(text):
                controls.add(text)
        return frozenset(controls)

    @cached_property
    def guard(self) -> MarkerGuard:
        """Guards a user's text against the control tokens."""
        return MarkerGuard(self.control_tokens)

    @cached_property
    def reply_guard(self) -> MarkerGuard:
        """Guards the model's earlier replies. In these, `<think>` and the like become the tokens that they were."""
        special = [text for text, token_id in self.added_tokens.items() if token_id in self.special_ids]
        return MarkerGuard(special)

    # Tables that all requests share

    @cached_property
    def grammar_tokenizer(self) -> "LLTokenizer":
        """The same vocabulary as llguidance's tokenizer, which takes about a second to make."""
        return self._make_grammar_tokenizer()

    @cached_property
    def later_bytes(self) -> Callable[[int], bytes]:
        """`token_bytes` of a token that is not the first, which remembers its answers."""
        return cache(self.token_bytes)

    @cached_property
    def plain_pieces(self) -> Mapping[int, Piece | None]:
        """The text of each token. It is None for an added token, and for one that is not whole characters."""
        return _PlainPieces(self)


class _PlainPieces(dict[int, Piece | None]):
    """Decodes each token when it is first looked up."""

    def __init__(self, backend: TokenizerBackend) -> None:
        super().__init__(dict.fromkeys(backend.added_tokens.values()))
        self._token_bytes = backend.token_bytes

    def __missing__(self, token_id: int) -> Piece | None:
        try:
            self[token_id] = Piece(self._token_bytes(token_id).decode())
        except UnicodeDecodeError:
            self[token_id] = None
        return self[token_id]
