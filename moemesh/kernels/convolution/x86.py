"""The call of the convolution in the native library, native/convolution.cc. It updates the histories in place."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moemesh.kernels import native
from moemesh.kernels.convolution.base import Filters, Part
from moemesh.kernels.runs import State, repack, unpack, write_log
from moemesh.kernels.sequences import Sequences

VECTOR = 8  # floats; kLanes in convolution_avx2.cc


def supports(histories: Array, parts: tuple[Part, ...]) -> bool:
    return histories.dtype == jnp.bfloat16 and all(part.width % VECTOR == 0 for part in parts)


def convolve[S: State](
    x: Array, filters: Filters, state: S, layer: Array | int, sequences: Sequences, parts: tuple[Part, ...]
) -> tuple[list[Array], S]:
    """See `api.convolve`."""
    histories, log, sequences = unpack(state, sequences)
    tokens, channels = x.shape
    groups = channels // sum(part.width for part in parts)
    entry = filters.entry(layer)
    taps = filters.taps[entry, :, 0].T  # [taps, channels]
    bias = jnp.zeros(channels, jnp.float32) if filters.bias is None else filters.bias[entry]
    lengths = np.array([part.length or 0 for part in parts], np.float32)

    results = [jax.ShapeDtypeStruct(histories.shape, histories.dtype)]
    results += [jax.ShapeDtypeStruct((tokens, groups, part.width), jnp.float32) for part in parts]
    call = jax.ffi.ffi_call(native.CONVOLUTION, results, input_output_aliases={0: 0})
    histories, *vectors = call(
        histories,
        x,
        taps,
        bias,
        jnp.int32(layer),
        sequences.query_starts,
        sequences.query_lens,
        sequences.seq_lens,
        sequences.request_slots,
        *([] if log is None else [sequences.decode_count]),
        lengths=lengths,
    )
    return vectors, repack(state, histories, write_log(log, layer, x))
