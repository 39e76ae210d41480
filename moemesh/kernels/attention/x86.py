"""The call of paged attention in the native library, native/attention.cc."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moemesh.kernels import native
from moemesh.kernels.attention.base import EntryLayout
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.sequences import Sequences


def paged_attention(
    queries: Array, cache: Array, layer: Array | int, sequences: Sequences, layout: EntryLayout, version: KernelVersion
) -> Array:
    """See `api.paged_attention`."""
    result = jax.ShapeDtypeStruct((*queries.shape[:-1], layout.value_width), jnp.float32)
    call = jax.ffi.ffi_call(native.PAGED_ATTENTION, result)
    return call(
        queries,
        cache,
        jnp.int32(layer),
        sequences.query_starts,
        sequences.query_lens,
        sequences.seq_lens,
        sequences.page_table,
        value_start=np.int64(layout.value_start),
        avx512=version == native.AVX512,
    )
