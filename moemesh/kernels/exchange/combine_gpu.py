"""The sum of a token's returned rows and its norm, as one Mosaic GPU kernel with a block to a token."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import mosaic
from moemesh.kernels.exchange.combine import SumNorm
from moemesh.kernels.hopper import LANES

WIDEST = 64 * LANES  # the sum stays in registers


def takes(returned: Array) -> bool:
    return returned.shape[1] % LANES == 0 and returned.shape[1] <= WIDEST


def combine_and_normalize(returned: Array, rows: Array, norm: SumNorm, version: str) -> Array:
    peers, tokens = rows.shape
    width = returned.shape[1]

    def combine(token: Array, returned_ref: Any, rows_ref: Any, weights_ref: Any, layer_ref: Any, y_ref: Any) -> None:
        def add_peer(peer: Array, total: Array) -> Array:
            row = rows_ref[peer, token]
            part = mosaic.across_lanes(returned_ref[peer * tokens + jnp.maximum(row, 0)])
            return total + jnp.where(row >= 0, part.astype(jnp.float32), 0.0)

        total = lax.fori_loop(0, peers, add_peer, mosaic.across_lanes(jnp.zeros(width, jnp.float32)))
        scale = lax.rsqrt(jnp.sum(total * total) / width + norm.epsilon)
        y_ref[token] = (total * scale * mosaic.across_lanes(weights_ref[layer_ref[0]])).astype(y_ref.dtype)

    result = jax.ShapeDtypeStruct((tokens, width), returned.dtype)
    layer = mosaic.scalar(norm.layer)
    return mosaic.launch(combine, result, blocks=tokens, version=version)(returned, rows, norm.weights, layer)
