"""The layout and the type of the cache's entries, which all versions of attention read."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.packed import code_values

FP8 = jnp.dtype(jnp.uint8)  # a cache of this type holds E4M3's bits: XLA:CPU would widen all of a float8 array
FP8_MAX = 448.0


@dataclass(frozen=True)
class EntryLayout:
    """Where a cache entry keeps its value. Its key is at the start, as wide as a query.

    The value follows the key, except in latent attention, where it is a part of the key.
    """

    value_start: int
    value_width: int

    @property
    def value_columns(self) -> slice:
        return slice(self.value_start, self.value_start + self.value_width)


def operation_for(cache: Array, usual: str) -> str:
    """The field of `Kernels` for reading a cache. E4M3 has its own, so that its trials concern only its users."""
    return "fp8_attention" if cache.dtype == FP8 else usual


def as_stored(entries: Array, dtype: jnp.dtype) -> Array:
    """Rounds entries to a cache's type. E4M3 has no infinity, so larger numbers are clamped."""
    if dtype != FP8 or entries.dtype == FP8:
        return entries.astype(dtype)
    rounded = jnp.clip(entries, -FP8_MAX, FP8_MAX).astype(jnp.float8_e4m3fn)
    return lax.bitcast_convert_type(rounded, FP8)


def as_float32(entries: Array) -> Array:
    """The values of entries that were taken from a cache. This runs inside GPU kernels too."""
    return code_values(entries, "fp8", 0) if entries.dtype == FP8 else entries.astype(jnp.float32)
