"""The types and formulas that the versions of the exchange's operations share."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from moemesh.kernels.residual import rms_normalize


class Plan(NamedTuple):
    """Where each token goes in the buffers of one stage of the exchange.

    A peer is a host or a device. Its buffer starts with the tokens that need it; the others fill it from the end.
    """

    row: Array  # int32 [peers, tokens]: each token's row in each buffer; -1 if it does not need that peer
    token: Array  # int32 [peers, tokens]: the token in each row
    counts: Array  # int32 [peers]: the rows in use in each buffer


class SumNorm(NamedTuple):
    """The RMS norm that one layer applies to the sums of its experts' results."""

    weights: Array  # float32 [layers, width]
    layer: Array | int
    epsilon: float

    def apply(self, x: Array, dtype: DTypeLike) -> Array:
        normalized = rms_normalize(x, self.epsilon) * self.weights[self.layer]
        return normalized.astype(dtype)


def slots_of_peer(slots: Array, peer: Array, slots_per_peer: int) -> Array:
    """Renumbers slots from the peer's first one, with -1 for those that the peer does not hold."""
    local = slots - peer * slots_per_peer
    return jnp.where((local >= 0) & (local < slots_per_peer), local, -1)
