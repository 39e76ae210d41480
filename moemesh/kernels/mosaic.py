"""What the Mosaic GPU kernels share. Only they import it, so other backends never load Pallas."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels.hopper import LANES
from moemesh.kernels.selection import MOSAIC_INTERPRETED


def launch(
    body: Callable[..., None],
    results: Any,
    *,
    blocks: int,
    version: str,
    scratch: Sequence[Any] = (),
    approximate: bool = False,  # allows the hardware's exp, good to about 2**-21, and its tanh, good to 2**-11
) -> Callable[..., Any]:
    """The kernel that runs `body(block, *input_refs, *result_refs, *scratch_refs)` once in each block."""
    is_interpreted = version == MOSAIC_INTERPRETED

    def run(*refs: Any) -> None:
        body(lax.axis_index("block"), *refs)

    return plgpu.kernel(
        run,
        out_type=results,
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=body.__name__,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=approximate),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if is_interpreted else None,
    )


def unravel(block: Array, grid: Sequence[int]) -> list[Array]:
    """A block's index along each axis of a grid whose last axis runs fastest."""
    return [lax.rem(lax.div(block, math.prod(grid[axis + 1 :])), size) for axis, size in enumerate(grid)]


def swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory laid out as `wgmma` reads it."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(shape[-1] * itemsize * 8)
    transforms = plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def pipeline[State](
    steps: Array | int,
    stages: int,
    fetch: Callable[[Array, Array], None],
    use: Callable[[Array, Array, State], State],
    state: State,
    lag: int = 0,
) -> State:
    """Runs `use(step, stage, state)` for each step, with `fetch(step, stage)` up to `stages` steps ahead.

    `use` waits for its stage's copies. When it returns, it has finished with the stage of `lag` steps before.
    """

    def run(step: Array, state: State) -> State:
        state = use(step, lax.rem(step, stages), state)
        finished = step - lag

        @pl.when((finished >= 0) & (finished + stages < steps))
        def refill() -> None:
            plgpu.commit_smem()  # orders the lanes' reads before the copy that overwrites them
            fetch(finished + stages, lax.rem(finished, stages))

        return state

    lax.fori_loop(0, jnp.minimum(steps, stages), lambda step, _: fetch(step, step), None)
    return lax.fori_loop(0, steps, run, state)


def window(start: Array | int, size: int, alignment: int | None = None) -> Any:
    """A slice whose start is a multiple of its size, or of `alignment`."""
    return pl.ds(start if isinstance(start, int) else pl.multiple_of(start, alignment or size), size)


def scalar(value: Array | int) -> Array:
    """A number as a kernel's input."""
    return jnp.asarray(value, jnp.int32).reshape(1)


def pad_to_lanes(x: Array, fill: float) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % LANES)], constant_values=fill)


def across_lanes(vector: Array) -> Array:
    """Gives element i to lane i % LANES, so that all vectors of one length can be combined."""
    return plgpu.layout_cast(vector, plgpu.Layout.WG_STRIDED(vector.shape, vec_size=1))


def load_vector(ref: Any) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.WG_STRIDED(ref.shape, vec_size=1), optimized=False)


def lane_indices(length: int) -> Array:
    return across_lanes(lax.broadcasted_iota(jnp.int32, (length,), 0))


def load_tile(ref: Any) -> Array:
    """A matrix in the registers that `wgmma` uses, from memory of any layout."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)


def load_column(ref: Any) -> Array:
    """A vector with an entry for each row of a tile."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def store_tile(ref: Any, tile: Array) -> None:
    if hasattr(plgpu, "store"):
        plgpu.store(ref, tile, optimized=False)
    else:  # JAX 0.11 stores to any layout without being asked
        ref[...] = tile


def tile_indices(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def per_row(vector: Array, shape: tuple[int, ...]) -> Array:
    return lax.broadcast_in_dim(vector, shape, [0])
