"""How a block of the GPU matmul reads its weights: through shared memory, and if they are packed, into registers."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from moemesh.kernels import mosaic
from moemesh.kernels.hopper import WGMMA_ROWS
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.packed import Encoding, Packed, Stack, code_values, scale_values
from moemesh.kernels.rounding import ceil_div
from moemesh.kernels.selection import MOSAIC_INTERPRETED, KernelVersion

STEP_BYTES = 128  # of each row of packed weights
FOUR_BIT_BLOCK = 32  # columns that share a scale
FOUR_BIT_CODES = ("mxfp4", "int4")
# `wgmma` gives a lane two neighbouring columns, which is one byte of 4-bit weights. This is that layout, for bytes.
_BYTE_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 4), (16, 4), (8, 4), (1,))), warp_dims=(-7,), lane_dims=(-3, -2), vector_dim=-1
)

type StorageFormat = tuple[Encoding, np.dtype] | None  # with the type of the scales; None for plain weights


class WeightInputs(NamedTuple):
    """A stack as a kernel takes it: arrays outside the kernel, and refs inside."""

    rows: Ref  # [the rows of all its matrices, columns], as bytes if they are packed
    scales: Ref = None  # for packed weights only


class WeightScratch(NamedTuple):
    """A block's shared memory for one stack: its declarations outside the kernel, and refs inside."""

    stages: Ref  # [stages, rows, the columns or bytes of a step]
    scales: Ref = None  # [rows, blocks across], for 4-bit weights only
    scales_barrier: Ref = None


def supports(stack: Stack) -> bool:
    """Whether a block can read weights of this format and depth."""
    if stack.dtype != jnp.bfloat16 or stack.shape[-1] % least_step(stack):
        return False
    if not isinstance(stack, Packed) or stack.encoding.code == "int8":
        return True

    block_height, block_width = stack.encoding.block
    if stack.encoding.code == "fp8":  # a step of a tile must have a single scale
        return block_height % WGMMA_ROWS == 0 and block_width % STEP_BYTES == 0

    scales_in_row = stack.scales.shape[-1]  # a row of them is one copy, which has these limits
    is_copyable = scales_in_row <= 256 and scales_in_row * stack.scales.dtype.itemsize % 16 == 0
    return block_height == 1 and block_width == FOUR_BIT_BLOCK and is_copyable


def least_step(stack: Stack) -> int:
    """The columns that fill 128 bytes of a row. A step of packed weights has just these."""
    if not isinstance(stack, Packed):
        return STEP_BYTES // 2
    return 2 * STEP_BYTES if stack.encoding.code in FOUR_BIT_CODES else STEP_BYTES


def storage_format(stack: Stack) -> StorageFormat:
    """Stacks of one format and depth can take turns in the same shared memory."""
    return (stack.encoding, stack.scales.dtype) if isinstance(stack, Packed) else None


def kernel_inputs(stack: Stack) -> WeightInputs:
    """Flattens a stack's leading axes, which copies nothing."""
    if not isinstance(stack, Packed):
        return WeightInputs(stack.reshape(-1, stack.shape[-1]))

    codes = stack.codes.reshape(-1, stack.codes.shape[-1])
    code_bytes = lax.bitcast_convert_type(codes, jnp.uint8).reshape(len(codes), -1)
    scales = stack.scales.reshape(-1, stack.scales.shape[-1])
    if stack.encoding.code == "int8":  # one for each row
        scales = scales.ravel()
    return WeightInputs(code_bytes, scales)


def scale_bytes(stack: Stack) -> int:
    """The shared memory that a block needs beside its stages."""
    if isinstance(stack, Packed) and stack.encoding.code in FOUR_BIT_CODES:
        return WGMMA_ROWS * stack.scales.shape[-1] * stack.scales.dtype.itemsize
    return 0


def scratch(stack: Stack, stages: int, height: int, step: int) -> WeightScratch:
    """Declares the shared memory for tiles of `height` rows and `step` columns."""
    if not isinstance(stack, Packed):
        return WeightScratch(mosaic.swizzled((stages, height, step), jnp.bfloat16))

    codes = mosaic.swizzled((stages, height, STEP_BYTES), jnp.uint8)
    if stack.encoding.code not in FOUR_BIT_CODES:
        return WeightScratch(codes)
    scales = plgpu.SMEM((height, stack.scales.shape[-1]), stack.scales.dtype)
    return WeightScratch(codes, scales, plgpu.Barrier())


@dataclass(frozen=True)
class WeightTile:
    """Some rows of one matrix, inside a kernel. It hides the format of the weights from the main loop."""

    stack: Stack  # for its shape and encoding only
    refs: WeightInputs
    scratch: WeightScratch
    matrix: Array | int  # its index, counting over all leading axes of the stack
    first_row: Array  # in that matrix
    version: KernelVersion

    @property
    def encoding(self) -> Encoding | None:
        return self.stack.encoding if isinstance(self.stack, Packed) else None

    @property
    def height(self) -> int:
        return self.scratch.stages.shape[1]

    @property
    def has_scales_in_smem(self) -> bool:
        """If so, call `fetch_scales` and `wait_for_scales` before the first `operand`."""
        return self.scratch.scales is not None

    def fetch(self, step: Array, stage: Array, barrier: Ref) -> None:
        """Starts the copy of a step's columns into a stage."""
        step_width = self.scratch.stages.shape[2]
        columns = mosaic.window(step * step_width, step_width)
        plgpu.copy_gmem_to_smem(self.refs.rows.at[self._rows(), columns], self.scratch.stages.at[stage], barrier)

    def fetch_scales(self) -> None:
        plgpu.copy_gmem_to_smem(self.refs.scales.at[self._rows()], self.scratch.scales, self.scratch.scales_barrier)

    def wait_for_scales(self) -> None:
        plgpu.barrier_wait(self.scratch.scales_barrier)

    def operand(self, step: Array, stage: Array) -> Array | Ref:
        """bfloat16 [rows, the step's columns], as the left operand of `wgmma`. Plain weights stay in shared memory."""
        stage_smem = self.scratch.stages.at[stage]
        encoding = self.encoding
        if encoding is None:
            return stage_smem
        if encoding.code in FOUR_BIT_CODES:
            values = self._decode_four_bits(stage_smem, encoding)
            return self._scale_four_bits(values, step, encoding)

        values = code_values(mosaic.load_tile(stage_smem), encoding.code, 0)
        if encoding.code == "fp8":
            block_height, block_width = encoding.block
            blocks_down = ceil_div(self.stack.shape[-2], block_height)
            block_row = self.matrix * blocks_down + lax.div(self.first_row, block_height)
            block_column = lax.div(step * STEP_BYTES, block_width)
            values *= self.refs.scales[block_row, block_column]
        return values.astype(jnp.bfloat16)

    def finish(self, product: Array) -> Array:
        """Applies to the product [rows, x_rows] any scale that `operand` left out: int8 has one for each row."""
        if self.encoding is None or self.encoding.code != "int8":
            return product
        scales = mosaic.load_column(self.refs.scales.at[self._rows()])
        return product * mosaic.per_row(scales, product.shape)

    def _rows(self) -> pl.Slice:
        """Where the tile is among the rows of all matrices."""
        return mosaic.window(self.matrix * self.stack.shape[-2] + self.first_row, self.height)

    def _decode_four_bits(self, codes_smem: Ref, encoding: Encoding) -> Array:
        """Each byte becomes a word that holds two bfloat16s, so every instruction decodes two weights.

        A multiplication makes two shifted copies of the byte, and a mask then keeps one nibble in each half.
        """
        codes = plgpu.load(codes_smem, layout=_BYTE_LAYOUT, optimized=False).astype(jnp.uint32)
        if encoding.code == "int4":
            nibbles = (codes * 0x1001) & 0x000F000F
            # A nibble at the end of 128.0, which is 0x4300, adds itself to it; and the codes count from -8.
            return self._as_pairs(nibbles | 0x43004300) - 136

        # E2M1's bits, put where bfloat16 has its sign and the ends of its exponent and mantissa, are 2**126 short.
        magnitudes = (codes * (1 << 6 | 1 << 18)) & 0x01C001C0
        signs = (codes * (1 << 12 | 1 << 24)) & jnp.uint32(0x80008000)
        return self._restore_exponent(self._as_pairs(magnitudes | signs))

    def _scale_four_bits(self, values: Array, step: Array, encoding: Encoding) -> Array:
        """Multiplies each block of 32 columns by its rows' scales."""
        blocks_per_step = values.shape[1] // FOUR_BIT_BLOCK
        scaled = []
        for block in range(blocks_per_step):
            scales = mosaic.load_column(self.scratch.scales.at[:, step * blocks_per_step + block])  # [rows]
            if encoding.code == "mxfp4":
                scales = scale_values(scales, encoding.code).astype(jnp.bfloat16)
            block_values = values[:, block * FOUR_BIT_BLOCK : (block + 1) * FOUR_BIT_BLOCK]
            weights = block_values * mosaic.per_row(scales, block_values.shape)
            scaled.append(weights.astype(jnp.bfloat16))
        return jnp.concatenate(scaled, axis=1)

    def _restore_exponent(self, values: Array) -> Array:
        if self.version != MOSAIC_INTERPRETED:
            return values * 2.0**126

        # The code of 0.5 is a subnormal number, which a GPU multiplies and a CPU flushes to zero.
        bits = lax.bitcast_convert_type(values, jnp.uint16)
        halves = jnp.where((bits >> 15) == 1, -0.5, 0.5).astype(values.dtype)
        is_half = (bits & 0x7FFF) == (1 << 6)
        return jnp.where(is_half, halves, values * 2.0**126)

    def _as_pairs(self, words: Array) -> Array:
        """uint32 [rows, n] -> bfloat16 [rows, 2n]. The registers stay as they are, which Pallas has no word for."""
        shape = (words.shape[0], 2 * words.shape[1])
        if self.version == MOSAIC_INTERPRETED:
            return lax.bitcast_convert_type(words, jnp.bfloat16).reshape(shape)

        result = plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.bfloat16), plgpu.Layout.WGMMA)

        @plgpu.inline_mgpu(arg_types=(_BYTE_LAYOUT,), return_type=result)
        def relabel(_: mgpu.LaunchContext, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            pair = ir.VectorType.get((2,), ir.BF16Type.get())
            bitcast_each = np.vectorize(lambda register: mgpu.utils.bitcast(register, pair), [object])
            registers = bitcast_each(array.registers).reshape(mgpu.WGMMA_LAYOUT.registers_shape(shape))
            return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

        return relabel(words)
