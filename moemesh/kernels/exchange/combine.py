"""The sum of what comes back for each token in a stage of the exchange."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from moemesh.kernels import usage
from moemesh.kernels.residual import rms_normalize
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA


class SumNorm(NamedTuple):
    """The RMS norm that one layer applies to its sums."""

    weights: Array  # float32 [layers, width]
    layer: Array | int
    epsilon: float

    def apply(self, x: Array, dtype: DTypeLike) -> Array:
        return (rms_normalize(x, self.epsilon) * self.weights[self.layer]).astype(dtype)


def combine(returned: Array, rows: Array, norm: SumNorm | None = None, *, version: str = XLA) -> Array:
    """Sums each token's rows in float32, in the order of the peers.

    XLA fuses the plain sum into what reads it. It cannot fuse a norm with it, so a kernel does that.

    Args:
        returned: [peers * tokens, width], a buffer from each peer.
        rows: int32 [peers, tokens], each token's row in each buffer; -1 for none.

    Returns:
        [tokens, width]: float32, or after a norm the type of `returned`.
    """
    if norm is not None and version in MOSAIC_VERSIONS:
        from moemesh.kernels.exchange import combine_gpu

        if combine_gpu.takes(returned):
            usage.record("plan", version)
            return combine_gpu.combine_and_normalize(returned, rows, norm, version)
        usage.record("plan", XLA)
    peers, tokens = rows.shape
    total = jnp.zeros((tokens, returned.shape[1]), jnp.float32)
    for peer in range(peers):
        places = peer * tokens + jnp.maximum(rows[peer], 0)
        part = returned.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
        total += jnp.where(rows[peer, :, None] >= 0, part, 0)
    return total if norm is None else norm.apply(total, returned.dtype)
