"""The function that a sparse attention layer calls."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import usage
from moemesh.kernels.attention import EntryLayout
from moemesh.kernels.selection import DIFFERENTIABLE, MOSAIC_VERSIONS, XLA, KernelVersion
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.sparse_attention import xla
from moemesh.kernels.sparse_attention.base import Index


def sparse_attention(
    queries: Array,
    cache: Array,
    layer: Array | int,
    sequences: Sequences,
    layout: EntryLayout,
    index: Index,
    budget: int,
    *,
    version: KernelVersion = XLA,
) -> Array:
    """As `paged_attention`, but a query sees only its best `budget` whole pools, and the unfinished one."""
    index = lax.stop_gradient(index)
    positions = _positions(sequences, len(queries))
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.sparse_attention import gpu

        if gpu.supports(queries, cache, index, budget):
            usage.record("sparse_attention", version)
            return gpu.sparse_attention(queries, cache, layer, sequences, layout, index, budget, positions, version)
        version = XLA

    usage.record("sparse_attention", version)

    def run_xla(is_gpu: bool) -> Array:
        return xla.sparse_attention(
            queries,
            cache,
            layer,
            sequences,
            layout,
            index,
            budget,
            positions,
            is_differentiable=version == DIFFERENTIABLE,
            is_gpu=is_gpu,
        )

    return lax.platform_dependent(cpu=partial(run_xla, is_gpu=False), default=partial(run_xla, is_gpu=True))


def _positions(sequences: Sequences, tokens: int) -> Array:
    """int32 [tokens]: each token's position in its sequence; -1 for padding."""
    token = jnp.arange(tokens)
    shifts = sequences.seq_lens - sequences.query_lens - sequences.query_starts  # [sequences]
    positions = token + shifts[sequences.sequence_ids]
    is_real = jnp.arange(tokens) < sequences.query_lens.sum()
    return jnp.where(is_real, positions, -1)
