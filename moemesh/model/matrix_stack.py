"""The arrays that hold a matrix, for those of its layers that have it in one format."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from moemesh.errors import CheckpointError, InputError
from moemesh.kernels.packed import STORAGE, Code, Encoding, Packed, Stack, int8_codes, int8_scales
from moemesh.kernels.rounding import ceil_div
from moemesh.model.fused_axis import unsplit_block
from moemesh.model.quantization import Format, Quantization, Role, Stored
from moemesh.model.weights import Derive, Scope, Source, Weight
from moemesh.sharding.mesh import Axis

_ONE = Axis("one", 1)
# These give random codes the spread of random weights.
_RANDOM_SCALES: dict[Code, float] = {"fp8": 1.0, "mxfp4": 2**-7, "nvfp4": 2**-6, "int4": 2**-8}
_EXPONENT_BIAS = 127
# What each value of `quantize` rounds, of the matrices that are stored as floats.
_INT8_ROLES = {None: (), "int8": (Role.ROUTED,), "int8_all": (Role.ROUTED, Role.DENSE, Role.HEAD)}


class MatrixStack(nnx.Module):
    """A matrix for each layer of `scope`, or for each slot of each. `weight` holds floats, or the codes of `Packed`.

    Args:
        axes: (out, in), or (slots, out, in) for routed experts.
        format_: the format that the checkpoint has them in; None for floats.
        dtype: the type in which they multiply; by default the model's.
    """

    weight: Weight
    scales: Weight | None
    row_scales: Weight | None
    encoding: Encoding | None

    def __init__(
        self,
        scope: Scope,
        sources: Sequence[Source],
        axes: Sequence[Axis],
        role: Role,
        format_: Format | None,
        dtype: DTypeLike | None = None,
    ) -> None:
        target = scope.target
        self.layers = scope.layers
        self.sources = tuple(sources)
        self.role = role
        self.format = format_
        self.scales = nnx.data(None)
        self.row_scales = nnx.data(None)

        if format_ is not None and role is Role.ROUTED and target.quantize == "int8":
            raise InputError("quantize is for experts that are stored as floats, and these are quantised already")
        if format_ is None and dtype is None and role in _INT8_ROLES[target.quantize]:
            self._declare_int8(scope, axes)
        elif format_ is None:
            self.weight = scope.weight(sources, *axes, dtype=dtype)
            self.encoding = None
        else:
            self._declare_quantized(scope, axes, format_, target.dtype if dtype is None else dtype)
        self.version = target.kernels.grouped_matmul if self.encoding is None else target.kernels.quantized_matmul

    @property
    def arrays(self) -> Stack:
        """The matrices of all its layers, as the matmul kernels take them."""
        if self.encoding is None:
            return self.weight[...]
        scales = None if self.scales is None else self.scales[...]
        row_scales = None if self.row_scales is None else self.row_scales[...]
        return Packed(self.weight[...], scales, self.encoding, row_scales)

    @property
    def dtype(self) -> np.dtype:
        """The type of its floats, or of those that its codes stand for."""
        return np.dtype(self.weight.get_value().dtype if self.encoding is None else self.encoding.dtype)

    def _declare_quantized(self, scope: Scope, axes: Sequence[Axis], format_: Format, decoded_type: DTypeLike) -> None:
        """Declares the codes and the scales that the checkpoint stores."""
        mesh = scope.target.mesh
        *slots, out, in_ = axes
        name = tensor_names(self.sources, self.layers[0] if self.layers else 0)[0]
        storage = STORAGE[format_.code]
        if in_.shards(mesh) > 1 and in_.shard_size(mesh) % storage.weights_per_element:
            raise InputError(f"tp={mesh.tp} would split {name} inside its packed words; tp=1 works")

        # Every quantiser stores [out, in], even where the floats are transposed.
        sources = [
            replace(source, transposed=False) for source in self.sources if _has_own_blocks(source, out, format_)
        ]
        if not sources:
            raise CheckpointError(
                f"{name} would share its blocks of scales with another matrix, which is not supported"
            )

        code_sources = _spellings(sources, format_.codes)
        if format_.has_block_axis:
            block_width = format_.block[1]
            by_block = (ceil_div(in_.size, block_width), block_width // storage.weights_per_element)
            code_sources = [replace(source, shape=(source.all_rows(out.size), *by_block)) for source in code_sources]
        elements = in_.in_blocks(storage.weights_per_element, mesh)
        self.weight = scope.weight(
            code_sources, *slots, out, elements, dtype=storage.dtype, published=format_.codes.dtype, is_frozen=True
        )

        stored_height, stored_width = format_.block
        height = unsplit_block(stored_height, out, mesh)
        if _may_restart_blocks(out, stored_height):
            height = math.gcd(height, out.unit)
        block = (height, unsplit_block(stored_width, in_, mesh))
        self.encoding = Encoding(format_.code, block, in_.shard_size(mesh), jnp.dtype(decoded_type))
        self.scales = _declare_scales(scope, sources, axes, format_, block)
        self.row_scales = _declare_row_scales(scope, sources, axes, format_)

    def _declare_int8(self, scope: Scope, axes: Sequence[Axis]) -> None:
        """Declares codes, and a scale for each row, that loading computes from the checkpoint's floats."""
        *leading, in_ = axes
        codes = Derive(in_.size, int8_codes)
        scales = Derive(in_.size, int8_scales)
        self.weight = scope.weight(self.sources, *axes, dtype=jnp.uint8, derive=codes)
        self.row_scales = scope.weight(self.sources, *leading, _ONE, dtype=jnp.float32, derive=scales, is_frozen=True)
        self.encoding = Encoding("int8", (1, 1), in_.shard_size(scope.target.mesh), jnp.dtype(scope.target.dtype))


def stacks_of(model: nnx.Module) -> list[MatrixStack]:
    """All the stacks of matrices in a module and below it."""
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, MatrixStack)]


def tensor_names(sources: Sequence[Source], layer: int) -> list[str]:
    """The name of a matrix's first tensor in one layer, in each spelling."""
    return [source.name.format(layer=layer, expert=0) for source in sources]


def format_in(layer: int, sources: Sequence[Source], role: Role, quantization: Quantization | None) -> Format | None:
    """The format that a matrix has in one layer. The first expert shows how a checkpoint stores them all."""
    if quantization is None:
        return None
    return quantization.format_of(tensor_names(sources, layer), role)


def _declare_scales(
    scope: Scope, sources: list[Source], axes: Sequence[Axis], format_: Format, block: tuple[int, int]
) -> Weight | None:
    """`block` is that of the devices. Where it is smaller than the checkpoint's, the scales are repeated."""
    if format_.scales is None:
        return None
    mesh = scope.target.mesh
    *slots, out, in_ = axes
    height, width = block
    stored_height, stored_width = format_.block
    published = jnp.dtype(format_.scales.dtype)

    fill = _RANDOM_SCALES[format_.code]
    if published == np.uint8:
        fill = np.log2(fill) + _EXPONENT_BIAS
    held_as: DTypeLike = published
    if published.itemsize == 1:
        held_as = jnp.uint8
    elif format_.code == "fp8":  # so few that they can be wide enough for any checkpoint
        held_as = jnp.float32

    spellings = _spellings(sources, format_.scales)
    if _may_restart_blocks(out, stored_height):
        spellings += [replace(source, restart=out.unit // height) for source in spellings]
    return scope.weight(
        spellings,
        *slots,
        out.in_blocks(height, mesh),
        in_.in_blocks(width, mesh),
        dtype=held_as,
        published=published,
        fill=fill,
        repeats=(stored_height // height, stored_width // width),
        is_frozen=True,
    )


def _declare_row_scales(scope: Scope, sources: list[Source], axes: Sequence[Axis], format_: Format) -> Weight | None:
    stored = format_.row_scales
    if stored is None:
        return None
    *slots, rows, _ = axes
    spellings = _spellings(sources, stored)
    if stored.shape is not None:  # a single number, which the parts of a fused tensor share
        spellings = [Source(source.name, shape=stored.shape) for source in spellings]
        rows = _ONE
    derive = Derive(1, _reciprocal) if format_.divides else None
    return scope.weight(
        spellings, *slots, rows, _ONE, dtype=jnp.float32, published=stored.dtype, fill=1, derive=derive, is_frozen=True
    )


def _reciprocal[Rows: (np.ndarray, jax.Array)](matrix: Rows, /) -> Rows:
    return 1 / matrix.astype(np.float32)


def _has_own_blocks(source: Source, out: Axis, format_: Format) -> bool:
    """Whether no block of scales has rows of two parts of a fused tensor."""
    height, _ = format_.block
    if source.interleaved:
        return height == 1
    return source.parts == 1 or out.size % height == 0


def _may_restart_blocks(out: Axis, block_height: int) -> bool:
    """MiMo's keys were quantised head by head, so each head's 192 rows have a block of 128 and a block of 64."""
    return out.name == "kv_heads" and out.unit > block_height and out.unit % block_height != 0


def _spellings(sources: Sequence[Source], stored: Stored) -> list[Source]:
    return [replace(source, name=name) for source in sources for name in stored.names(source.name)]
