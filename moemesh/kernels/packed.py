"""Quantised weights, kept as checkpoints pack them, and their decoding."""

from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

type Code = Literal["fp8", "mxfp4", "int4", "int8"]

# For each code: the type of the array that holds it, and the weights in one element, lowest bits first.
STORAGE: dict[Code, tuple[Any, int]] = {
    "fp8": (jnp.uint8, 1),  # as bits: to take a slice of a float8 array, XLA:CPU widens all of it
    "mxfp4": (jnp.uint8, 2),
    "int4": (jnp.int32, 8),
    "int8": (jnp.uint8, 1),  # made at load, with one scale for each row
}


@dataclass(frozen=True)
class Encoding:
    code: Code
    block: tuple[int, int]  # the rows and columns that share a scale; the last block may be smaller
    columns: int  # of the decoded matrix
    dtype: Any  # that it is decoded to


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Stands for an array [..., out, in]."""

    codes: Array  # [..., out, in / weights in an element]
    scales: Array  # [..., blocks down, blocks across]; for mxfp4, exponents with a bias of 127
    encoding: Encoding = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.encoding.columns)

    @property
    def dtype(self) -> Any:
        return self.encoding.dtype


type Stack = Array | Packed


def take_rows(stack: Stack, index: Array | int, first: Array | int, rows: int) -> Array:
    """Decodes [rows, in] of matrix number `index`, counting over all leading axes. `first` starts a block."""

    def take(array: Array, first: Array | int, rows: int) -> Array:
        matrices = array.reshape(-1, *array.shape[-2:])
        return lax.dynamic_slice(matrices, (index, first, 0), (1, rows, array.shape[-1]))[0]

    if not isinstance(stack, Packed):
        return take(stack, first, rows)
    encoding = stack.encoding
    height, width = stack.encoding.block
    codes = take(stack.codes, first, rows)
    values = code_values(codes[:, :, None], encoding.code, jnp.arange(STORAGE[encoding.code][1])).reshape(rows, -1)
    scales = scale_values(take(stack.scales, first // height, -(-rows // height)), encoding.code)
    scales = scales.repeat(height, axis=0).repeat(width, axis=1)
    return (values[:, : encoding.columns] * scales[:rows, : encoding.columns]).astype(encoding.dtype)


def code_values(codes: Array, code: Code, place: Array | int) -> Array:
    """float32: weight number `place` of each element, before its scale. This runs inside GPU kernels too."""
    if code == "fp8":
        return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)
    if code == "int8":
        return ((codes.astype(jnp.int32) ^ 128) - 128).astype(jnp.float32)
    nibbles = codes.astype(jnp.int32) >> 4 * place & 15
    if code == "int4":
        return (nibbles - 8).astype(jnp.float32)
    # E2M1: a sign, then magnitudes 0, 0.5, 1, 1.5, 2, 3, 4, 6. From 1 on, the bits are float32's, shifted.
    level = nibbles & 7
    magnitude = jnp.where(level < 2, level * (126 << 23), (level + 252) << 22)
    return lax.bitcast_convert_type(magnitude | (nibbles & 8) << 28, jnp.float32)


def scale_values(scales: Array, code: Code) -> Array:
    if code == "mxfp4":
        return lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)
    return scales.astype(jnp.float32)


def int8_scales(matrix: Any) -> Any:
    """float32 [rows, 1], from floats [rows, columns]. NumPy or JAX, as is `int8_codes`."""
    return (abs(matrix.astype(np.float32)).max(1, keepdims=True) * np.float32(1 / 127)).clip(min=np.float32(1e-30))


def int8_codes(matrix: Any) -> Any:
    wide = matrix.astype(np.float32)
    scales = int8_scales(wide)
    if isinstance(wide, Array):  # XLA would multiply by the reciprocal, and round ties otherwise than NumPy
        scales = lax.optimization_barrier(jnp.broadcast_to(scales, wide.shape))
    return (wide / scales).round().astype(np.int8).view(np.uint8)
