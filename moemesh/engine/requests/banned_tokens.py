"""The tokens that `suppress_tokens` and `min_tokens` forbid. A mask has a bit for each token, lowest first."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from moemesh.engine.requests.options import Options
from moemesh.errors import InputError
from moemesh.text.grammars.constraint import token_bits


@dataclass(frozen=True)
class Bans:
    min_tokens: int
    early: np.ndarray  # uint32 [vocab / 32], until there are `min_tokens` new tokens
    late: np.ndarray | None

    @classmethod
    def of(cls, options: Options, end_tokens: Collection[int], vocab_size: int) -> "Bans | None":
        """`vocab_size` counts the ids that can be sampled."""
        suppressed = options.suppress_tokens
        if not suppressed and not options.min_tokens:
            return None
        early = _mask({*suppressed, *end_tokens} if options.min_tokens else suppressed, vocab_size)
        if _bans_all(early):
            raise InputError("suppress_tokens and min_tokens leave no token to choose")
        return cls(options.min_tokens, early, _mask(suppressed, vocab_size) if suppressed else None)

    def after(self, new_tokens: int) -> np.ndarray | None:
        return self.early if new_tokens < self.min_tokens else self.late


def join_masks(grammar: np.ndarray | None, bans: np.ndarray | None) -> np.ndarray | None:
    """A grammar that allows nothing else overrules the bans."""
    if grammar is None or bans is None:
        return bans if grammar is None else grammar
    both = grammar | bans
    return grammar if _bans_all(both) else both


def _mask(tokens: Collection[int], vocab_size: int) -> np.ndarray:
    """The bits past the vocabulary are set too."""
    known = [token for token in tokens if token < vocab_size]
    return token_bits(known, vocab_size) | ~token_bits(slice(vocab_size), vocab_size)


def _bans_all(mask: np.ndarray) -> bool:
    return not (~mask).any()
