"""The functions that a sparse attention layer calls: one chooses entries, and the other attends to a choice."""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import native, usage
from moemesh.kernels.attention.base import operation_for
from moemesh.kernels.selection import DIFFERENTIABLE, MOSAIC_VERSIONS, XLA, KernelVersion
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.sparse_attention import x86, xla
from moemesh.kernels.sparse_attention.base import Choice, Index, ScoringPlan, Source


def plan_scoring(
    sequences: Sequences, heads: int, page_size: int, pool_size: int, budget: int, *, version: KernelVersion = XLA
) -> ScoringPlan | None:
    """How `choose_pools` shares out a batch, for an index with so many `heads`. Both sizes count tokens.

    It is the same for all layers, so a step makes it once. Only the GPU's kernels need one.
    """
    if version not in MOSAIC_VERSIONS:
        return None
    from moemesh.kernels.sparse_attention import index_gpu

    return index_gpu.plan_scoring(sequences, _positions(sequences), heads, page_size, pool_size, budget)


def choose_pools(
    index: Index,
    layer: Array | int,
    sequences: Sequences,
    pool_size: int,
    budget: int,
    plan: ScoringPlan | None = None,
    *,
    version: KernelVersion = XLA,
) -> Choice:
    """Chooses each query's best `budget` whole pools of `pool_size` tokens, and then its unfinished pool.

    A tie goes to the earlier pool. The choice counts an entry for each token. Without a `plan`, one is made here.
    """
    positions = _positions(sequences)
    whole_pools, unfinished_tokens = jnp.divmod(positions + 1, pool_size)  # each [tokens]
    pools_per_page = index.pools_per_page
    pools_in_context = sequences.page_table.shape[1] * pools_per_page

    # A query within the budget sees all its pools, in order.
    pools = jnp.arange(most_pools(pool_size, budget, pools_in_context))[None]  # broadcasts to [tokens, pools]
    if pools_in_context > budget:
        if plan is None:
            heads = index.weights.shape[1]
            plan = plan_scoring(sequences, heads, pools_per_page * pool_size, pool_size, budget, version=version)
        best = _best_pools(lax.stop_gradient(index), layer, sequences, whole_pools, plan, budget, version)
        if pool_size > 1:
            best = jnp.concatenate([best, whole_pools[:, None]], axis=1)  # their count is the unfinished one's index
        pools = jnp.where(whole_pools[:, None] > budget, best, pools)

    pages = sequences.page_table.at[sequences.sequence_ids[:, None], pools // pools_per_page].get(mode="clip")
    places = pages * pools_per_page + pools % pools_per_page
    return Choice(places, jnp.minimum(whole_pools, budget) * pool_size + unfinished_tokens)


def most_pools(pool_size: int, budget: int, pools_in_context: int) -> int:
    """The pools for which a choice from `choose_pools` has room. Pools of one token are never unfinished."""
    unfinished = int(pool_size > 1)
    return min(budget + unfinished, pools_in_context)


def attend_to_chosen(
    queries: Array,
    sources: Sequence[Source],
    value_width: int,
    sinks: Array | None = None,
    *,
    version: KernelVersion = XLA,
) -> Array:
    """Attends each query to its chosen entries of all the sources, under one softmax.

    Args:
        queries: float32 [tokens, heads, width], already scaled.
        value_width: an entry is a key for all heads, and this many of its first channels are also the value.
        sinks: float32 [heads]: a score that joins each head's softmax, and has no value.

    Returns:
        float32 [tokens, heads, value_width], with zeros for a token that sees nothing.
    """
    operation = operation_for(sources[0].cache, "sparse_attention")
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.sparse_attention import attend_gpu

        if attend_gpu.supports(sources, value_width):
            usage.record(operation, version)
            return attend_gpu.attend_to_chosen(queries, sources, value_width, sinks, version)
        version = XLA

    usage.record(operation, version)
    if version in native.VERSIONS:
        return x86.attend_to_chosen(queries, sources, value_width, sinks, version)
    is_differentiable = version == DIFFERENTIABLE
    return _for_platform(partial(xla.attend_to_chosen, queries, sources, value_width, sinks, is_differentiable))


def _best_pools(
    index: Index,
    layer: Array | int,
    sequences: Sequences,
    whole_pools: Array,
    plan: ScoringPlan | None,
    budget: int,
    version: KernelVersion,
) -> Array:
    """int32 [tokens, budget], in no order. The row of a query with no more whole pools than that means nothing."""
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.sparse_attention import index_gpu

        if plan is not None and index_gpu.supports(index):
            usage.record("sparse_attention", version)
            return index_gpu.best_pools(index, layer, sequences.page_table, plan, budget, version)

    usage.record("sparse_attention", DIFFERENTIABLE if version == DIFFERENTIABLE else XLA)
    return _for_platform(partial(xla.best_pools, index, layer, sequences, whole_pools, budget))


def _for_platform(run: Callable[..., Array]) -> Array:
    return lax.platform_dependent(cpu=partial(run, is_gpu=False), default=partial(run, is_gpu=True))


def _positions(sequences: Sequences) -> Array:
    """int32 [tokens]: each token's position in its sequence; -1 for padding."""
    token = jnp.arange(len(sequences.sequence_ids))
    shifts = sequences.seq_lens - sequences.query_lens - sequences.query_starts  # [sequences]
    positions = token + shifts[sequences.sequence_ids]
    is_real = token < sequences.query_lens.sum()
    return jnp.where(is_real, positions, -1)
