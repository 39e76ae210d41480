"""Sparse attention in plain JAX, for a tile of queries at a time, in loops that follow the real lengths."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.attention.base import as_float32
from moemesh.kernels.precision import einsum
from moemesh.kernels.rounding import ceil_div, round_up
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.softmax import LOWEST, SoftmaxState
from moemesh.kernels.sparse_attention.base import Index, Source


class TripSizes(NamedTuple):
    """How much one trip of each loop takes."""

    queries: int
    scored_pages: int
    keys: int


ON_CPU = TripSizes(queries=16, scored_pages=128, keys=64)
ON_GPU = TripSizes(queries=64, scored_pages=1024, keys=512)  # each trip is a dozen launches

type TakeTile = Callable[[Array], Array]  # cuts one tile's rows from an array [tokens, ...]


def _fill_by_tiles(result: Array, tile_size: int, tokens_used: Array, run: Callable[[TakeTile], Array]) -> Array:
    """Sets the first `tokens_used` rows of `result` [tokens, ...], a tile at a time, to what `run` gives."""
    tokens = len(result)
    tile_size = min(tokens, tile_size)

    def fill_tile(tile: Array, result: Array) -> Array:
        first = jnp.minimum(tile * tile_size, tokens - tile_size)
        rows = run(lambda x: lax.dynamic_slice_in_dim(x, first, tile_size))
        return lax.dynamic_update_slice_in_dim(result, rows, first, 0)

    tiles = (tokens_used + tile_size - 1) // tile_size
    return lax.fori_loop(0, tiles, fill_tile, result)


def _recomputed_by_tiles(tokens: int, tile_size: int, run: Callable[[TakeTile], Array]) -> Array:
    """What `run` gives for all tokens. The backward pass runs each tile again, so that it keeps no gathered entries."""
    tile_size = math.gcd(tokens, tile_size)

    def run_tile(first: Array) -> Array:
        return run(lambda x: lax.dynamic_slice_in_dim(x, first, tile_size))

    tiles = lax.map(jax.checkpoint(run_tile, prevent_cse=False), jnp.arange(0, tokens, tile_size))
    return lax.collapse(tiles, 0, 2)


def best_pools(
    index: Index, layer: Array | int, sequences: Sequences, whole_pools: Array, budget: int, *, is_gpu: bool
) -> Array:
    """int32 [tokens, budget]: the best of each query's `whole_pools` [tokens], if it has more than that."""
    trip = ON_GPU if is_gpu else ON_CPU

    def rank_tile(take_tile: TakeTile) -> Array:
        own_index = Index(take_tile(index.queries), take_tile(index.weights), index.keys)
        page_table = sequences.page_table[take_tile(sequences.sequence_ids)]  # [tile_size, pages]
        own_pools = take_tile(whole_pools)
        return _rank_pools(own_index, layer, page_table, own_pools, budget, trip.scored_pages, is_gpu=is_gpu)

    best = jnp.zeros((len(whole_pools), budget), jnp.int32)
    return _fill_by_tiles(best, trip.queries, sequences.query_lens.sum(), rank_tile)


class _Ranking(NamedTuple):
    """Each query's best pools so far. Both are [queries, budget]."""

    scores: Array
    pools: Array


def _rank_pools(
    index: Index,
    layer: Array | int,
    page_table: Array,  # [queries, pages]
    whole_pools: Array,  # [queries]
    budget: int,
    pages_per_block: int,
    *,
    is_gpu: bool,
) -> Array:
    """int32 [queries, budget], best first. Nothing is scored if all the queries are within the budget."""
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
    most = whole_pools.max()
    num_blocks = jnp.where(most > budget, ceil_div(most, pools_per_block), 0)
    return lax.fori_loop(0, num_blocks, merge_block, empty).pools


def attend_to_chosen(
    queries: Array,
    sources: Sequence[Source],
    value_width: int,
    sinks: Array | None,
    is_differentiable: bool,
    *,
    is_gpu: bool,
) -> Array:
    """See `api.attend_to_chosen`. To have a gradient, the loops run to their greatest lengths."""
    trip = ON_GPU if is_gpu else ON_CPU
    tokens, heads, _ = queries.shape
    if is_differentiable:  # each trip of the backward pass adds to the gradient of all that it could have read
        sources = [source._replace(cache=source.cache[source.layer][None], layer=0) for source in sources]

    def attend_tile(take_tile: TakeTile) -> Array:
        own_queries = take_tile(queries)
        state = _first_state(len(own_queries), heads, value_width, sinks)
        for source in sources:
            own_source = source._replace(choice=jax.tree.map(take_tile, source.choice))
            state = _add_source(state, own_queries, own_source, trip.keys, is_differentiable)
        weight_sum = jnp.maximum(state.weight_sum, 1)  # it is 0 for a query that saw nothing, and else at least 1
        return state.value_sum / weight_sum[..., None]

    if is_differentiable:
        return _recomputed_by_tiles(tokens, trip.queries, attend_tile)
    num_entries = sum(source.choice.num_entries for source in sources)  # [tokens]
    tokens_used = jnp.where(num_entries > 0, jnp.arange(tokens) + 1, 0).max()
    result = jnp.zeros((tokens, heads, value_width), jnp.float32)
    return _fill_by_tiles(result, trip.queries, tokens_used, attend_tile)


def _first_state(queries: int, heads: int, value_width: int, sinks: Array | None) -> SoftmaxState:
    """The state of queries that have seen nothing but their sinks."""
    shape = (queries, heads)
    value_sum = jnp.zeros((*shape, value_width))
    if sinks is None:
        return SoftmaxState(jnp.full(shape, LOWEST, jnp.float32), jnp.zeros(shape), value_sum)
    return SoftmaxState(jnp.broadcast_to(jnp.maximum(sinks, LOWEST), shape), jnp.ones(shape), value_sum)


def _add_source(
    state: SoftmaxState, queries: Array, source: Source, keys_per_block: int, is_differentiable: bool
) -> SoftmaxState:
    """Adds the entries that queries [queries, heads, width] see of one source, a block of pools at a time."""
    choice = source.choice
    max_pools = choice.places.shape[1]
    pools_per_block = min(max(keys_per_block // source.pool_size, 1), max_pools)
    block_size = pools_per_block * source.pool_size
    padding = round_up(max_pools, pools_per_block) - max_pools
    places = jnp.pad(choice.places, ((0, 0), (0, padding)))

    def add_block(block: Array, state: SoftmaxState) -> SoftmaxState:
        pools = lax.dynamic_slice_in_dim(places, block * pools_per_block, pools_per_block, axis=1)
        entry_places = pools[:, :, None] * source.pool_size + jnp.arange(source.pool_size)
        pages, offsets = jnp.divmod(entry_places.reshape(len(queries), block_size), source.cache.shape[2])
        entries = source.cache[source.layer, pages, offsets, 0]  # [queries, keys, width]
        is_seen = block * block_size + jnp.arange(block_size) < choice.num_entries[:, None]  # [queries, keys]
        return _add_entries(state, queries, entries, is_seen)

    if is_differentiable:
        return lax.fori_loop(0, ceil_div(max_pools, pools_per_block), add_block, state)
    return lax.fori_loop(0, ceil_div(choice.num_entries.max(), block_size), add_block, state)


def _add_entries(state: SoftmaxState, queries: Array, entries: Array, is_seen: Array) -> SoftmaxState:
    """One step of the online softmax, in which each query has entries [queries, keys, width] of its own."""
    precision = lax.Precision.HIGHEST if entries.dtype == jnp.float32 else None
    # An unseen entry may be another request's NaN, which no zero weight hides.
    entries = jnp.where(is_seen[:, :, None], as_float32(entries), 0)
    values = entries[..., : state.value_sum.shape[-1]]

    scores = jnp.einsum("qhd,qkd->qhk", queries, entries, precision=precision)
    scores = jnp.where(is_seen[:, None], scores, -jnp.inf)  # [queries, heads, keys]
    max_score = jnp.maximum(state.max_score, scores.max(-1))
    weights = jnp.exp(scores - max_score[..., None])
    rescale = jnp.exp(state.max_score - max_score)

    weighted_values = jnp.einsum("qhk,qkd->qhd", weights, values, precision=precision)
    weight_sum = state.weight_sum * rescale + weights.sum(-1)
    return SoftmaxState(max_score, weight_sum, state.value_sum * rescale[..., None] + weighted_values)
