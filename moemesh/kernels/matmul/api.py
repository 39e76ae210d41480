"""The grouped matmul, under every dense layer (one group) and expert layer (a group to an expert)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moemesh.kernels import native
from moemesh.kernels.packed import Packed, Stack, take_rows
from moemesh.kernels.precision import einsum
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA
from moemesh.kernels.usage import record

DECODED_AT_ONCE = 2**22  # weights


def grouped_matmul(
    x: Array, stacks: Sequence[Stack], layer: Array | int, sizes: Array, *, version: str = XLA
) -> list[Array]:
    """Multiplies each run of rows by its group's matrix, once for each stack of weights.

    The stacks hold all layers, because XLA would copy a slice that is handed to a kernel.

    Args:
        x: [rows, in], sorted by group. It is rounded to the weights' type.
        stacks: each [layers, groups, out, in], or [layers, out, in] for one group; plain or packed.
        layer: which of the layers to use.
        sizes: int32 [groups], the rows in each group. Rows past their sum give zeros.

    Returns:
        float32 [rows, out] for each stack. It has a gradient for x, and treats the weights as frozen.
    """
    for stack in stacks:
        record_use(stack, version)
    return _product(x, list(stacks), jnp.asarray(layer, jnp.int32), sizes, version)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _product(x: Array, stacks: list[Stack], layer: Array, sizes: Array, version: str) -> list[Array]:
    versions = [version_for(stack, version) for stack in stacks]
    products: dict[int, Array] = {}
    for own_version in dict.fromkeys(versions):
        own = {index: stack for index, stack in enumerate(stacks) if versions[index] == own_version}
        run = _in_xla if own_version == XLA else _on_gpu if own_version in MOSAIC_VERSIONS else _native
        products.update(zip(own, run(x, list(own.values()), layer, sizes, own_version), strict=True))
    return [products[index] for index in range(len(stacks))]


def _gradient(version: str, inputs: Any, gradients: list[Array]) -> tuple[Array, None, None, None]:
    x, stacks, layer, sizes = inputs

    def multiply_back(y: Array, stack: Stack, index: Array) -> Array:
        return einsum("ro,oi->ri", y, take_rows(stack, index, 0, stack.shape[-2]), stack.dtype)

    parts = (
        _tile_loop(y, [stack], layer * len(sizes), sizes, multiply_back, axis=-1)[0]
        for y, stack in zip(gradients, stacks, strict=True)
    )
    return sum(parts, jnp.zeros(x.shape)).astype(x.dtype), None, None, None


_product.defvjp(lambda *inputs: (_product(*inputs), inputs[:4]), _gradient)


def version_for(stack: Stack, version: str) -> str:
    """The version that multiplies by a stack: the one given, or XLA if that does not take its shape."""
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.matmul.gpu import takes

        return version if takes(stack) else XLA
    return version if _native_takes(stack) else XLA


def record_use(stack: Stack, version: str) -> None:
    record("quantized_matmul" if isinstance(stack, Packed) else "grouped_matmul", version_for(stack, version))


def _on_gpu(x: Array, stacks: Sequence[Stack], layer: Array, sizes: Array, version: str) -> list[Array]:
    from moemesh.kernels.matmul import gpu as matmul_gpu

    if len(sizes) == 1:
        return matmul_gpu.dense(x, stacks, layer, sizes, version)
    return [_zero_from(sizes.sum(), y) for y in matmul_gpu.by_group(x, stacks, layer, sizes, version)]


def _in_xla(x: Array, stacks: Sequence[Stack], layer: Array, sizes: Array, version: str) -> list[Array]:
    if len(sizes) == 1:
        return [_zero_from(sizes[0], _multiply(x, stack, layer)) for stack in stacks]
    return _tile_loop(x, stacks, layer * len(sizes), sizes)


def _native_takes(stack: Stack) -> bool:
    widths = (stack.encoding.block[1], stack.shape[-1]) if isinstance(stack, Packed) else ()
    return stack.dtype == jnp.bfloat16 and not any(width % native.INPUT_ALIGNMENT for width in widths)


def _native(x: Array, stacks: Sequence[Stack], layer: Array, sizes: Array, version: str) -> list[Array]:
    formats = [(s.encoding.code, *s.encoding.block) if isinstance(s, Packed) else ("bfloat16", 1, 1) for s in stacks]
    depth = x.shape[1]
    x = x.astype(jnp.bfloat16).astype(native.INPUT_TYPES[native.AVX512 if version == native.AVX512 else native.AVX2])
    x = jnp.pad(x, ((0, 0), (0, -depth % native.INPUT_ALIGNMENT)))
    results = [jax.ShapeDtypeStruct((len(x), stack.shape[-2]), jnp.float32) for stack in stacks]
    words = np.array([(native.CODES.index(code), *block) for code, *block in formats], np.int64).ravel()
    call = jax.ffi.ffi_call(native.GROUPED_MATMUL, results)
    return list(call(x, sizes, layer, *jax.tree.leaves(stacks), depth=np.int64(depth), formats=words))


def _multiply(x: Array, stack: Stack, index: Array) -> Array:
    """x @ matrix.T. A large packed matrix is decoded one tile at a time, and never whole."""
    out, depth = stack.shape[-2:]
    tile = out
    if isinstance(stack, Packed):
        height = stack.encoding.block[0]
        tile = min(max(DECODED_AT_ONCE // (depth * height), 1) * height, out)

    def multiply_rows(first: Array | int, rows: int) -> Array:
        return einsum("ri,oi->ro", x, take_rows(stack, index, first, rows), stack.dtype)

    if tile == out:
        return multiply_rows(0, out)
    whole = lax.map(lambda first: multiply_rows(first, tile), tile * jnp.arange(out // tile))  # [tiles, rows, tile]
    rest = [multiply_rows(out - out % tile, out % tile)] if out % tile else []
    return jnp.concatenate([whole.swapaxes(0, 1).reshape(len(x), -1), *rest], axis=1)


def _zero_from(row: Array, y: Array) -> Array:
    return jnp.where(jnp.arange(len(y))[:, None] < row, y, 0)


def _tile_loop(
    x: Array, stacks: Sequence[Stack], first_matrix: Array, sizes: Array, multiply: Any = _multiply, axis: int = -2
) -> list[Array]:
    """A loop over tiles of rows, one group to a tile, which touches only the groups that have rows.

    A group's last tile runs on into the next group's rows; that group's tiles then overwrite them. The results
    are as wide as the stacks' `axis`.
    """
    rows = len(x)
    groups = len(sizes)
    tile = min(rows, 8 if rows <= 8 * groups else 64)
    x = jnp.pad(x, ((0, tile), (0, 0)))
    tiles = -(-sizes // tile)
    first_row = jnp.cumsum(sizes) - sizes
    tiles_through = jnp.cumsum(tiles)

    def run_tile(index: Array, results: list[Array]) -> list[Array]:
        group = jnp.sum(tiles_through <= index)
        row = first_row[group] + (index - tiles_through[group] + tiles[group]) * tile
        block = lax.dynamic_slice_in_dim(x, row, tile)
        return [
            lax.dynamic_update_slice_in_dim(y, multiply(block, stack, first_matrix + group), row, 0)
            for y, stack in zip(results, stacks, strict=True)
        ]

    results = [jnp.zeros((len(x), stack.shape[axis]), jnp.float32) for stack in stacks]
    results = lax.fori_loop(0, tiles_through[-1], run_tile, results)
    return [_zero_from(sizes.sum(), y[:rows]) for y in results]
