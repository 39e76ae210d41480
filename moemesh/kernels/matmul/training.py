"""The two products that a training step is made of, each on the best version for its operands."""

from collections.abc import Sequence
from functools import partial, reduce

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from moemesh.kernels import native
from moemesh.kernels.matmul import batched, training_x86, versions, xla
from moemesh.kernels.matmul.base import Term
from moemesh.kernels.packed import Packed
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA, KernelVersion


def sum_of_products(
    terms: Sequence[Term], sizes: Array, dtype: DTypeLike, version: KernelVersion, *, transposes: bool
) -> Array:
    """The float32 sum of each `x @ matrix`, or with `transposes` its `x @ matrix.T`. Both are rounded to `dtype`."""
    for_x86 = []
    parts = []
    for term in terms:
        if version in native.VERSIONS and training_x86.supports(term):
            for_x86.append(term)
            continue
        rounded = _in_type(term, dtype, len(sizes))
        parts.append(_forward(rounded, sizes, version) if transposes else _backward(rounded, sizes, version))
    if for_x86:
        parts.append(training_x86.sum_of_products(for_x86, sizes, dtype, transposes=transposes))
    return reduce(jnp.add, parts)


def outer_products(left: Array, right: Array, sizes: Array, dtype: DTypeLike, version: KernelVersion) -> Array:
    """See `batched.outer_products`."""
    if version in native.VERSIONS:
        return training_x86.outer_products(left, right, sizes, dtype)
    return batched.outer_products(left, right, sizes, dtype)


def _in_type(term: Term, dtype: DTypeLike, groups: int) -> Term:
    """Rounds the one layer that is read."""
    if jnp.dtype(term.stack.dtype) == jnp.dtype(dtype):
        return term
    matrices = batched.take_layer(term.stack, term.layer, groups).astype(dtype)
    return Term(term.x, matrices[None], jnp.int32(0))


def _forward(term: Term, sizes: Array, version: KernelVersion) -> Array:
    x, stack, layer = term

    def as_in_serving() -> Array:
        return versions.multiply(x, [stack], layer, sizes, version)[0]

    def without_loops() -> Array:
        return batched.multiply(x, batched.take_layer(stack, layer, len(sizes)), sizes)

    if len(sizes) == 1 or isinstance(stack, Packed) or versions.version_for(stack, version) != XLA:
        return as_in_serving()
    # Serving has XLA's loop over tiles in a CUDA graph. In a user's program each trip would wait for the host.
    return lax.platform_dependent(cpu=as_in_serving, default=without_loops)


def _backward(term: Term, sizes: Array, version: KernelVersion) -> Array:
    x, stack, layer = term

    def by_transposed_copy() -> Array:
        transposed = batched.take_layer(stack, layer, len(sizes)).swapaxes(1, 2)  # [groups, in, out]
        if version in MOSAIC_VERSIONS and versions.version_for(transposed[None], version) == version:
            return versions.multiply(x, [transposed[None]], jnp.int32(0), sizes, version)[0]
        return batched.multiply(x, transposed, sizes)

    if version in MOSAIC_VERSIONS:
        return by_transposed_copy()
    return lax.platform_dependent(cpu=partial(xla.input_gradient, x, stack, layer, sizes), default=by_transposed_copy)
