"""Each token's last few rows of some activation, across the steps that its sequence is cut into."""

import jax.numpy as jnp
from jax import Array

from moemesh.kernels.sequences import Sequences


def recent_rows(x: Array, histories: Array, layer: Array | int, sequences: Sequences) -> tuple[list[Array], Array]:
    """Looks back over a window of `kept + 1` tokens. Rows before a sequence's start are zeros.

    Args:
        x: [tokens, ...], rounded here to the histories' type so that chunking changes nothing.
        histories: [layers, request_slots, kept, ...], the last rows of each sequence's earlier steps.

    Returns:
        `kept + 1` float32 arrays shaped as x, from the oldest rows to x itself; and the new histories.
    """
    slots = len(sequences.request_slots)
    kept = histories.shape[2]
    earlier = histories[layer, sequences.request_slots].reshape(slots * kept, *x.shape[1:])
    rows = jnp.concatenate([earlier, x.astype(histories.dtype)])
    start = sequences.length - sequences.queries

    def row_at(sequence: Array, offset: Array) -> Array:
        """`offset` counts from the sequence's first token in this batch, and may be negative."""
        index = offset + jnp.where(offset < 0, (sequence + 1) * kept, slots * kept + sequences.first_query[sequence])
        # A request slot still holds its last occupant's rows when a new sequence starts there.
        exists = (start[sequence] + offset >= 0).reshape(*offset.shape, *[1] * (x.ndim - 1))
        return jnp.where(exists, rows[index], 0)

    owner = sequences.owners
    offset = jnp.arange(len(x)) - sequences.first_query[owner]
    window = [row_at(owner, offset - back).astype(jnp.float32) for back in range(kept, -1, -1)]
    latest = row_at(jnp.arange(slots)[:, None], sequences.queries[:, None] + jnp.arange(-kept, 0))
    return window, histories.at[layer, sequences.request_slots].set(latest, mode="drop", wrap_negative_indices=False)
