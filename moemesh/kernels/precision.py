"""The one way in which products are taken in the model's own type."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def einsum(equation: str, a: Array, b: Array, dtype: DTypeLike) -> Array:
    """Rounds both operands to `dtype`, and sums in float32."""
    # HIGHEST keeps a GPU from rounding float32 operands to TF32.
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None
    a = a.astype(dtype)
    b = b.astype(dtype)
    return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=jnp.float32)
