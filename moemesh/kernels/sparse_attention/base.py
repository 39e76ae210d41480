"""The index, which the versions of sparse attention share.

A *pool* is a few consecutive tokens of a sequence. The index has one key for each whole pool.
"""

from typing import NamedTuple

from jax import Array


class Index(NamedTuple):
    """What scores the pools for each query. A pool's score is the sum over heads of weight * relu(query . key)."""

    queries: Array  # float32 [tokens, index heads, width]
    weights: Array  # float32 [tokens, index heads]
    keys: Array  # [layers, pages, pools in a page, 1, width]

    @property
    def pools_per_page(self) -> int:
        return self.keys.shape[2]
