"""Structured output: which tokens a grammar allows next, by llguidance."""

import copy
from collections.abc import Collection
from typing import Any

import numpy as np

from moemesh.errors import InputError, MoemeshError, one_line
from moemesh.text.tokenizers.base import TokenizerBackend


class Constraint:
    """One completion's place in its grammar. `banned` has a bit for each token, lowest first."""

    def __init__(self, tokenizer: TokenizerBackend, grammar: str, vocab_size: int, end_tokens: Collection[int]) -> None:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._matcher: Any = llguidance.LLMatcher(tokenizer.grammar_tokenizer, grammar, log_level=0, limits=limits)
        self._end_tokens = token_bits([token for token in end_tokens if token < vocab_size], vocab_size)
        own_ends = [token for token in tokenizer.grammar_tokenizer.eos_tokens if token < vocab_size]
        self._others = token_bits(slice(vocab_size), vocab_size) & ~self._end_tokens & ~token_bits(own_ends, vocab_size)
        if self._matcher.is_error():
            raise InputError(f"the schema or grammar cannot be used: {one_line(self._matcher.get_error())}")
        self.banned = self._find_banned(InputError)

    def copy(self) -> "Constraint":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def accept(self, token: int) -> bool:
        """Takes a token, and says whether nothing can follow it. If anything can, `update` must come next."""
        self._matcher.consume_token(token)
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def update(self) -> None:
        self.banned = self._find_banned(MoemeshError)

    def _find_banned(self, error: type[MoemeshError]) -> np.ndarray:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(self._others)] & self._others
        if self._matcher.is_error():
            raise error(f"the grammar cannot go on: {one_line(self._matcher.get_error())}")
        if self._matcher.is_accepting():
            allowed |= self._end_tokens
        if not allowed.any():
            raise error("the grammar allows no token here, but for end tokens and any that the model lacks")
        return ~allowed


def token_bits(tokens: Any, vocab_size: int) -> np.ndarray:
    is_set = np.zeros(-(-vocab_size // 32) * 32, bool)
    is_set[tokens] = True
    return np.packbits(is_set, bitorder="little").view(np.uint32)
