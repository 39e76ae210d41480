"""The call of the grouped matmul in the native library, native/matmul.cc."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moemesh.kernels import native
from moemesh.kernels.packed import Packed, Stack
from moemesh.kernels.selection import KernelVersion


def supports(stack: Stack) -> bool:
    if stack.dtype != jnp.bfloat16:
        return False
    if not isinstance(stack, Packed):
        return True
    if stack.shape[-1] % native.INPUT_ALIGNMENT:
        return False
    if stack.scales is None:
        return True
    if stack.encoding.code == "nvfp4":  # two of its blocks are decoded at once
        return stack.encoding.block == (1, native.INPUT_ALIGNMENT // 2)
    _, block_width = stack.encoding.block
    return block_width % native.INPUT_ALIGNMENT == 0


def grouped_matmul(
    x: Array, stacks: Sequence[Stack], layer: Array, sizes: Array, version: KernelVersion
) -> list[Array]:
    """See `api.grouped_matmul`."""
    rows, depth = x.shape
    x = jnp.pad(x.astype(jnp.bfloat16), ((0, 0), (0, -depth % native.INPUT_ALIGNMENT)))
    formats = np.array([_format_of(stack) for stack in stacks], np.int64).ravel()

    results = [jax.ShapeDtypeStruct((rows, stack.shape[-2]), jnp.float32) for stack in stacks]
    call = jax.ffi.ffi_call(native.GROUPED_MATMUL, results, vmap_method="sequential")
    products = call(
        x,
        sizes,
        layer,
        *jax.tree.leaves(stacks),
        depth=np.int64(depth),
        formats=formats,
        instruction_set=np.int64(native.VERSIONS.index(version)),
    )
    return list(products)


def _format_of(stack: Stack) -> tuple[int, int, int, int]:
    """The number of the stack's code, the sides of its blocks or zeros, and the row scales of each matrix."""
    if not isinstance(stack, Packed):
        return native.CODES.index("bfloat16"), 0, 0, 0
    block_height, block_width = (0, 0) if stack.scales is None else stack.encoding.block
    row_scales = 0 if stack.row_scales is None else stack.row_scales.shape[-2]
    return native.CODES.index(stack.encoding.code), block_height, block_width, row_scales
