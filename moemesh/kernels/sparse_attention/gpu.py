"""Sparse attention on a GPU, in three Mosaic GPU kernels.

`index_gpu.py` scores each query's pools, `top_k_gpu.py` lists the best of them, and `attend_gpu.py` attends to those.
"""

import jax.numpy as jnp
from jax import Array

from moemesh.kernels.attention import EntryLayout
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.sparse_attention import attend_gpu, index_gpu
from moemesh.kernels.sparse_attention.base import Index


def supports(queries: Array, cache: Array, index: Index, budget: int) -> bool:
    pool_size = cache.shape[2] // index.pools_per_page
    return attend_gpu.supports(queries, cache, pool_size) and index_gpu.supports(index, budget)


def sparse_attention(
    queries: Array,
    cache: Array,
    layer: Array | int,
    sequences: Sequences,
    layout: EntryLayout,
    index: Index,
    budget: int,
    positions: Array,
    version: KernelVersion,
) -> Array:
    """See `api.sparse_attention`."""
    _, pages_in_layer, page_size, _, width = cache.shape
    pools_per_page = index.pools_per_page
    pool_size = page_size // pools_per_page
    max_pools = sequences.page_table.shape[1] * pools_per_page
    whole_pools, unfinished_tokens = jnp.divmod(positions + 1, pool_size)  # each [tokens]

    # A query within the budget sees its pools in order. Any other sees the best, and then the unfinished one.
    pools = jnp.arange(min(budget + 1, max_pools))[None]  # broadcasts to [tokens, pools]
    if max_pools > budget:
        best = index_gpu.best_pools(index, layer, sequences, positions, pool_size, budget, version)
        unfinished_pool = whole_pools[:, None]
        is_over_budget = unfinished_pool > budget
        pools = jnp.where(is_over_budget, jnp.concatenate([best, unfinished_pool], axis=1), pools)

    pages = sequences.page_table.at[sequences.sequence_ids[:, None], pools // pools_per_page].get(mode="clip")
    places = (layer * pages_in_layer + pages) * pools_per_page + pools % pools_per_page  # in the cache, in pools
    num_keys = jnp.minimum(whole_pools, budget) * pool_size + unfinished_tokens
    attended = attend_gpu.attend_to_pools(queries[:, 0], cache.reshape(-1, width), places, num_keys, pool_size, version)
    return attended[:, None, :, layout.value_columns]
