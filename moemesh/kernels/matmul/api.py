"""The grouped matmul: the choice of a version for each stack of weights, and the gradient."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from moemesh.kernels import usage
from moemesh.kernels.matmul import x86, xla
from moemesh.kernels.packed import Packed, Stack
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA, KernelVersion


def grouped_matmul(
    x: Array, stacks: Sequence[Stack], layer: Array | int, sizes: Array, *, version: KernelVersion = XLA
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


def version_for(stack: Stack, version: KernelVersion) -> KernelVersion:
    """The version that multiplies by a stack: the one given, or XLA if that does not support its shape."""
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.matmul import gpu

        return version if gpu.supports(stack) else XLA
    return version if x86.supports(stack) else XLA


def record_use(stack: Stack, version: KernelVersion) -> None:
    """Notes in `usage` which version multiplies by the stack."""
    operation = "quantized_matmul" if isinstance(stack, Packed) else "grouped_matmul"
    usage.record(operation, version_for(stack, version))


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _product(x: Array, stacks: list[Stack], layer: Array, sizes: Array, version: KernelVersion) -> list[Array]:
    """The stacks that run on one version go to it together, so that they can share a launch."""
    indices_by_version: dict[KernelVersion, list[int]] = {}
    for index, stack in enumerate(stacks):
        indices_by_version.setdefault(version_for(stack, version), []).append(index)

    products: dict[int, Array] = {}
    for own_version, indices in indices_by_version.items():
        own_stacks = [stacks[index] for index in indices]
        own_products = _run_version(x, own_stacks, layer, sizes, own_version)
        products.update(zip(indices, own_products, strict=True))
    return [products[index] for index in range(len(stacks))]


def _run_version(x: Array, stacks: list[Stack], layer: Array, sizes: Array, version: KernelVersion) -> list[Array]:
    if version == XLA:
        return xla.grouped_matmul(x, stacks, layer, sizes)
    if version not in MOSAIC_VERSIONS:
        return x86.grouped_matmul(x, stacks, layer, sizes, version)

    from moemesh.kernels.matmul import dense_gpu, grouped_gpu

    if len(sizes) == 1:
        return dense_gpu.dense_matmul(x, stacks, layer, sizes, version)
    products = grouped_gpu.grouped_matmul(x, stacks, layer, sizes, version)
    return [xla.zero_rows_from(sizes.sum(), product) for product in products]


class _Saved(NamedTuple):
    """What the forward pass keeps for the backward pass."""

    x: Array
    stacks: list[Stack]
    layer: Array
    sizes: Array


def _forward(
    x: Array, stacks: list[Stack], layer: Array, sizes: Array, version: KernelVersion
) -> tuple[list[Array], _Saved]:
    return _product(x, stacks, layer, sizes, version), _Saved(x, stacks, layer, sizes)


def _backward(version: KernelVersion, saved: _Saved, gradients: list[Array]) -> tuple[Array, None, None, None]:
    """Only x has a gradient, and XLA computes it for every version."""
    total = jnp.zeros(saved.x.shape)
    for gradient, stack in zip(gradients, saved.stacks, strict=True):
        total += xla.input_gradient(gradient, stack, saved.layer, saved.sizes)
    return total.astype(saved.x.dtype), None, None, None


_product.defvjp(_forward, _backward)
