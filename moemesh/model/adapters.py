"""LoRA inside the forward pass: a matrix W acts as W + b @ a.

All loaded adapters share one pair of factors for each matrix. Each owns a range of their rank, and a token uses
only its own adapter's range. So one product serves a batch that mixes adapters.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moemesh.kernels.matmul import grouped_matmul
from moemesh.kernels.precision import einsum


class Factors(NamedTuple):
    a: Array  # [layers, rank, in], or [layers, slots, rank, in]
    b: Array  # [layers, out, rank], or [layers, slots, out, rank]
    is_used: Array | None = None  # int32 [layers]: 0 where they are all zeros, and need not be read


class Adapters(NamedTuple):
    factors: dict[str, Factors]  # by `Matrix.name`
    ranges: Array | None  # int32 [rows], from `rank_range`. None in training, where all rows use the whole rank

    def own_part(self, narrow: Array) -> Array:
        """Zeroes what lies outside each row's range in [rows, ..., rank]."""
        if self.ranges is None:
            return narrow
        rank = jnp.arange(narrow.shape[-1])
        ranges = self.ranges.reshape(-1, *[1] * (narrow.ndim - 1))
        return jnp.where((rank >= ranges >> 16) & (rank < ranges & 0xFFFF), narrow, 0)

    def change(self, name: str, x: Array, layer: Array | int, sizes: Array, version: str) -> Array:
        """What they add to `grouped_matmul` of x [rows, in] by one matrix."""
        a, b, is_used = self.factors[name]
        if is_used is None:
            return _differentiable_change(x, a[layer], b[layer], sizes)
        (narrow,) = grouped_matmul(x, [a], layer, sizes * is_used[layer], version=version)
        return grouped_matmul(self.own_part(narrow), [b], layer, sizes * is_used[layer], version=version)[0]


def rank_range(start: int, stop: int) -> int:
    return start << 16 | stop


def _differentiable_change(x: Array, a: Array, b: Array, sizes: Array) -> Array:
    """`grouped_matmul` has no gradient for its weights. These are small enough to gather for each row."""
    if a.ndim == 2:
        return einsum("rk,ok->ro", einsum("ri,ki->rk", x, a, jnp.float32), b, jnp.float32)
    group = jnp.minimum((jnp.arange(len(x))[:, None] >= jnp.cumsum(sizes)).sum(1), len(sizes) - 1)
    return ((x[:, None] * a[group]).sum(2)[:, None] * b[group]).sum(2)
