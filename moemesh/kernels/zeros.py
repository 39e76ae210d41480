"""Arrays of zeros, for the cache."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from moemesh.kernels import native


def zeros(shape: tuple[int, ...], dtype: DTypeLike, *, version: str) -> Array:
    """The native version writes almost nothing, so a large array takes neither time nor memory until it is used."""
    if version in native.INPUT_TYPES:
        return jax.ffi.ffi_call(native.ZEROS, jax.ShapeDtypeStruct(shape, dtype))()
    return jnp.zeros(shape, dtype)
