"""What the Mosaic GPU kernels share. Only they import it, so other backends never load Pallas."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels.selection import MOSAIC_INTERPRETED

LANES = 128  # the threads of a warpgroup; a vector's length must be a multiple of it


def launch(body: Callable[..., None], results: Any, *, blocks: int, version: str) -> Callable[..., Any]:
    """The kernel that runs `body(block, *input_refs, *result_refs)` once in each block."""
    return plgpu.kernel(
        lambda *refs: body(lax.axis_index("block"), *refs),
        out_type=results,
        grid=(blocks,),
        grid_names=("block",),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if version == MOSAIC_INTERPRETED else None,
    )


def pad_to_lanes(x: Array, fill: float) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % LANES)], constant_values=fill)


def across_lanes(vector: Array) -> Array:
    """Gives element i to lane i % LANES, so that all vectors of one length can be combined."""
    return plgpu.layout_cast(vector, plgpu.Layout.WG_STRIDED(vector.shape, vec_size=1))


def lane_indices(length: int) -> Array:
    return across_lanes(lax.broadcasted_iota(jnp.int32, (length,), 0))
