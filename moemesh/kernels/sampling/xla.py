"""Top-k and top-p in plain JAX, by bisection and with no sort."""

import jax.numpy as jnp
from jax import Array, lax

_HALVINGS = 31  # one for each bit of a float32 that is not negative


def widest_gap(gaps: Array, top_k: Array, tail: Array) -> Array:
    """See `api.widest_gap`. A filter that no row uses is skipped."""

    def keep_all() -> Array:
        return jnp.full(len(gaps), jnp.inf, jnp.float32)

    def apply_top_k() -> Array:
        has_top_k = top_k > 0
        kth_gap = _smallest_gap(gaps, jnp.ones(()), top_k)
        return jnp.where(has_top_k, kth_gap, jnp.inf)

    after_top_k = lax.cond((top_k > 0).any(), apply_top_k, keep_all)  # [rows]

    def apply_top_p() -> Array:
        odds = jnp.where(gaps <= after_top_k[:, None], jnp.exp(-gaps), 0)  # against the likeliest token
        needed = jnp.maximum((1 - tail) * odds.sum(1), 1)  # the likeliest token always stays
        narrowed = _smallest_gap(gaps, odds, needed)
        return jnp.where(tail > 0, jnp.minimum(narrowed, after_top_k), after_top_k)

    return lax.cond((tail > 0).any(), apply_top_p, lambda: after_top_k)


def _smallest_gap(gaps: Array, weights: Array, needed: Array) -> Array:
    """For each row, the smallest gap within which the weights add up to `needed`; inf if they never do.

    Floats that are not negative have the order of their bits, so this bisects those.
    """

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        is_within = gaps <= middle.view(jnp.float32)[:, None]  # [rows, vocab]
        is_enough = jnp.where(is_within, weights, 0).sum(1) >= needed
        low = jnp.where(is_enough, low, jnp.minimum(middle + 1, high))
        high = jnp.where(is_enough, middle, high)
        return low, high

    zero_bits = jnp.zeros(len(gaps), jnp.int32)
    infinity_bits = jnp.full(len(gaps), jnp.inf, jnp.float32).view(jnp.int32)
    _, high = lax.fori_loop(0, _HALVINGS, halve, (zero_bits, infinity_bits))
    return high.view(jnp.float32)
