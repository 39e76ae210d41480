"""Sparse attention in plain JAX. For a tile of queries at a time, it finds the best pools and attends to them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.attention.base import EntryLayout
from moemesh.kernels.attention.xla import online_softmax
from moemesh.kernels.precision import einsum
from moemesh.kernels.rounding import ceil_div
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.sparse_attention.base import Index


class TripSizes(NamedTuple):
    """How much one trip of each loop takes."""

    queries: int
    scored_pages: int
    keys: int


ON_CPU = TripSizes(queries=16, scored_pages=128, keys=64)
ON_GPU = TripSizes(queries=64, scored_pages=1024, keys=512)  # each trip is a dozen launches


def sparse_attention(
    queries: Array,
    cache: Array,
    layer: Array | int,
    sequences: Sequences,
    layout: EntryLayout,
    index: Index,
    budget: int,
    positions: Array,
    *,
    is_differentiable: bool,
    is_gpu: bool,
) -> Array:
    """See `api.sparse_attention`. To have a gradient, the loops of attention run to their greatest lengths."""
    trip = ON_GPU if is_gpu else ON_CPU
    tokens = len(queries)
    tile_size = min(tokens, trip.queries)
    page_size = cache.shape[2]
    pool_size = page_size // index.pools_per_page
    budget = min(budget, sequences.page_table.shape[1] * index.pools_per_page)
    max_pools = budget + 1  # with the unfinished one
    pools_per_block = min(max(trip.keys // pool_size, 1), max_pools)

    def attend_tile(tile: Array, result: Array) -> Array:
        first = jnp.minimum(tile * tile_size, tokens - tile_size)

        def take_tile(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, first, tile_size)

        own_queries = take_tile(queries)
        position = take_tile(positions)
        sequence = take_tile(sequences.sequence_ids)
        own_index = Index(take_tile(index.queries), take_tile(index.weights), index.keys)
        page_table = sequences.page_table[sequence]  # [tile_size, pages]

        whole_pools = (position + 1) // pool_size  # their count, which is also the index of the unfinished pool
        best = _best_pools(own_index, layer, page_table, whole_pools, budget, trip.scored_pages, is_gpu=is_gpu)
        unfinished = whole_pools[:, None]
        padding = jnp.full((tile_size, -max_pools % pools_per_block), -1)
        pools = jnp.concatenate([unfinished, best, padding], axis=1)  # [tile_size, pools in whole blocks]

        def fetch(block: Array) -> tuple[Array, Array]:
            starts = pool_size * lax.dynamic_slice_in_dim(pools, block * pools_per_block, pools_per_block, axis=1)
            key_positions = (starts[:, :, None] + jnp.arange(pool_size)).reshape(tile_size, -1)  # [tile_size, keys]
            pages = jnp.take_along_axis(page_table, key_positions // page_size, axis=1, mode="clip")
            entries = cache[layer, pages, key_positions % page_size]
            is_seen = (key_positions >= 0) & (key_positions <= position[:, None])
            return entries, is_seen[:, None]

        num_blocks: Array | int = ceil_div(max_pools, pools_per_block)
        if not is_differentiable:
            num_pools = jnp.minimum(whole_pools.max() + 1, max_pools)
            num_blocks = ceil_div(num_pools, pools_per_block)
        # Each query has keys of its own, so it counts as a sequence of one query.
        attended = online_softmax(own_queries[:, None], num_blocks, fetch, layout)
        return lax.dynamic_update_slice_in_dim(result, attended[:, 0], first, 0)

    result = jnp.zeros((*queries.shape[:-1], layout.value_width), jnp.float32)
    num_tiles: Array | int = ceil_div(tokens, tile_size)
    if not is_differentiable:
        num_tiles = ceil_div(sequences.query_lens.sum(), tile_size)
    return lax.fori_loop(0, num_tiles, attend_tile, result)


class _Ranking(NamedTuple):
    """Each query's best pools so far. Both are [queries, budget]."""

    scores: Array
    pools: Array


def _best_pools(
    index: Index,
    layer: Array | int,
    page_table: Array,  # [queries, pages]
    whole_pools: Array,  # [queries]
    budget: int,
    pages_per_block: int,
    *,
    is_gpu: bool,
) -> Array:
    """int32 [queries, budget], best first, then -1 where there are too few. A tie goes to the earlier pool."""
    num_queries, max_pages = page_table.shape
    pages_per_block = min(pages_per_block, max_pages)
    pools_per_block = pages_per_block * index.pools_per_page

    def merge_block(block: Array, best: _Ranking) -> _Ranking:
        table_columns = block * pages_per_block + jnp.arange(pages_per_block)
        page_ids = jnp.take(page_table, table_columns, axis=1, mode="clip")
        keys = index.keys[layer, page_ids].reshape(num_queries, pools_per_block, -1)
        matches = einsum("qhd,qpd->qhp", index.queries, keys, keys.dtype)  # [queries, heads, pools]
        scores = (index.weights[:, :, None] * jnp.maximum(matches, 0)).sum(1)

        pools = block * pools_per_block + jnp.arange(pools_per_block)
        is_whole = pools < whole_pools[:, None]
        scores = jnp.where(scores == 0, 0, scores)  # the sum can be -0, which top_k ranks below 0
        scores = jnp.where(is_whole, scores, -jnp.inf)
        scores = jnp.concatenate([best.scores, scores], axis=1)
        pools = jnp.concatenate([best.pools, jnp.where(is_whole, pools, -1)], axis=1)

        if is_gpu:  # XLA may hand a sort by one key to CUB, which would keep the loops out of CUDA graphs
            costs, pools = lax.sort((-scores, pools), num_keys=2, is_stable=False)
            return _Ranking(-costs[:, :budget], pools[:, :budget])
        scores, order = lax.top_k(scores, budget)
        return _Ranking(scores, jnp.take_along_axis(pools, order, 1))

    empty = _Ranking(jnp.full((num_queries, budget), -jnp.inf), jnp.full((num_queries, budget), -1))
    num_blocks = ceil_div(whole_pools.max(), pools_per_block)
    return lax.fori_loop(0, num_blocks, merge_block, empty).pools
