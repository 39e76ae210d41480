"""How a block of the GPU matmul reads its weights: through shared memory, and if they are packed, into registers."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from moemesh.kernels import mosaic
from moemesh.kernels.hopper import WGMMA_ROWS
from moemesh.kernels.packed import Encoding, Packed, Stack, code_values, scale_values
from moemesh.kernels.selection import MOSAIC_INTERPRETED

STEP_BYTES = 128  # of each row of packed weights
FOUR_BIT_BLOCK = 32  # columns that share a scale
FOUR_BIT_CODES = ("mxfp4", "int4")
# `wgmma` gives a lane two neighbouring columns, which is one byte of 4-bit weights. This is that layout, for bytes.
_BYTE_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 4), (16, 4), (8, 4), (1,))), warp_dims=(-7,), lane_dims=(-3, -2), vector_dim=-1
)


def takes(stack: Stack) -> bool:
    if stack.dtype != jnp.bfloat16 or stack.shape[-1] % least_step(stack):
        return False
    if not isinstance(stack, Packed) or stack.encoding.code == "int8":
        return True
    height, width = stack.encoding.block
    if stack.encoding.code == "fp8":
        return height % WGMMA_ROWS == 0 and width % STEP_BYTES == 0
    blocks = stack.scales.shape[-1]  # a row of them is one copy, which has these limits
    is_copyable = blocks <= 256 and blocks * stack.scales.dtype.itemsize % 16 == 0
    return (height, width) == (1, FOUR_BIT_BLOCK) and is_copyable


def least_step(stack: Stack) -> int:
    """The columns that fill 128 bytes of a row. A step of packed weights has just these."""
    if not isinstance(stack, Packed):
        return STEP_BYTES // 2
    return 2 * STEP_BYTES if stack.encoding.code in FOUR_BIT_CODES else STEP_BYTES


def storage_format(stack: Stack) -> Any:
    """Stacks of one format and depth can take turns in the same shared memory."""
    return (stack.encoding, stack.scales.dtype) if isinstance(stack, Packed) else None


def kernel_inputs(stack: Stack) -> tuple[Array, Array | None]:
    """The rows of all its matrices, as bytes if they are packed; and their scales."""
    if not isinstance(stack, Packed):
        return stack.reshape(-1, stack.shape[-1]), None
    codes = stack.codes.reshape(-1, stack.codes.shape[-1])
    codes = lax.bitcast_convert_type(codes, jnp.uint8).reshape(len(codes), -1)
    scales = stack.scales.reshape(-1, stack.scales.shape[-1])
    return codes, scales.ravel() if stack.encoding.code == "int8" else scales


def scale_bytes(stack: Stack) -> int:
    """The shared memory that a block needs beside its stages."""
    if isinstance(stack, Packed) and stack.encoding.code in FOUR_BIT_CODES:
        return WGMMA_ROWS * stack.scales.shape[-1] * stack.scales.dtype.itemsize
    return 0


def scratch(stack: Stack, stages: int, height: int, step: int) -> tuple[Any, Any, Any]:
    """The stages; and for 4-bit weights, the scales of the block's rows and their barrier."""
    if not isinstance(stack, Packed):
        return mosaic.swizzled((stages, height, step), jnp.bfloat16), None, None
    codes = mosaic.swizzled((stages, height, STEP_BYTES), jnp.uint8)
    if stack.encoding.code not in FOUR_BIT_CODES:
        return codes, None, None
    return codes, plgpu.SMEM((height, stack.scales.shape[-1]), stack.scales.dtype), plgpu.Barrier()


@dataclass(frozen=True)
class WeightTile:
    """Some rows of one matrix, inside a kernel."""

    stack: Stack  # for its shape and encoding only
    inputs: tuple[Any, Any]  # the refs of `kernel_inputs`
    scratch: tuple[Any, Any, Any]  # the refs of `scratch`
    matrix: Array | int
    first_row: Array
    version: str

    @property
    def encoding(self) -> Encoding | None:
        return self.stack.encoding if isinstance(self.stack, Packed) else None

    @property
    def height(self) -> int:
        return self.scratch[0].shape[1]

    @property
    def has_row_scales(self) -> bool:
        return self.scratch[1] is not None

    @property
    def rows(self) -> Any:
        return mosaic.window(self.matrix * self.stack.shape[-2] + self.first_row, self.height)

    def fetch(self, step: Array, stage: Array, barrier: Any) -> None:
        stages = self.scratch[0]
        columns = mosaic.window(step * stages.shape[2], stages.shape[2])
        plgpu.copy_gmem_to_smem(self.inputs[0].at[self.rows, columns], stages.at[stage], barrier)

    def fetch_scales(self) -> None:
        _, scales, arrived = self.scratch
        plgpu.copy_gmem_to_smem(self.inputs[1].at[self.rows], scales, arrived)

    def wait_for_scales(self) -> None:
        plgpu.barrier_wait(self.scratch[2])

    def operand(self, step: Array, stage: Array) -> Any:
        """bfloat16 [rows, the step's columns], as the left operand of `wgmma`."""
        own = self.scratch[0].at[stage]
        encoding = self.encoding
        if encoding is None:
            return own
        if encoding.code in FOUR_BIT_CODES:
            return self._decode_four_bits(own, step, encoding)
        values = code_values(mosaic.load_tile(own), encoding.code, 0)
        if encoding.code == "fp8":
            height, width = encoding.block
            row = self.matrix * pl.cdiv(self.stack.shape[-2], height) + lax.div(self.first_row, height)
            values *= self.inputs[1][row, lax.div(step * STEP_BYTES, width)]
        return values.astype(jnp.bfloat16)

    def finish(self, product: Array) -> Array:
        """int8 has a scale for each row, which is applied to the product."""
        if self.encoding is None or self.encoding.code != "int8":
            return product
        return product * mosaic.per_row(mosaic.load_column(self.inputs[1].at[self.rows]), product.shape)

    def _decode_four_bits(self, codes_ref: Any, step: Array, encoding: Encoding) -> Array:
        """Each byte becomes a word that holds two bfloat16s, so every instruction decodes two weights."""
        codes = plgpu.load(codes_ref, layout=_BYTE_LAYOUT, optimized=False).astype(jnp.uint32)
        if encoding.code == "int4":
            # A nibble at the end of 128.0 adds itself to it; and the codes count from -8.
            values = self._as_pairs(codes * 0x1001 & 0x000F000F | 0x43004300) - 136
        else:
            # E2M1's bits, put where bfloat16 has its sign and the ends of its exponent and mantissa, are 2**126 short.
            magnitudes = codes * (1 << 6 | 1 << 18) & 0x01C001C0
            signs = codes * (1 << 12 | 1 << 24) & jnp.uint32(0x80008000)
            values = self._restore_exponent(self._as_pairs(magnitudes | signs))

        blocks = values.shape[1] // FOUR_BIT_BLOCK
        scaled = []
        for block in range(blocks):
            scales = mosaic.load_column(self.scratch[1].at[:, step * blocks + block])
            if encoding.code == "mxfp4":
                scales = scale_values(scales, encoding.code).astype(jnp.bfloat16)
            own = values[:, block * FOUR_BIT_BLOCK : (block + 1) * FOUR_BIT_BLOCK]
            scaled.append((own * mosaic.per_row(scales, own.shape)).astype(jnp.bfloat16))
        return jnp.concatenate(scaled, axis=1)

    def _restore_exponent(self, values: Array) -> Array:
        if self.version != MOSAIC_INTERPRETED:
            return values * 2.0**126
        # The code of 0.5 is a subnormal number, which a GPU multiplies and a CPU flushes to zero.
        bits = lax.bitcast_convert_type(values, jnp.uint16)
        halves = jnp.where(bits >> 15 == 1, -0.5, 0.5).astype(values.dtype)
        return jnp.where(bits & 0x7FFF == 1 << 6, halves, values * 2.0**126)

    def _as_pairs(self, words: Array) -> Array:
        """uint32 [rows, n] -> bfloat16 [rows, 2n]. The registers stay as they are, which Pallas has no word for."""
        shape = words.shape[0], 2 * words.shape[1]
        if self.version == MOSAIC_INTERPRETED:
            return lax.bitcast_convert_type(words, jnp.bfloat16).reshape(shape)

        def relabel(_: Any, array: Any) -> Any:
            pair = ir.VectorType.get((2,), ir.BF16Type.get())
            registers = np.vectorize(lambda register: mgpu.utils.bitcast(register, pair), [object])(array.registers)
            registers = registers.reshape(mgpu.WGMMA_LAYOUT.registers_shape(shape))
            return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

        result = plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.bfloat16), plgpu.Layout.WGMMA)
        return plgpu.inline_mgpu(arg_types=(_BYTE_LAYOUT,), return_type=result)(relabel)(words)
