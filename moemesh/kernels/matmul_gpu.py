"""The grouped matmul as a Mosaic GPU kernel.

A block multiplies one tile of one group's matrix by a tile of that group's rows. The weights are the left
operand of `wgmma`: only that one can come from registers, where packed weights are decoded, and only the right
one can be as narrow as the few rows that an expert has in a decode step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.mosaic import WGMMA_ROWS
from moemesh.kernels.packed import STORAGE, Encoding, Packed, Stack, code_values, scale_values

ALIGNMENT = 8  # rows: where a copy into swizzled memory may start
STEP_BYTES = 128  # of each row of weights
SCALES_PER_STEP = 8  # in each row of 4-bit weights
STAGE_BYTES = 96 * 1024  # for all stages, so that two blocks share a core


class Tiles(NamedTuple):
    """Each is int32 [tiles]. A tile that is not needed has no rows."""

    matrix: Array
    start: Array  # the first row that is read
    low: Array  # from there, the first row of the group
    high: Array


def takes(stack: Stack) -> bool:
    out, depth = stack.shape[-2:]
    if stack.dtype != jnp.bfloat16 or out % WGMMA_ROWS or depth % _step_depth(stack):
        return False
    if not isinstance(stack, Packed):
        return True
    height, width = stack.encoding.block
    if stack.encoding.code == "int8":
        return True
    if stack.encoding.code == "fp8":
        return height % WGMMA_ROWS == 0 and width % STEP_BYTES == 0
    blocks = stack.scales.shape[-1]  # a row of them is one copy, which has these limits
    is_copyable = blocks <= 256 and blocks * stack.scales.dtype.itemsize % 16 == 0
    return (height, width * SCALES_PER_STEP) == (1, _step_depth(stack)) and is_copyable


def matmul_on_gpu(x: Array, stack: Stack, layer: Array, sizes: Array, version: str) -> Array:
    """Rows past the sum of `sizes` are left unset."""
    encoding = stack.encoding if isinstance(stack, Packed) else None
    weights, *scales = (array.reshape(-1, array.shape[-1]) for array in jax.tree.leaves(stack))
    (out, depth), planes = stack.shape[-2:], STORAGE[encoding.code][1] if encoding else 1
    has_row_scales, step = planes > 1, STEP_BYTES // weights.dtype.itemsize
    is_int8 = encoding is not None and encoding.code == "int8"  # its scales are applied to the product
    width = _tile_rows(len(x), len(sizes), widest=64 if has_row_scales else 128)
    height = 2 * WGMMA_ROWS if encoding is None and width == 128 and out % 128 == 0 else WGMMA_ROWS
    stages = min(STAGE_BYTES // (height * STEP_BYTES + planes * width * step * 2), 8)
    tiles = _find_tiles(sizes, layer, len(x), width)

    def grouped_matmul(block: Array, tiles_ref: Any, x_ref: Any, weights_ref: Any, *refs: Any) -> None:
        *scales_refs, y_ref, x_smem, weights_smem, y_smem, arrived, scales_smem, scales_arrived = refs
        tile, part = mosaic.unravel(block, (len(tiles.start), out // height))
        first_out = part * height
        matrix, start, low, high = (tiles_ref[field, tile] for field in range(len(tiles)))
        own_weights = pl.ds(pl.multiple_of(matrix * out + first_out, height), height)
        own_rows = pl.ds(pl.multiple_of(start, ALIGNMENT), width)

        def fetch(index: Array, stage: Array) -> None:
            columns, barrier = pl.ds(index * step, step), arrived.at[stage]
            plgpu.copy_gmem_to_smem(weights_ref.at[own_weights, columns], weights_smem.at[stage], barrier)
            plgpu.copy_gmem_to_smem(x_ref.at[:, own_rows, columns], x_smem.at[stage], barrier)

        def step_scales(encoding: Encoding, index: Array) -> Array:
            if has_row_scales:
                own = mosaic.load_tile(scales_smem.at[:, pl.ds(index * SCALES_PER_STEP, SCALES_PER_STEP)])
                return _spread(scale_values(own, encoding.code), step)
            row = matrix * pl.cdiv(out, encoding.block[0]) + lax.div(first_out, encoding.block[0])
            return scales_refs[0][row, lax.div(index * step, encoding.block[1])]

        def multiply(total: Any) -> Array:
            def add_step(index: Array, stage: Array, _: None) -> None:
                scale = step_scales(encoding, index) if encoding and not is_int8 else 1
                plgpu.barrier_wait(arrived.at[stage])
                for plane in range(planes):
                    operand = weights_smem.at[stage]
                    if encoding:
                        codes = mosaic.load_tile(operand)
                        operand = (code_values(codes, encoding.code, plane) * scale).astype(jnp.bfloat16)
                    plgpu.wgmma(total, operand, x_smem.at[stage, plane].transpose((1, 0)))
                    plgpu.wgmma_wait(0)

            mosaic.pipeline(depth // (planes * step), stages, fetch, add_step, None)
            return total[...]

        @pl.when(low < high)
        def run() -> None:
            if has_row_scales:
                plgpu.copy_gmem_to_smem(scales_refs[0].at[own_weights], scales_smem, scales_arrived)
                plgpu.barrier_wait(scales_arrived)
            y = pl.run_scoped(multiply, plgpu.ACC((height, width), jnp.float32))
            mosaic.store_tile(y_smem.transpose((1, 0)), plgpu.layout_cast(y, plgpu.Layout.WGMMA_TRANSPOSED))
            plgpu.commit_smem()

            @pl.loop(low, high)  # the tile's other rows are other groups'
            def store(row: Array) -> None:
                plgpu.copy_smem_to_gmem(y_smem.at[row], y_ref.at[start + row, pl.ds(first_out, height)])

            plgpu.wait_smem_to_gmem(0)

    scratch = [
        mosaic.swizzled((stages, planes, width, step), jnp.bfloat16),
        mosaic.swizzled((stages, height, step), weights.dtype),
        plgpu.SMEM((width, height), jnp.float32),
        plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        plgpu.SMEM((height, scales[0].shape[1]), scales[0].dtype) if has_row_scales else None,
        plgpu.Barrier() if has_row_scales else None,
    ]
    # Plane p has the columns of x that meet weight p of each packed element, so no weights are shuffled.
    by_plane = jnp.pad(x.astype(jnp.bfloat16), ((0, width + -len(x) % ALIGNMENT), (0, 0)))
    by_plane = by_plane.reshape(len(by_plane), -1, planes).transpose(2, 0, 1)
    result, blocks = jax.ShapeDtypeStruct((len(x), out), jnp.float32), len(tiles.start) * (out // height)
    kernel = mosaic.launch(grouped_matmul, result, blocks=blocks, scratch=scratch, version=version)
    if not is_int8:
        return kernel(jnp.stack(tiles), by_plane, weights, *scales)
    group = (jnp.arange(len(x))[:, None] >= jnp.cumsum(sizes)).sum(1)
    return kernel(jnp.stack(tiles), by_plane, weights) * scales[0].reshape(-1, out)[layer * len(sizes) + group]


def _step_depth(stack: Stack) -> int:
    """The columns of the decoded matrix that one step covers."""
    if not isinstance(stack, Packed):
        return STEP_BYTES // 2
    return STEP_BYTES // stack.codes.dtype.itemsize * STORAGE[stack.encoding.code][1]


def _tile_rows(rows: int, groups: int, widest: int) -> int:
    """Enough for a group of the average size, wherever it starts."""
    needed = rows if groups == 1 else rows // groups + ALIGNMENT
    return min(max(pl.next_power_of_2(needed), 16), widest)


def _find_tiles(sizes: Array, layer: Array, rows: int, width: int) -> Tiles:
    groups, ends = len(sizes), jnp.cumsum(sizes)
    starts = (ends - sizes) // ALIGNMENT * ALIGNMENT
    counts = jnp.where(sizes > 0, -((starts - ends) // width), 0)
    most = pl.cdiv(rows, width) if groups == 1 else (rows + min(groups, rows) * (width + ALIGNMENT - 2)) // width
    group, number = mosaic.spread_work(counts, most)
    start = starts[group] + number * width
    low, high = (jnp.clip(edge[group] - start, 0, width) for edge in (ends - sizes, ends))
    return Tiles(layer * groups + group, start, low, high)


def _spread(scales: Array, columns: int) -> Array:
    """[rows, SCALES_PER_STEP] -> [rows, columns], each repeated. Mosaic GPU has no `repeat`."""
    shape, repeats = (scales.shape[0], columns), columns // SCALES_PER_STEP
    spread = jnp.zeros(shape)
    for index in range(SCALES_PER_STEP):
        column = jnp.where(mosaic.tile_indices(scales.shape, 1) == index, scales, 0.0).sum(1)
        spread = jnp.where(mosaic.tile_indices(shape, 1) >= index * repeats, mosaic.per_row(column, shape), spread)
    return spread
