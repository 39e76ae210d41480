"""Arrays of zeros, for the cache."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from moemesh.kernels import native
from moemesh.kernels.selection import KernelVersion


def zeros(shape: tuple[int, ...], dtype: DTypeLike, *, version: KernelVersion) -> Array:
    """The native version writes almost nothing, so a large array takes neither time nor memory until it is used."""
    if version in native.VERSIONS:
        allocate = jax.ffi.ffi_call(native.ZEROS, jax.ShapeDtypeStruct(shape, dtype))
        return allocate()
    return jnp.zeros(shape, dtype)
