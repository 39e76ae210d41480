"""Says which tokens a grammar allows next, with llguidance."""

import copy
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from moemesh.errors import InputError, MoemeshError, one_line
from moemesh.text.tokenizers.base import TokenizerBackend

_WORD_BITS = 32


class Constraint:
    """One completion's place in its grammar. `banned` has the tokens that cannot come next, as `token_bits`."""

    def __init__(self, backend: TokenizerBackend, grammar: str, vocab_size: int, end_tokens: Collection[int]) -> None:
        import llguidance

        tokenizer = backend.grammar_tokenizer
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self.matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        if self.matcher.is_error():
            raise InputError(f"the schema or grammar cannot be used: {one_line(self.matcher.get_error())}")

        # The request's end tokens stand in for the tokenizer's, and are allowed only where the grammar may end.
        self._end_tokens = _bits_within(end_tokens, vocab_size)
        tokenizer_ends = _bits_within(tokenizer.eos_tokens, vocab_size)
        all_tokens = token_bits(slice(vocab_size), vocab_size)
        self._other_tokens = all_tokens & ~self._end_tokens & ~tokenizer_ends

        self.banned = self._find_banned(InputError)
        self.banned_ahead: list[np.ndarray] = []  # the same after each guess that `look_ahead` took
        self.can_look_ahead = True
        self._spare: llguidance.LLMatcher | None = None  # a copy from before the first guess
        self._since_spare: list[int] = []  # the tokens that it has not taken

    def copy(self) -> "Constraint":
        """A constraint at the same place, for another completion. This one must not have looked ahead."""
        twin = copy.copy(self)
        twin.matcher = self.matcher.deep_copy()
        return twin

    def accept(self, token: int) -> bool:
        """Takes a token, and says whether nothing can follow it. `banned` is stale until `update`."""
        self.matcher.consume_token(token)
        if self._spare is not None:
            self._since_spare.append(token)
        return self.matcher.is_stopped() and not self.matcher.is_error()

    def update(self) -> None:
        """Computes `banned` for the next token, which is the slow part."""
        self.banned = self._find_banned(MoemeshError)

    def look_ahead(self, guesses: Iterable[int]) -> int:
        """Fills `banned_ahead` for tokens that may come next, and returns how many it took. It stays in its place.

        It stops at a guess that is not allowed, or that nothing can follow.
        """
        if self._spare is None:
            self._spare = self.matcher.deep_copy()
            self._since_spare = []

        self.banned_ahead = []
        banned = self.banned
        consumed = 0
        for guess in guesses:
            if _has_bit(banned, guess) or _has_bit(self._end_tokens, guess):
                break
            self.matcher.consume_token(guess)
            consumed += 1
            if self.matcher.is_stopped():
                break
            try:
                banned = self._find_banned(MoemeshError)
            except MoemeshError:  # `update` raises it, if the reply does go this way
                break
            self.banned_ahead.append(banned)

        # An error is for ever, and llguidance cannot roll back a grammar that has `stop=` or `max_tokens=`.
        if consumed and not self.matcher.rollback(consumed):
            self.matcher = self._spare
            self.matcher.consume_tokens(self._since_spare)
            self._spare = None
            self.can_look_ahead = False
        return len(self.banned_ahead)

    def _find_banned(self, error: type[MoemeshError]) -> np.ndarray:
        mask = np.frombuffer(self.matcher.compute_bitmask(), np.uint32)
        allowed = mask[: len(self._other_tokens)] & self._other_tokens
        if self.matcher.is_error():
            raise error(f"the grammar cannot go on: {one_line(self.matcher.get_error())}")

        if self.matcher.is_accepting():
            allowed |= self._end_tokens
        if not allowed.any():
            raise error("the grammar allows no token here, but for end tokens and any that the model lacks")
        return ~allowed


def token_bits(tokens: Sequence[int] | np.ndarray | slice, vocab_size: int) -> np.ndarray:
    """A set of tokens as words of uint32, with one bit for each token, lowest first."""
    num_words = -(-vocab_size // _WORD_BITS)
    is_set = np.zeros(num_words * _WORD_BITS, bool)
    is_set[tokens] = True
    return np.packbits(is_set, bitorder="little").view(np.uint32)  # [num_words]


def _has_bit(words: np.ndarray, token: int) -> bool:
    """A token that is outside the vocabulary counts as set."""
    word, bit = divmod(token, _WORD_BITS)
    return not 0 <= word < len(words) or bool(int(words[word]) >> bit & 1)


def _bits_within(tokens: Collection[int], vocab_size: int) -> np.ndarray:
    return token_bits([token for token in tokens if token < vocab_size], vocab_size)
