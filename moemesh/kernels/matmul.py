"""The grouped matmul, under every dense layer (one group) and expert layer (a group to an expert)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import native
from moemesh.kernels.selection import XLA


def grouped_matmul(
    x: Array, stacks: Sequence[Array], layer: Array | int, sizes: Array, *, version: str = XLA
) -> list[Array]:
    """Multiplies each run of rows by its group's matrix, once for each stack of weights.

    The stacks hold all layers, because XLA would copy a slice that is handed to a kernel.

    Args:
        x: [rows, in], sorted by group. It is rounded to the weights' type.
        stacks: each [layers, groups, out, in], or [layers, out, in] for one group.
        layer: which of the layers to use.
        sizes: int32 [groups], the rows in each group. Rows past their sum give zeros.

    Returns:
        float32 [rows, out] for each stack.
    """
    x, layer = x.astype(stacks[0].dtype), jnp.asarray(layer, jnp.int32)
    if version != XLA:
        return _native(x, stacks, layer, sizes, version)
    matrices = [stack.reshape(-1, *stack.shape[-2:]) for stack in stacks]  # [layers * groups, out, in]
    if len(sizes) == 1:
        return [_zero_from(sizes[0], _multiply(x, stack, layer)) for stack in matrices]
    return _tile_loop(x, matrices, layer * len(sizes), sizes)


def _native(x: Array, stacks: Sequence[Array], layer: Array, sizes: Array, version: str) -> list[Array]:
    x = jnp.pad(x.astype(native.INPUT_TYPES[version]), ((0, 0), (0, -x.shape[1] % native.INPUT_ALIGNMENT)))
    results = [jax.ShapeDtypeStruct((len(x), stack.shape[-2]), jnp.float32) for stack in stacks]
    return list(jax.ffi.ffi_call(native.GROUPED_MATMUL, results)(x, sizes, layer, *stacks))


def _multiply(x: Array, matrices: Array, index: Array) -> Array:
    matrix = lax.dynamic_index_in_dim(matrices, index, keepdims=False)
    # HIGHEST keeps a GPU from rounding float32 operands to TF32.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum("ri,oi->ro", x, matrix, precision=precision, preferred_element_type=jnp.float32)


def _zero_from(row: Array, y: Array) -> Array:
    return jnp.where(jnp.arange(len(y))[:, None] < row, y, 0)


def _tile_loop(x: Array, stacks: list[Array], first_matrix: Array, sizes: Array) -> list[Array]:
    """A loop over tiles of rows, one group to a tile, which touches only the groups that have rows.

    A group's last tile runs on into the next group's rows; that group's tiles then overwrite them.
    """
    rows, groups = len(x), len(sizes)
    tile = min(rows, 8 if rows <= 8 * groups else 64)
    x = jnp.pad(x, ((0, tile), (0, 0)))
    tiles = -(-sizes // tile)
    first_row, tiles_through = jnp.cumsum(sizes) - sizes, jnp.cumsum(tiles)

    def run_tile(index: Array, results: list[Array]) -> list[Array]:
        group = jnp.sum(tiles_through <= index)
        row = first_row[group] + (index - tiles_through[group] + tiles[group]) * tile
        block = lax.dynamic_slice_in_dim(x, row, tile)
        return [
            lax.dynamic_update_slice_in_dim(y, _multiply(block, stack, first_matrix + group), row, 0)
            for y, stack in zip(results, stacks, strict=True)
        ]

    results = [jnp.zeros((len(x), stack.shape[1]), jnp.float32) for stack in stacks]
    results = lax.fori_loop(0, tiles_through[-1], run_tile, results)
    return [_zero_from(sizes.sum(), y[:rows]) for y in results]
