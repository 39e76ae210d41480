"""The dense and the grouped matmul as Mosaic GPU kernels.

A block multiplies a tile of a matrix by a tile of rows. The weights are the left operand of `wgmma`: only that one
can come from registers, where packed weights are decoded, and only the right one can be as narrow as the few rows of
a decode step. Results go from registers straight to memory, which leaves all shared memory to the stages.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from moemesh.kernels import mosaic
from moemesh.kernels.hopper import ALIGNMENT, CORES, WGMMA_ROWS
from moemesh.kernels.matmul import weights_gpu
from moemesh.kernels.matmul.weights_gpu import WeightTile
from moemesh.kernels.packed import Packed, Stack
from moemesh.kernels.sequences import spread_work

NARROWEST, WIDEST = 16, 128  # rows in a tile
STAGE_BYTES = 108 * 1024  # for all stages, so that two blocks share a core
DECODE_STEP = 128  # columns
MOST_STAGES = 8
MOST_SPLITS = 16
BLOCKS_PER_CORE = 2
PADDED_UP_TO = 1024  # rows of a dense matrix that is copied to make it whole tiles
SUMMED_UP_TO = 2**22  # products in a dense matmul that XLA's reduction does, since it has too few tiles to share out


class Tiles(NamedTuple):
    """Of rows that are sorted by group, with each group starting a tile."""

    group: Array  # int32 [tiles]; unset past those in use
    used: Array  # int32 [1]


class Tiling(NamedTuple):
    width: int  # rows of x
    height: int  # rows of each matrix
    step: int  # columns
    stages: int


def takes(stack: Stack) -> bool:
    out = stack.shape[-2]
    can_pad = len(stack.shape) == 3 and not isinstance(stack, Packed) and out <= PADDED_UP_TO
    return weights_gpu.takes(stack) and (out % WGMMA_ROWS == 0 or can_pad)


def tile_rows(rows: int, groups: int) -> int:
    """Enough for nearly every group, if they have about `rows` in all."""
    return min(max(pl.next_power_of_2(2 * rows // groups), NARROWEST), WIDEST)


def most_tiles(rows: int, groups: int, width: int) -> int:
    return (rows + min(groups, rows) * (width - 1)) // width


def dense(x: Array, stacks: Sequence[Stack], layer: Array, rows: Array, version: str) -> list[Array]:
    """x @ matrix.T for each stack, in one launch for each format among them. Zeros from `rows` [1] on."""
    x = x.astype(jnp.bfloat16)
    is_small = x.size * sum(stack.shape[-2] for stack in stacks) <= SUMMED_UP_TO
    if is_small and not any(isinstance(stack, Packed) for stack in stacks):
        return [_summed(x, stack, layer, rows) for stack in stacks]
    products: dict[int, Array] = {}
    formats = [weights_gpu.storage_format(stack) for stack in stacks]
    for wanted in dict.fromkeys(formats):
        own = {index: stack for index, stack in enumerate(stacks) if formats[index] == wanted}
        products.update(zip(own, _dense(x, list(own.values()), layer, rows, version), strict=True))
    return [products[index] for index in range(len(stacks))]


def by_group(x: Array, stacks: Sequence[Stack], layer: Array, sizes: Array, version: str) -> list[Array]:
    """For groups that follow each other without gaps. Rows past the sum of `sizes` are left unset."""
    width = tile_rows(len(x), len(sizes))
    counts = pl.cdiv(sizes, width)
    starts = jnp.cumsum(sizes) - sizes
    group, number = spread_work(counts, most_tiles(len(x), len(sizes), width))
    sources = (starts[group] + number * width)[:, None] + jnp.arange(width)  # [tiles, width]
    tiled = jnp.take(x.astype(jnp.bfloat16), sources.ravel(), axis=0, mode="clip")
    tiles = Tiles(group, counts.sum(keepdims=True))

    row_group, row_number = spread_work(sizes, len(x))
    places = (jnp.cumsum(counts) - counts)[row_group] * width + row_number
    products = (by_tile(tiled, [stack], layer, tiles, jnp.float32, version) for stack in stacks)
    return [jnp.take(y, places, axis=0, mode="clip") for y in products]


def by_tile(
    x: Array,
    stacks: Sequence[Stack],
    layer: Array | int,
    tiles: Tiles,
    dtype: DTypeLike,
    version: str,
    combine: Callable[..., Array] = lambda product: product,
) -> Array:
    """`combine` of the products of each tile of x with its group's matrix in each stack.

    Few of the tiles may be in use, so the grid just fills the GPU, and its blocks take the work in turn.
    """
    groups, out, depth = stacks[0].shape[-3:]
    tiling = _choose_tiling(stacks, len(x) // len(tiles.group), together=len(stacks))
    parts = out // tiling.height
    blocks = min(len(tiles.group) * parts, BLOCKS_PER_CORE * CORES)

    def expert_matmul(block: Array, layer_ref: Any, tiles_ref: Any, x_ref: Any, inputs: Any, *refs: Any) -> None:
        y_ref, x_smem, arrived, scratches = refs

        def run_work(turn: Array, _: None) -> None:
            work = block + turn * blocks
            tile = lax.div(work, parts)
            first_out = lax.rem(work, parts) * tiling.height
            matrix = first_matrix + tiles_ref.group[tile]
            weights = [
                WeightTile(*own, matrix, first_out, version) for own in zip(stacks, inputs, scratches, strict=True)
            ]
            rows = mosaic.window(tile * tiling.width, tiling.width)
            products = _multiply(weights, x_ref.at[rows], x_smem, arrived, 0, depth // tiling.step)
            _store(y_ref.at[rows, mosaic.window(first_out, tiling.height)], combine(*products))
            plgpu.commit_smem()  # the next turn's copies overwrite what this one read

        first_matrix = layer_ref[0] * groups
        lax.fori_loop(0, lax.div(tiles_ref.used[0] * parts - block + blocks - 1, blocks), run_work, None)

    result = jax.ShapeDtypeStruct((len(x), out), dtype)
    scratch = _scratch(stacks, tiling)
    # An exact activation spills registers on the widest tiles, for digits that the rounding to bfloat16 then drops.
    kernel = mosaic.launch(expert_matmul, result, blocks=blocks, scratch=scratch, version=version, approximate=True)
    return kernel(mosaic.scalar(layer), tiles, x, [weights_gpu.kernel_inputs(stack) for stack in stacks])


def _summed(x: Array, stack: Any, layer: Array, rows: Array) -> Array:
    matrix = stack.reshape(-1, *stack.shape[-2:])[layer]
    products = x[:, None].astype(jnp.float32) * matrix.astype(jnp.float32)  # [rows, out, depth]
    return jnp.where(jnp.arange(len(x))[:, None, None] < rows, products, 0).sum(2)


@partial(jax.jit, static_argnames="version")  # so that the copies of a layer are traced once
def _dense(x: Array, given: list[Stack], layer: Array, rows: Array, version: str) -> list[Array]:
    """Where the tiles are too few for the GPU, the depth is split too. XLA adds those parts as it next reads them."""
    stacks = [_in_whole_tiles(stack, layer) for stack in given]
    tiling = _choose_tiling(stacks, min(max(pl.next_power_of_2(len(x)), ALIGNMENT), WIDEST), together=1)
    edges = [0, *itertools.accumulate(stack.shape[-2] for stack in stacks)]  # in the joint result
    row_tiles = pl.cdiv(len(x), tiling.width)
    parts = edges[-1] // tiling.height
    splits = _choose_splits(x.shape[1] // tiling.step, row_tiles * parts)
    steps = x.shape[1] // tiling.step // splits
    tiling = tiling._replace(stages=min(tiling.stages, steps))

    def dense_matmul(block: Array, layer_ref: Any, rows_ref: Any, x_ref: Any, inputs: Any, *refs: Any) -> None:
        y_ref, x_smem, arrived, (scratch,) = refs
        part, row_tile, split = mosaic.unravel(block, (parts, row_tiles, splits))
        first_out = part * tiling.height
        own_rows = mosaic.window(row_tile * tiling.width, tiling.width)
        own_y = y_ref.at[split, own_rows, mosaic.window(first_out, tiling.height)]
        rows_left = rows_ref[0] - row_tile * tiling.width
        matrix = layer_ref[0]

        def run(index: int) -> None:
            own_matrix = matrix if stacks[index].shape == given[index].shape else 0
            weights = WeightTile(stacks[index], inputs[index], scratch, own_matrix, first_out - edges[index], version)
            (y,) = _multiply([weights], x_ref.at[own_rows], x_smem, arrived, split * steps, steps)
            _store(own_y, jnp.where(mosaic.tile_indices(y.shape, 1) < rows_left, y, 0))

        for index, (low, high) in enumerate(itertools.pairwise(edges)):
            pl.when((rows_left > 0) & (low <= first_out) & (first_out < high))(partial(run, index))

        @pl.when(rows_left <= 0)
        def clear() -> None:
            _store(own_y, plgpu.layout_cast(jnp.zeros((tiling.height, tiling.width)), plgpu.Layout.WGMMA))

    padded = jnp.pad(x, ((0, -len(x) % tiling.width), (0, 0)))
    result = jax.ShapeDtypeStruct((splits, len(padded), edges[-1]), jnp.float32)
    scratch = _scratch(stacks[:1], tiling)
    kernel = mosaic.launch(dense_matmul, result, blocks=parts * row_tiles * splits, scratch=scratch, version=version)
    first, *others = kernel(mosaic.scalar(layer), rows, padded, [weights_gpu.kernel_inputs(stack) for stack in stacks])
    y = sum(others, first)
    return [y[: len(x), edge : edge + stack.shape[-2]] for edge, stack in zip(edges, given, strict=False)]


def _in_whole_tiles(stack: Any, layer: Array) -> Stack:
    if stack.shape[-2] % WGMMA_ROWS == 0:
        return stack
    return jnp.pad(stack[layer], ((0, -stack.shape[-2] % (2 * WGMMA_ROWS)), (0, 0)))[None]


def _choose_tiling(stacks: Sequence[Stack], width: int, together: int) -> Tiling:
    """`together` is the number of stacks that one block multiplies by."""
    step = weights_gpu.least_step(stacks[0])
    height = WGMMA_ROWS
    row_bytes = weights_gpu.STEP_BYTES
    if not isinstance(stacks[0], Packed):
        if width == WIDEST and together == 1 and all(stack.shape[-2] % (2 * WGMMA_ROWS) == 0 for stack in stacks):
            height = 2 * WGMMA_ROWS
        if width < WGMMA_ROWS and stacks[0].shape[-1] % DECODE_STEP == 0:
            step = DECODE_STEP
        row_bytes = 2 * step
    room = STAGE_BYTES - together * weights_gpu.scale_bytes(stacks[0])
    stages = room // (together * height * row_bytes + width * step * 2)
    return Tiling(width, height, step, min(max(stages, 2), MOST_STAGES))


def _choose_splits(steps: int, blocks: int) -> int:
    """The fewest equal parts of the steps that give every core a block, or else the most."""
    possible = [splits for splits in range(1, MOST_SPLITS + 1) if steps % splits == 0]
    return next((splits for splits in possible if blocks * splits >= CORES), possible[-1])


def _scratch(stacks: Sequence[Stack], tiling: Tiling) -> list[Any]:
    return [
        mosaic.swizzled((tiling.stages, tiling.width, tiling.step), jnp.bfloat16),
        plgpu.Barrier(num_arrivals=1 + len(stacks), num_barriers=tiling.stages),
        [weights_gpu.scratch(stack, tiling.stages, tiling.height, tiling.step) for stack in stacks],
    ]


def _multiply(
    weights: list[WeightTile], x_ref: Any, x_smem: Any, arrived: Any, first_step: Array | int, steps: int
) -> list[Array]:
    """float32 [height, width] for each of the weights: its product with x_ref [width, depth] over some steps."""
    stages, width, columns = x_smem.shape
    # Registers cannot be decoded into while `wgmma` reads them. Shared memory has other stages to go on with.
    lag = 0 if weights[0].encoding else 1

    def fetch(index: Array, stage: Array) -> None:
        step = first_step + index
        for tile in weights:
            tile.fetch(step, stage, arrived.at[stage])
        plgpu.copy_gmem_to_smem(
            x_ref.at[:, mosaic.window(step * columns, columns)], x_smem.at[stage], arrived.at[stage]
        )

    def accumulate(*totals: Any) -> list[Array]:
        def add_step(index: Array, stage: Array, _: None) -> None:
            plgpu.barrier_wait(arrived.at[stage])
            for total, tile in zip(totals, weights, strict=True):
                if tile.has_row_scales:
                    pl.when(index == 0)(tile.wait_for_scales)
                plgpu.wgmma(total, tile.operand(first_step + index, stage), x_smem.at[stage].transpose((1, 0)))
                plgpu.wgmma_wait(lag * len(weights))

        mosaic.pipeline(steps, stages, fetch, add_step, None, lag)
        return [tile.finish(total[...]) for total, tile in zip(totals, weights, strict=True)]

    for tile in weights:
        if tile.has_row_scales:
            tile.fetch_scales()
    return pl.run_scoped(accumulate, *(plgpu.ACC((tile.height, width), jnp.float32) for tile in weights))


def _store(y_ref: Any, product: Array) -> None:
    """Transposes [height, width] into y_ref [width, height]."""
    transposed = plgpu.layout_cast(product.astype(y_ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
    mosaic.store_tile(y_ref.transpose((1, 0)), transposed)
