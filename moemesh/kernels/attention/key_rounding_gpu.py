"""`key_rounding.round_keys` as one Mosaic GPU kernel, where XLA takes nine launches. A block takes one key."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import mosaic
from moemesh.kernels.attention.key_rounding import TURNS, nearest_values, steps_to_neighbours
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.selection import KernelVersion


def round_keys(keys: Array, queries: Array, version: KernelVersion) -> Array:
    """See `api.round_keys`. The queries are laid out as for attention, so that one launch makes them for both."""
    tokens, kv_heads, heads, width = queries.shape
    rows = queries.astype(jnp.bfloat16).swapaxes(0, 1).reshape(kv_heads, tokens * heads, width)
    padded = mosaic.pad_to_lanes(keys, 0)

    def round_keys(
        block: Array,
        keys_ref: Ref,  # [tokens, kv_heads, width in whole lanes]
        rows_ref: Ref,  # [kv_heads, tokens * heads, width in whole lanes]
        rounded_ref: Ref,  # out: as the keys
    ) -> None:
        token, kv_head = mosaic.unravel(block, (tokens, kv_heads))
        key, spacing, rounded = nearest_values(mosaic.load_vector(keys_ref.at[token, kv_head]))
        channels = mosaic.lane_indices(len(key)).astype(jnp.float32)

        for _ in range(TURNS):
            errors = rounded - key
            steps = steps_to_neighbours(errors, spacing)

            def add_head(head: Array, costs: Array, errors: Array = errors, steps: Array = steps) -> Array:
                query = mosaic.load_vector(rows_ref.at[kv_head, token * heads + head]).astype(jnp.float32)
                changes = query * steps
                return costs + changes * (changes + 2 * (query * errors).sum())

            costs = lax.fori_loop(0, heads, add_head, mosaic.across_lanes(jnp.zeros(len(key))))
            best = jnp.where(costs == costs.min(), channels, float(len(key))).min()
            rounded += jnp.where((channels == best) & (costs < 0), steps, 0.0)
        rounded_ref[token, kv_head] = rounded

    result = jax.ShapeDtypeStruct(padded.shape, jnp.float32)
    kernel = mosaic.launch(round_keys, result, blocks=tokens * kv_heads, version=version)
    return kernel(padded, mosaic.pad_to_lanes(rows, 0))[..., :width]
