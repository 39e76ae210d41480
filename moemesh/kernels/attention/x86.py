"""The call of paged attention in the native library, native/attention.cc."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moemesh.kernels import native
from moemesh.kernels.attention.base import EntryLayout
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.sequences import Sequences

NO_WINDOW = 2**31 - 1  # longer than any sequence


def attend_with_log_sums(
    queries: Array,
    cache: Array,
    layer: Array | int,
    sequences: Sequences,
    layout: EntryLayout,
    version: KernelVersion,
    window: int | None = None,
    sinks: Array | None = None,
) -> tuple[Array, Array]:
    """The result of `api.paged_attention`, and the log-sum-exp of the scores and sinks, [tokens, kv_heads, heads].

    A token of no sequence, or of one with no entries, gets zeros and -inf.
    """
    result = jax.ShapeDtypeStruct((*queries.shape[:-1], layout.value_width), jnp.float32)
    log_sums = jax.ShapeDtypeStruct(queries.shape[:-1], jnp.float32)
    call = jax.ffi.ffi_call(native.PAGED_ATTENTION, (result, log_sums))
    attended, log_sum_exps = call(
        queries,
        cache,
        jnp.int32(layer),
        sequences.query_starts,
        sequences.query_lens,
        sequences.seq_lens,
        sequences.page_table,
        np.zeros((0, 0), np.float32) if sinks is None else sinks,
        value_start=np.int64(layout.value_start),
        window=np.int64(NO_WINDOW if window is None else window),
        avx512=version != native.AVX2,
    )
    return attended, log_sum_exps
