"""The sum of a token's returned rows and its norm, as one Mosaic GPU kernel with a block to a token."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import mosaic
from moemesh.kernels.exchange.base import SumNorm
from moemesh.kernels.hopper import LANES
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.selection import KernelVersion

WIDEST = 64 * LANES  # the sum stays in registers


def supports(returned: Array) -> bool:
    width = returned.shape[1]
    return width % LANES == 0 and width <= WIDEST


def combine_and_normalize(returned: Array, rows: Array, norm: SumNorm, version: KernelVersion) -> Array:
    """See `api.combine`."""
    peers, tokens = rows.shape
    width = returned.shape[1]

    def combine(
        token: Array,
        returned_ref: Ref,  # [peers * tokens, width]
        rows_ref: Ref,  # [peers, tokens]
        weights_ref: Ref,  # [layers, width]
        layer_ref: Ref,
        result_ref: Ref,  # out: [tokens, width]
    ) -> None:
        def add_peer(peer: Array, total: Array) -> Array:
            row = rows_ref[peer, token]
            part = mosaic.across_lanes(returned_ref[peer * tokens + jnp.maximum(row, 0)])
            return total + jnp.where(row >= 0, part.astype(jnp.float32), 0.0)

        zeros = mosaic.across_lanes(jnp.zeros(width, jnp.float32))
        total = lax.fori_loop(0, peers, add_peer, zeros)

        inverse_rms = lax.rsqrt(jnp.sum(total * total) / width + norm.epsilon)
        normalized = total * inverse_rms
        weights = mosaic.across_lanes(weights_ref[layer_ref[0]])
        result_ref[token] = (normalized * weights).astype(result_ref.dtype)

    result = jax.ShapeDtypeStruct((tokens, width), returned.dtype)
    kernel = mosaic.launch(combine, result, blocks=tokens, version=version)
    return kernel(returned, rows, norm.weights, mosaic.scalar(norm.layer))
