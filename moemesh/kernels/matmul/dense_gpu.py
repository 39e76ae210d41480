"""The dense matmul as a Mosaic GPU kernel. Matrices that share an input, such as Q, K and V, share a launch."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from moemesh.kernels import mosaic
from moemesh.kernels.hopper import ALIGNMENT, CORES, WGMMA_ROWS
from moemesh.kernels.matmul import gpu, weights_gpu
from moemesh.kernels.matmul.weights_gpu import StorageFormat, WeightInputs, WeightScratch, WeightTile
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.packed import Packed, Stack
from moemesh.kernels.rounding import ceil_div
from moemesh.kernels.selection import KernelVersion

MAX_SPLITS = 16
SUMMED_UP_TO = 2**22  # products in a dense matmul that XLA's reduction does, since it has too few tiles to share out


def dense_matmul(x: Array, stacks: Sequence[Stack], layer: Array, rows: Array, version: KernelVersion) -> list[Array]:
    """x @ matrix.T for each stack, in one launch for each format among them. Zeros from `rows` [1] on."""
    x = x.astype(jnp.bfloat16)
    plain_stacks = [stack for stack in stacks if not isinstance(stack, Packed)]
    multiplications = x.size * sum(stack.shape[-2] for stack in stacks)
    if multiplications <= SUMMED_UP_TO and len(plain_stacks) == len(stacks):
        return [_by_reduction(x, stack, layer, rows) for stack in plain_stacks]

    indices_by_format: dict[StorageFormat, list[int]] = {}
    for index, stack in enumerate(stacks):
        indices_by_format.setdefault(weights_gpu.storage_format(stack), []).append(index)

    products: dict[int, Array] = {}
    for indices in indices_by_format.values():
        own_stacks = [stacks[index] for index in indices]
        own_products = _dense(x, own_stacks, layer, rows, version)
        products.update(zip(indices, own_products, strict=True))
    return [products[index] for index in range(len(stacks))]


def _by_reduction(x: Array, stack: Array, layer: Array, rows: Array) -> Array:
    matrix = stack.reshape(-1, *stack.shape[-2:])[layer]
    products = x[:, None].astype(jnp.float32) * matrix.astype(jnp.float32)  # [rows, out, depth]
    is_used = jnp.arange(len(x))[:, None, None] < rows
    return jnp.where(is_used, products, 0).sum(2)


@partial(jax.jit, static_argnames="version")  # so that the copies of a layer are traced once
def _dense(x: Array, given: list[Stack], layer: Array, rows: Array, version: KernelVersion) -> list[Array]:
    """One launch for stacks of one format, whose results lie side by side in one array.

    Where the tiles are too few for the GPU, the depth is split too (split-K). XLA adds the parts as it reads them.
    """
    stacks = [_in_whole_tiles(stack, layer) for stack in given]
    edges = [0, *itertools.accumulate(stack.shape[-2] for stack in stacks)]  # of each stack's columns in the result

    x_rows = min(max(pl.next_power_of_2(len(x)), ALIGNMENT), gpu.MAX_X_ROWS)
    tiling = gpu.choose_tiling(stacks, x_rows, stacks_per_block=1)
    x_tiles = ceil_div(len(x), x_rows)
    weight_tiles = edges[-1] // tiling.weight_rows
    all_steps = x.shape[1] // tiling.step
    splits = _choose_splits(all_steps, x_tiles * weight_tiles)
    steps = all_steps // splits
    tiling = tiling._replace(stages=min(tiling.stages, steps))
    grid = (weight_tiles, x_tiles, splits)

    def dense_matmul(
        block: Array,
        layer_ref: Ref,
        rows_ref: Ref,
        x_ref: Ref,  # [x_tiles * x_rows, depth]
        weight_refs: list[WeightInputs],
        y_ref: Ref,  # out: [splits, x_tiles * x_rows, the outputs of all stacks]
        x_smem: Ref,  # [stages, x_rows, step]
        barriers: Ref,  # [stages]
        weight_scratches: list[WeightScratch],
    ) -> None:
        (scratch,) = weight_scratches  # a block multiplies by one of the stacks
        weight_tile, x_tile, split = mosaic.unravel(block, grid)
        first_out = weight_tile * tiling.weight_rows
        own_rows = mosaic.window(x_tile * x_rows, x_rows)
        own_y_ref = y_ref.at[split, own_rows, mosaic.window(first_out, tiling.weight_rows)]
        rows_left = rows_ref[0] - x_tile * x_rows
        layer = layer_ref[0]

        def multiply_by_stack(index: int) -> None:
            is_padded_copy = stacks[index].shape != given[index].shape  # which holds this layer alone
            matrix = 0 if is_padded_copy else layer
            weights = WeightTile(stacks[index], weight_refs[index], scratch, matrix, first_out - edges[index], version)
            (product,) = gpu.multiply([weights], x_ref.at[own_rows], x_smem, barriers, split * steps, steps)
            is_used = mosaic.tile_indices(product.shape, 1) < rows_left
            gpu.store_transposed(own_y_ref, jnp.where(is_used, product, 0))

        for index, (start, stop) in enumerate(itertools.pairwise(edges)):
            is_own_stack = (rows_left > 0) & (start <= first_out) & (first_out < stop)
            pl.when(is_own_stack)(partial(multiply_by_stack, index))

        @pl.when(rows_left <= 0)
        def clear_padding() -> None:
            zeros = mosaic.as_tile(jnp.zeros((tiling.weight_rows, x_rows)))
            gpu.store_transposed(own_y_ref, zeros)

    padded_x = jnp.pad(x, ((0, -len(x) % x_rows), (0, 0)))
    result = jax.ShapeDtypeStruct((splits, len(padded_x), edges[-1]), jnp.float32)
    scratch = gpu.scratch(stacks[:1], tiling)
    kernel = mosaic.launch(dense_matmul, result, blocks=math.prod(grid), scratch=scratch, version=version)
    by_split = kernel(mosaic.scalar(layer), rows, padded_x, [weights_gpu.kernel_inputs(stack) for stack in stacks])

    first_split, *other_splits = by_split
    y = sum(other_splits, first_split)
    return [y[: len(x), start : start + stack.shape[-2]] for start, stack in zip(edges[:-1], given, strict=True)]


def _in_whole_tiles(stack: Stack, layer: Array) -> Stack:
    """The stack itself if its rows make whole tiles, and else a padded copy of this layer's matrix."""
    out = stack.shape[-2]
    if isinstance(stack, Packed) or out % WGMMA_ROWS == 0:  # `gpu.supports` admits packed stacks only in whole tiles
        return stack
    padded = jnp.pad(stack[layer], ((0, -out % (2 * WGMMA_ROWS)), (0, 0)))
    return padded[None]


def _choose_splits(steps: int, blocks: int) -> int:
    """The fewest equal parts of the steps that give every core a block, or else the most."""
    possible = [splits for splits in range(1, MAX_SPLITS + 1) if steps % splits == 0]
    for splits in possible:
        if blocks * splits >= CORES:
            return splits
    return possible[-1]
