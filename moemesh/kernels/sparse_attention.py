"""Attention in which an index chooses, for each query, the pools of consecutive tokens that it sees."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.attention import KEY_BLOCK, EntryLayout, online_softmax
from moemesh.kernels.precision import einsum
from moemesh.kernels.selection import DIFFERENTIABLE, XLA
from moemesh.kernels.sequences import Sequences

TILE = 16  # queries
SCORED_PAGES = 128  # at a time


class Index(NamedTuple):
    """A pool's score is the sum over heads of weight * relu(query . key)."""

    queries: Array  # float32 [tokens, index heads, width]
    weights: Array  # float32 [tokens, index heads]
    keys: Array  # [layers, pages, pools in a page, 1, width]


def sparse_attention(
    queries: Array,
    cache: Array,
    layer: Array | int,
    sequences: Sequences,
    layout: EntryLayout,
    index: Index,
    budget: int,
    *,
    version: str = XLA,
) -> Array:
    """As `paged_attention`, but a query sees only its best `budget` whole pools, and the unfinished one."""
    index, is_fixed = lax.stop_gradient(index), version == DIFFERENTIABLE
    tokens, page_size, pools_per_page = len(queries), cache.shape[2], index.keys.shape[2]
    tile, pool_size, owner = min(tokens, TILE), page_size // pools_per_page, sequences.owners
    positions = jnp.arange(tokens) + (sequences.length - sequences.queries - sequences.first_query)[owner]
    positions = jnp.where(jnp.arange(tokens) < sequences.queries.sum(), positions, -1)
    chosen = min(budget, sequences.page_table.shape[1] * pools_per_page) + 1
    block = min(max(KEY_BLOCK // pool_size, 1), chosen)  # pools

    def attend_tile(number: Array, result: Array) -> Array:
        first = jnp.minimum(number * tile, tokens - tile)
        own, position, sequence, index_queries, index_weights = (
            lax.dynamic_slice_in_dim(x, first, tile) for x in (queries, positions, owner, index.queries, index.weights)
        )
        page_table, whole_pools = sequences.page_table[sequence], (position + 1) // pool_size
        pools = _best_pools(Index(index_queries, index_weights, index.keys), layer, page_table, whole_pools, chosen - 1)
        pools = jnp.concatenate([whole_pools[:, None], pools, jnp.full((tile, -chosen % block), -1)], axis=1)

        def fetch(step: Array) -> tuple[Array, Array]:
            starts = pool_size * lax.dynamic_slice_in_dim(pools, step * block, block, axis=1)
            seen = (starts[:, :, None] + jnp.arange(pool_size)).reshape(tile, -1)  # positions
            pages = jnp.take_along_axis(page_table, seen // page_size, axis=1, mode="clip")
            return cache[layer, pages, seen % page_size], ((seen >= 0) & (seen <= position[:, None]))[:, None]

        steps = -(-(chosen if is_fixed else jnp.minimum(whole_pools.max() + 1, chosen)) // block)
        attended = online_softmax(own[:, None], steps, fetch, layout)
        return lax.dynamic_update_slice_in_dim(result, attended[:, 0], first, 0)

    result = jnp.zeros((*queries.shape[:-1], layout.value_width), jnp.float32)
    return lax.fori_loop(0, -(-(tokens if is_fixed else sequences.queries.sum()) // tile), attend_tile, result)


def _best_pools(index: Index, layer: Array | int, page_table: Array, whole_pools: Array, budget: int) -> Array:
    """int32 [queries, budget], best first, then -1 where there are too few. A tie goes to the earlier pool."""
    queries, pages = len(page_table), min(SCORED_PAGES, page_table.shape[1])
    block = pages * index.keys.shape[2]

    def merge_block(number: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        page_ids = jnp.take(page_table, number * pages + jnp.arange(pages), axis=1, mode="clip")
        keys = index.keys[layer, page_ids].reshape(queries, block, -1)
        matches = einsum("qhd,qpd->qhp", index.queries, keys, keys.dtype)
        scores = (index.weights[:, :, None] * jnp.maximum(matches, 0)).sum(1)
        pools = number * block + jnp.arange(block)
        is_whole = pools < whole_pools[:, None]
        # The sum can be -0, which top_k ranks below 0.
        scores = jnp.where(is_whole, jnp.where(scores == 0, 0, scores), -jnp.inf)
        scores, order = lax.top_k(jnp.concatenate([best[0], scores], axis=1), budget)
        return scores, jnp.take_along_axis(jnp.concatenate([best[1], jnp.where(is_whole, pools, -1)], 1), order, 1)

    none = jnp.full((queries, budget), -jnp.inf), jnp.full((queries, budget), -1)
    return lax.fori_loop(0, -(-whole_pools.max() // block), merge_block, none)[1]
