"""Rounds keys to E4M3 so that their errors cancel in the scores.

E4M3 has three bits of mantissa whatever its scale, and a few large channels make most of a score. So rounding each
channel to its nearest value moves attention's result by 4% to 13% in Granite. But a head's queries are much alike. If
the errors cancel for the token's own queries, they nearly do for later ones, and those figures fall by 60%.
"""

import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.attention.base import FP8_MAX

TURNS = 2  # channels of a key that may be rounded the other way; more gain little
_EXPONENT_BITS = 0x7F800000
_TWICE_ONES_BITS = 2 * 0x3F800000
_SMALLEST_NORMAL = 2.0**-6
_STEPS_IN_OCTAVE = 8


def round_keys(keys: Array, queries: Array) -> Array:
    """See `api.round_keys`."""
    keys, spacing, rounded = nearest_values(keys)
    for _ in range(TURNS):
        errors = rounded - keys
        steps = steps_to_neighbours(errors, spacing)
        score_errors = (queries * errors[:, :, None]).sum(-1, keepdims=True)  # [tokens, kv_heads, heads, 1]
        changes = queries * steps[:, :, None]
        costs = (changes * (changes + 2 * score_errors)).sum(2)  # [tokens, kv_heads, width]
        is_best = jnp.arange(keys.shape[-1]) == costs.argmin(-1, keepdims=True)
        rounded += jnp.where(is_best & (costs < 0), steps, 0)
    return rounded


# These run inside the GPU's kernel too.


def nearest_values(numbers: Array) -> tuple[Array, Array, Array]:
    """The numbers clamped to E4M3's range, the spacing of its values around each, and the nearest of those."""
    numbers = jnp.clip(numbers, -FP8_MAX, FP8_MAX)
    octave = lax.bitcast_convert_type(lax.bitcast_convert_type(numbers, jnp.int32) & _EXPONENT_BITS, jnp.float32)
    spacing = jnp.maximum(octave, _SMALLEST_NORMAL) * (1 / _STEPS_IN_OCTAVE)
    inverse_bits = _TWICE_ONES_BITS - lax.bitcast_convert_type(spacing, jnp.int32)  # a GPU's division is not exact
    steps = numbers * lax.bitcast_convert_type(inverse_bits, jnp.float32)
    return numbers, spacing, lax.round(steps, lax.RoundingMethod.TO_NEAREST_EVEN) * spacing


def steps_to_neighbours(errors: Array, spacing: Array) -> Array:
    """What takes each rounded number to the value on the other side of the exact one."""
    return jnp.where(errors > 0, -spacing, jnp.where(errors < 0, spacing, 0.0))
