"""The shapes of the adapter pool, which a step with adapters takes as an argument."""

from typing import Any

import jax.numpy as jnp

from moemesh.model.adapters import Factors
from moemesh.model.decoder import Decoder
from moemesh.model.matrix import matrices_of
from moemesh.model.weights import Buffer
from moemesh.sharding.mesh import Axis


def adapter_buffers(model: Decoder, rank: int) -> dict[str, Any]:
    """`Factors` of `Buffer`s, for each matrix."""
    buffers = {}
    narrow = Axis("rank", rank)
    dtype = jnp.dtype(model.target.dtype)
    for matrix in matrices_of(model):
        layers = matrix.weight.buffer.axes[0]
        *slots, out, in_ = matrix.axes
        a = Buffer((layers, *slots, narrow, in_), dtype)
        b = Buffer((layers, *slots, out, narrow), dtype)
        buffers[matrix.name] = Factors._make([a, b, Buffer((layers,), jnp.dtype(jnp.int32))])
    return buffers
