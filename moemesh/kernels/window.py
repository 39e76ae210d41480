"""Each token's last few rows of some activation, across the steps that its sequence is cut into."""

import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.runs import Runs, State, is_run, kept_entries, repack, unpack, write_log
from moemesh.kernels.sequences import Sequences


def recent_rows[S: State](x: Array, state: S, layer: Array | int, sequences: Sequences) -> tuple[list[Array], S]:
    """Looks back over a window of `kept + 1` tokens. Rows before a sequence's start are zeros.

    Args:
        x: [tokens, ...], rounded here to the histories' type so that chunking changes nothing.
        state: the histories [layers, request_slots, kept, ...], the last rows of each sequence's earlier steps.

    Returns:
        `kept + 1` float32 arrays shaped as x, from the oldest rows to x itself; and the new histories.
    """
    histories, log, sequences = unpack(state, sequences)
    max_sequences = len(sequences.request_slots)
    kept = histories.shape[2]
    history_rows = max_sequences * kept
    earlier = histories[layer, sequences.request_slots].reshape(history_rows, *x.shape[1:])
    rows = jnp.concatenate([earlier, x.astype(histories.dtype)])  # [history_rows + tokens, ...]
    first_position = sequences.seq_lens - sequences.query_lens  # [sequences]

    def row_at(sequence: Array, offset: Array) -> Array:
        """`offset` counts from the sequence's first token in this batch. A negative one reaches into its history."""
        is_in_history = offset < 0
        history_end = (sequence + 1) * kept
        batch_start = history_rows + sequences.query_starts[sequence]
        index = offset + jnp.where(is_in_history, history_end, batch_start)

        # A request slot still holds its last occupant's rows when a new sequence starts there.
        exists = first_position[sequence] + offset >= 0
        exists = exists.reshape(offset.shape + (1,) * (x.ndim - 1))
        return jnp.where(exists, rows[index], 0)

    offset = jnp.arange(len(x)) - sequences.query_starts[sequences.sequence_ids]  # [tokens]
    window = []
    for tokens_back in reversed(range(kept + 1)):
        shifted = row_at(sequences.sequence_ids, offset - tokens_back)
        window.append(shifted.astype(jnp.float32))

    each_sequence = jnp.arange(max_sequences)[:, None]
    last_offsets = sequences.query_lens[:, None] + jnp.arange(-kept, 0)  # [sequences, kept]
    latest = row_at(each_sequence, last_offsets)
    written_slots = sequences.request_slots
    if log is not None:
        written_slots = jnp.where(is_run(sequences), -1, written_slots)
    histories = histories.at[layer, written_slots].set(latest, mode="drop", wrap_negative_indices=False)
    return window, repack(state, histories, write_log(log, layer, x))


def commit_recent_rows(histories: Array, log: Array, runs: Runs[Array], kept: Array) -> Array:
    """Adds each run's kept rows, from `log` [layers, entries, ...], to its histories in all the layers."""
    rows = histories.shape[2]
    counts = kept_entries(runs, kept)

    def commit(run: Array, histories: Array) -> Array:
        request_slot = runs.request_slots[run]
        offsets = counts[run] + jnp.arange(-rows, 0)  # [rows]: as for `row_at` above
        earlier = histories[:, request_slot][:, rows + jnp.minimum(offsets, -1)]  # [layers, rows, ...]
        logged = log[:, runs.starts[run] + jnp.maximum(offsets, 0)]

        offsets = offsets.reshape(rows, *(1,) * (log.ndim - 2))
        is_cleared = (runs.earlier_tokens[run] + offsets < 0) & (counts[run] > 0)
        latest = jnp.where(is_cleared, 0, jnp.where(offsets < 0, earlier, logged))
        return lax.dynamic_update_index_in_dim(histories, latest, request_slot, 1)

    return lax.fori_loop(0, jnp.count_nonzero(runs.lengths), commit, histories)
