"""Runs: how guesses pass through state that cannot be rewound.

A run is a sequence's real token and then its guesses, as adjacent decodes. A kernel that is given `Logged` state
computes a run's entries in order, leaves its state as it was, and logs what each entry would add. Once it is known
how many entries are kept, a commit replays those from the log. Lone decodes and prefill chunks update their state at
once, as they do in any other step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.sequences import Sequences
from moemesh.type_aliases import PyTree


class Logged(NamedTuple):
    """What a kernel takes, and gives back, in place of an array of state in a step that has runs."""

    array: Array  # [layers, request_slots, ...]
    log: PyTree  # of [layers, entries, ...], where entry i is the batch's token i. Only the runs' rows mean anything
    sequences: Sequences  # from `join_runs`


type State = Array | Logged


class Runs[T](NamedTuple):
    """What a commit must know of each run in a step. Each is int32 [most_runs], with padding after the runs."""

    starts: T  # the first of its entries
    lengths: T  # 0 for padding
    request_slots: T
    earlier_tokens: T  # those of earlier steps


def join_runs(sequences: Sequences) -> Sequences:
    """Makes one sequence of each run. It still counts as a decode, but has a query for each of its entries.

    The page table is not moved to match, since no state has pages.
    """
    slots = sequences.request_slots
    entry = jnp.arange(len(slots))
    is_decode = entry < sequences.decode_count
    is_guess = is_decode & (entry > 0) & (slots == jnp.roll(slots, 1))
    opens = (entry < sequences.sequence_count) & ~is_guess
    opened = jnp.cumsum(opens)  # [entries]: the joined sequences up to each entry, its own included

    edges = (opened <= jnp.arange(len(slots) + 1)[:, None]).sum(1)  # [entries + 1]: where each joined one starts
    edges = jnp.minimum(edges, sequences.sequence_count)
    first = edges[:-1]
    last = edges[1:] - 1
    exists = first <= last
    query_starts = sequences.query_starts[first]
    query_stops = sequences.query_starts[last] + sequences.query_lens[last]
    return sequences._replace(
        sequence_count=opened[-1],
        decode_count=(opens & is_decode).sum(),
        query_starts=jnp.where(exists, query_starts, 0),
        query_lens=jnp.where(exists, query_stops - query_starts, 0),
        seq_lens=jnp.where(exists, sequences.seq_lens[last], 0),
        request_slots=jnp.where(exists, slots[first], -1),
        sequence_ids=jnp.maximum(opened - 1, 0)[sequences.sequence_ids],
    )


def is_run(joined: Sequences) -> Array:
    """bool [sequences], for the result of `join_runs`."""
    return (jnp.arange(len(joined.query_lens)) < joined.decode_count) & (joined.query_lens > 1)


def most_runs(entries: int) -> int:
    """A run has two entries or more."""
    return max(entries // 2, 1)


def find_runs(joined: Sequences) -> Runs[Array]:
    """Lists the runs in the result of `join_runs`."""
    found = jnp.cumsum(is_run(joined))  # [sequences]
    run = jnp.arange(most_runs(len(found)))
    exists = run < found[-1]
    sequence = jnp.where(exists, (found <= run[:, None]).sum(1), 0)  # [most_runs]
    return Runs(
        starts=joined.query_starts[sequence],
        lengths=jnp.where(exists, joined.query_lens[sequence], 0),
        request_slots=joined.request_slots[sequence],
        earlier_tokens=(joined.seq_lens - joined.query_lens)[sequence],
    )


def kept_entries(runs: Runs[Array], kept: Array) -> Array:
    """From a count at each run's first entry to int32 [most_runs], with 0 for padding."""
    return jnp.clip(kept[runs.starts], 0, runs.lengths)


def unpack(state: State, sequences: Sequences) -> tuple[Array, PyTree, Sequences]:
    """The array, its log or None, and the sequences that the kernel is to run."""
    if isinstance(state, Logged):
        return state
    return state, None, sequences


def repack[S: State](given: S, array: Array, log: PyTree) -> S:
    """The new state, in the form of the one that a kernel was given."""
    packed: PyTree = given._replace(array=array, log=log) if isinstance(given, Logged) else array
    return packed


def write_log(log: PyTree, layer: Array | int, rows: PyTree) -> PyTree:
    """Logs one layer's `rows`, a like tree of [tokens, ...]. Without a log it does nothing."""
    if log is None:
        return None

    def write(stack: Array, own_rows: Array) -> Array:
        entries = own_rows[: stack.shape[1]].reshape(stack.shape[1:])
        return lax.dynamic_update_index_in_dim(stack, entries.astype(stack.dtype), layer, 0)

    return jax.tree.map(write, log, rows)
