"""Attention in which an index chooses, for each query, the pools of consecutive tokens that it sees."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import usage
from moemesh.kernels.attention import EntryLayout
from moemesh.kernels.attention.api import online_softmax
from moemesh.kernels.precision import einsum
from moemesh.kernels.selection import DIFFERENTIABLE, MOSAIC_VERSIONS, XLA
from moemesh.kernels.sequences import Sequences


class Trips(NamedTuple):
    """What the XLA version takes in one trip of each loop."""

    queries: int
    scored_pages: int
    keys: int


ON_CPU = Trips(16, 128, 64)
ON_GPU = Trips(64, 1024, 512)  # each trip is a dozen launches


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
    index = lax.stop_gradient(index)
    tokens = len(queries)
    positions = jnp.arange(tokens) + (sequences.length - sequences.queries - sequences.first_query)[sequences.owners]
    positions = jnp.where(jnp.arange(tokens) < sequences.queries.sum(), positions, -1)
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.sparse_attention import attend_gpu as sparse_attention_gpu
        from moemesh.kernels.sparse_attention import index_gpu as sparse_index_gpu

        pool_size = cache.shape[2] // index.keys.shape[2]
        if sparse_attention_gpu.takes(queries, cache, pool_size) and sparse_index_gpu.takes(index, budget):
            usage.record("sparse_attention", version)
            return _in_kernels(queries, cache, layer, sequences, layout, index, budget, positions, version)
        version = XLA
    usage.record("sparse_attention", version)
    in_loops = partial(_in_loops, queries, cache, layer, sequences, layout, index, budget, positions, version)
    return lax.platform_dependent(cpu=partial(in_loops, is_gpu=False), default=partial(in_loops, is_gpu=True))


def _in_kernels(
    queries: Array,
    cache: Array,
    layer: Array | int,
    sequences: Sequences,
    layout: EntryLayout,
    index: Index,
    budget: int,
    positions: Array,
    version: str,
) -> Array:
    from moemesh.kernels.sparse_attention.attend_gpu import attend_to_pools
    from moemesh.kernels.sparse_attention.index_gpu import best_pools

    _, layer_pages, page_size, _, width = cache.shape
    pools_per_page = index.keys.shape[2]
    pool_size = page_size // pools_per_page
    most_pools = sequences.page_table.shape[1] * pools_per_page
    whole_pools, unfinished = jnp.divmod(positions + 1, pool_size)

    pools = jnp.arange(min(budget + 1, most_pools))[None]  # [tokens, pools], with the unfinished one last
    if most_pools > budget:
        best = best_pools(index, layer, sequences, positions, pool_size, budget, version)
        whole = whole_pools[:, None]
        pools = jnp.where(whole > budget, jnp.concatenate([best, whole], axis=1), pools)
    pages = sequences.page_table.at[sequences.owners[:, None], pools // pools_per_page].get(mode="clip")
    places = (layer * layer_pages + pages) * pools_per_page + pools % pools_per_page
    keys = jnp.minimum(whole_pools, budget) * pool_size + unfinished
    attended = attend_to_pools(queries[:, 0], cache.reshape(-1, width), places, keys, pool_size, version)
    return attended[:, None, :, layout.value_start : layout.value_start + layout.value_width]


def _in_loops(
    queries: Array,
    cache: Array,
    layer: Array | int,
    sequences: Sequences,
    layout: EntryLayout,
    index: Index,
    budget: int,
    positions: Array,
    version: str,
    *,
    is_gpu: bool,
) -> Array:
    trips = ON_GPU if is_gpu else ON_CPU
    is_fixed = version == DIFFERENTIABLE
    tokens = len(queries)
    page_size = cache.shape[2]
    pools_per_page = index.keys.shape[2]
    tile = min(tokens, trips.queries)
    pool_size = page_size // pools_per_page
    chosen = min(budget, sequences.page_table.shape[1] * pools_per_page) + 1
    block = min(max(trips.keys // pool_size, 1), chosen)  # pools

    def attend_tile(number: Array, result: Array) -> Array:
        first = jnp.minimum(number * tile, tokens - tile)
        own, position, sequence, index_queries, index_weights = (
            lax.dynamic_slice_in_dim(x, first, tile)
            for x in (queries, positions, sequences.owners, index.queries, index.weights)
        )
        page_table = sequences.page_table[sequence]
        whole_pools = (position + 1) // pool_size
        own_index = Index(index_queries, index_weights, index.keys)
        pools = _best_pools(own_index, layer, page_table, whole_pools, chosen - 1, trips.scored_pages, is_gpu=is_gpu)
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


def _best_pools(
    index: Index, layer: Array | int, page_table: Array, whole_pools: Array, budget: int, pages: int, *, is_gpu: bool
) -> Array:
    """int32 [queries, budget], best first, then -1 where there are too few. A tie goes to the earlier pool."""
    queries = len(page_table)
    pages = min(pages, page_table.shape[1])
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
        scores = jnp.concatenate([best[0], scores], axis=1)
        pools = jnp.concatenate([best[1], jnp.where(is_whole, pools, -1)], axis=1)
        if is_gpu:  # XLA may hand a sort by one key to CUB, which would keep the loops out of CUDA graphs
            costs, pools = lax.sort((-scores, pools), num_keys=2, is_stable=False)
            return -costs[:, :budget], pools[:, :budget]
        scores, order = lax.top_k(scores, budget)
        return scores, jnp.take_along_axis(pools, order, 1)

    none = jnp.full((queries, budget), -jnp.inf), jnp.full((queries, budget), -1)
    return lax.fori_loop(0, -(-whole_pools.max() // block), merge_block, none)[1]
