"""The batches that a drafter runs, which the devices make themselves.

None has window pages, since a drafter's windowed layers use the full ones.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moemesh.engine.cache.buffers import DeviceState
from moemesh.engine.step.forward import sequences_of
from moemesh.engine.step.inputs import RowInput
from moemesh.kernels.sequences import Sequences, spread_work
from moemesh.model.batch import Batch


class Entries(NamedTuple):
    """One token of each of some sequences. Each field is [entries]."""

    request_slots: Array
    positions: Array
    token_ids: Array
    is_written: Array  # to the cache


def batch_of_step(inputs: RowInput[Array], state: DeviceState[Array]) -> Batch:
    """The batch that a packed input describes, whose pages the model's forward pass has recorded."""
    sequences = sequences_of(inputs, state.page_table)
    return Batch(inputs.token_count, inputs.token_ids, inputs.positions, inputs.places, sequences)


def decode_batch(entries: Entries, count: Array, state: DeviceState[Array]) -> Batch:
    """A decode for each of the first `count` entries."""
    indices = jnp.arange(len(entries.positions))
    is_real = indices < count
    positions = jnp.where(is_real, entries.positions, 0)
    request_slots = jnp.where(is_real, entries.request_slots, -1)
    sequences = Sequences(
        sequence_count=count,
        decode_count=count,
        query_starts=jnp.where(is_real, indices, 0),
        query_lens=is_real.astype(jnp.int32),
        seq_lens=jnp.where(is_real, positions + 1, 0),
        request_slots=request_slots,
        page_table=state.page_table[request_slots],
        sequence_ids=jnp.where(is_real, indices, 0),
    )
    places = jnp.where(is_real & entries.is_written, _places(request_slots, positions, state), -1)
    return Batch(count, entries.token_ids, positions, places, sequences)


def with_earlier_tokens(entries: Entries, earlier_ids: Array, count: Array) -> Entries:
    """Twice as many: the first `count` entries, and then the token before each of those."""
    indices = jnp.arange(2 * len(earlier_ids))
    is_earlier = indices >= count
    owners = jnp.where(is_earlier, indices - count, indices)
    return Entries(
        request_slots=entries.request_slots[owners],
        positions=entries.positions[owners] - is_earlier,
        token_ids=jnp.where(is_earlier, earlier_ids[owners], entries.token_ids[owners]),
        is_written=entries.is_written[owners],
    )


def chunk_batch(entries: Entries, lengths: Array, count: Array, state: DeviceState[Array], tokens: int) -> Batch:
    """A chunk for each of the first `count` entries, which ends with it. Its other tokens come from the history."""
    is_real = jnp.arange(len(lengths)) < count
    lengths = jnp.where(is_real, lengths, 0)
    request_slots = jnp.where(is_real, entries.request_slots, -1)
    size = lengths.sum()

    is_token = jnp.arange(tokens) < size
    owners, offsets = spread_work(lengths, tokens)  # each [tokens]
    owners = jnp.where(is_token, owners, 0)
    to_last = lengths[owners] - 1 - offsets
    positions = jnp.where(is_token, entries.positions[owners] - to_last, 0)
    places = _places(request_slots[owners], positions, state)
    token_ids = jnp.where(to_last == 0, entries.token_ids[owners], state.history.ravel()[places])

    sequences = Sequences(
        sequence_count=count,
        decode_count=jnp.int32(0),
        query_starts=jnp.where(is_real, jnp.cumsum(lengths) - lengths, 0),
        query_lens=lengths,
        seq_lens=jnp.where(is_real, entries.positions + 1, 0),
        request_slots=request_slots,
        page_table=state.page_table[request_slots],
        sequence_ids=owners,
    )
    return Batch(size, token_ids, positions, jnp.where(is_token, places, -1), sequences)


def _places(request_slots: Array, positions: Array, state: DeviceState[Array]) -> Array:
    page_size = state.history.shape[1]
    return state.page_table[request_slots, positions // page_size] * page_size + positions % page_size
