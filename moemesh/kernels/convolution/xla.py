"""The convolution in plain JAX."""

import jax
from jax import Array, lax

from moemesh.kernels.convolution.base import L2_EPSILON, Filters, Part
from moemesh.kernels.runs import State
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.window import recent_rows


def convolve[S: State](
    x: Array, filters: Filters, histories: S, layer: Array | int, sequences: Sequences, parts: tuple[Part, ...]
) -> tuple[list[Array], S]:
    """See `api.convolve`."""
    tokens, channels = x.shape
    window, histories = recent_rows(x, histories, layer, sequences)
    entry = filters.entry(layer)
    taps = filters.taps[entry, :, 0]  # [channels, taps]
    convolved = sum(rows * taps[:, tap] for tap, rows in enumerate(window))
    if filters.bias is not None:
        convolved += filters.bias[entry]
    activated = jax.nn.silu(convolved)  # [tokens, channels]

    groups = channels // sum(part.width for part in parts)
    results = []
    start = 0
    for part in parts:
        stop = start + groups * part.width
        vectors = activated[:, start:stop].reshape(tokens, groups, part.width)
        results.append(vectors if part.length is None else _l2_normalize(vectors) * part.length)
        start = stop
    return results, histories


def _l2_normalize(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + L2_EPSILON)
