"""What the versions of sparse attention share.

A *pool* is what is chosen as one: a single token, or a few consecutive ones. The index has a key for each whole pool.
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


class ScoringPlan(NamedTuple):
    """How a GPU shares out the scoring. The queries take turns, so that their scores have room."""

    spans: Array  # int32 [turns, fields of `index_gpu.Spans`, blocks]
    whole_pools: Array  # int32 [turns, tokens in a turn]: how many each query sees


class Choice(NamedTuple):
    """The entries that each token sees. It holds for any layer of a cache."""

    places: Array  # int32 [tokens, pools]: page * pools in a page + offset. Those that are not seen may be anything
    num_entries: Array  # int32 [tokens]: how many entries of those pools it sees, from the first on; 0 for padding


class Source(NamedTuple):
    """One layer of a cache, and what each token sees of it."""

    cache: Array  # [layers, pages, entries in a page, 1, width]: floats, or `FP8`
    layer: Array | int
    choice: Choice
    pool_size: int = 1  # entries in a pool
