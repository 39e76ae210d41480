"""A stack of weight matrices, quantised if the checkpoint has them so."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.errors import InputError
from moemesh.kernels.matmul import grouped_matmul
from moemesh.kernels.packed import STORAGE, Encoding, Packed, Stack, int8_codes, int8_scales
from moemesh.model.adapters import Adapters
from moemesh.model.weights import Derive, Scope, Source, Weight
from moemesh.sharding.mesh import Axis

_RANDOM_SCALES = {"fp8": 1.0, "mxfp4": 120, "int4": 2**-8}  # give random codes the spread of random weights


class Matrix(nnx.Module):
    """`axes` end with (out, in). `quantize` says whether configs mean a matrix like this when they say "all"."""

    def __init__(
        self, scope: Scope, sources: Sequence[Source], *axes: Axis, dtype: Any = None, quantize: bool = True
    ) -> None:
        self.scales: Weight | None
        self.encoding: Encoding | None
        quantization = scope.target.quantization
        mesh = scope.target.mesh
        self.weights_each = len(scope.layers) * axes[-2].size * axes[-1].size  # for one expert, if it has them
        names = [source.name.format(layer=next(iter(scope.layers), 0), expert=0) for source in sources]
        self.name = names[0]
        self.sources = tuple(sources)
        self.axes = axes
        self.is_routed = axes[0].name == "slots"
        self.adapter_version = scope.target.kernels.grouped_matmul
        scale_type = quantization.scale_type(names, by_default=quantize) if quantization else None
        if self.is_routed and scope.target.quantize:
            self._quantize_at_load(scope, is_packed=scale_type is not None)
            return
        if quantization is None or scale_type is None:
            self.weight = scope.weight(sources, *axes, dtype=dtype)
            self.scales = nnx.data(None)
            self.encoding = None
            self.version = scope.target.kernels.grouped_matmul
            return

        *outer, out, in_ = axes
        code_type, per_element = STORAGE[quantization.code]
        if in_.shards(mesh) > 1 and in_.shard_size(mesh) % per_element:
            raise InputError(f"tp={mesh.tp} would split {names[0]} inside its packed words; tp=1 works")
        published = jnp.float8_e4m3fn if quantization.code == "fp8" else code_type
        # Where a shard ends inside a block, the scales are stored for smaller blocks, which no shard splits.
        height, width = (
            math.gcd(size, axis.shard_size(mesh)) if axis.shards(mesh) > 1 else size
            for size, axis in zip(quantization.block, (out, in_), strict=True)
        )
        repeats = quantization.block[0] // height, quantization.block[1] // width
        # A fused tensor's halves must not share a block either.
        sources = [source for source in sources if source.parts == 1 or out.size % quantization.block[0] == 0]
        codes, scales = ([replace(s, name=s.name + suffix) for s in sources] for suffix in quantization.suffixes)
        self.weight = scope.weight(
            codes, *outer, out, in_.in_blocks(per_element, mesh), dtype=code_type, published=published
        )
        self.scales = scope.weight(
            scales,
            *outer,
            out.in_blocks(height, mesh),
            in_.in_blocks(width, mesh),
            dtype=scale_type,
            published=scale_type,
            fill=_RANDOM_SCALES[quantization.code],
            repeats=repeats,
        )
        decoded_type = jnp.dtype(dtype or scope.target.dtype)
        self.encoding = Encoding(quantization.code, (height, width), in_.shard_size(mesh), decoded_type)
        self.version = scope.target.kernels.quantized_matmul

    def _quantize_at_load(self, scope: Scope, *, is_packed: bool) -> None:
        if is_packed:
            raise InputError("quantize is for experts that are stored as floats, and these are quantised already")
        *outer, in_ = self.axes
        codes = Derive(in_.size, int8_codes)
        scales = Derive(in_.size, int8_scales)
        self.weight = scope.weight(self.sources, *self.axes, dtype=jnp.uint8, derive=codes)
        self.scales = scope.weight(self.sources, *outer, Axis("one", 1), dtype=jnp.float32, derive=scales)
        self.encoding = Encoding("int8", (1, in_.size), in_.size, jnp.dtype(scope.target.dtype))
        self.version = scope.target.kernels.quantized_matmul

    @property
    def stack(self) -> Stack:
        if self.encoding is None or self.scales is None:
            return self.weight[...]
        return Packed(self.weight[...], self.scales[...], self.encoding)


def matrices_of(model: nnx.Module) -> list[Matrix]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, Matrix)]


def multiply(
    x: Array, matrices: Sequence[Matrix], layer: Array | int, sizes: Array, adapters: Adapters | None
) -> list[Array]:
    """`grouped_matmul` for each of the matrices, in a single call if they run on the same kernel."""
    if len({matrix.version for matrix in matrices}) > 1:
        return [multiply(x, [matrix], layer, sizes, adapters)[0] for matrix in matrices]
    products = grouped_matmul(x, [matrix.stack for matrix in matrices], layer, sizes, version=matrices[0].version)
    for index, matrix in enumerate(matrices):
        if adapters and matrix.name in adapters.factors:
            products[index] += adapters.change(matrix.name, x, layer, sizes, matrix.adapter_version)
    return products
