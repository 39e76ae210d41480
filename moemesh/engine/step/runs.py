"""Runs of guesses as one data row's devices see them: resolved before the forward pass, and accepted after the sampler.

The host launches a step before it knows how many guesses the one before kept. It packs each run as if none was, and
gives it the pages that it needs if all were.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moemesh.engine.step.forward import set_unless_padding
from moemesh.engine.step.inputs import ON_DEVICE, RowInput
from moemesh.engine.step.run_inputs import NO_PAGE, RunInput


class SlotState[Leaf](NamedTuple):
    """What each request slot's latest step has left for its next."""

    last_tokens: Leaf  # int32 [request_slots]: as in `DeviceState`
    kept: Leaf  # int32 [request_slots]: how many guesses it kept
    guesses: Leaf  # int32 [request_slots, most_guesses]: the tokens that may follow the last one


class Tables[Leaf](NamedTuple):
    """As in `DeviceState`."""

    page_table: Leaf
    window_table: Leaf | None


class Accepted[Leaf](NamedTuple):
    """What a drafter learns of a step's outcome.

    The sequences to guess for come first in `entries` and `depths`. With `e` one of those entries, the token that was
    sampled last has the position `seq_lens[e]`. The page table has pages for it and for `depth - 1` positions more.
    """

    next_tokens: Leaf  # int32 [tokens]: the true token after each one, but for those of rejected guesses
    is_kept: Leaf  # bool [sequences]: false for a rejected guess, and for padding
    entries: Leaf  # int32 [sequences]: the last kept entry of each sequence to guess for
    depths: Leaf  # int32 [sequences]: how many tokens to guess for it; 0 for padding


def record_pages(
    tables: Tables[Array], inputs: RowInput[Array], runs: RunInput[Array], page_size: int
) -> Tables[Array]:
    """Adds every page that the runs and the drafter may write to."""
    first_columns = (inputs.seq_lens - 1) // page_size  # [sequences]
    columns = first_columns[:, None] + jnp.arange(runs.pages.shape[1])  # [sequences, pages_ahead]

    def record(table: Array, pages: Array) -> Array:
        index = (inputs.request_slots[:, None], jnp.where(pages == NO_PAGE, -1, columns))
        return set_unless_padding(table, index, pages)

    window_table = tables.window_table
    if window_table is not None and runs.window_pages is not None:
        window_table = record(window_table, runs.window_pages)
    return Tables(record(tables.page_table, runs.pages), window_table)


def resolve(
    inputs: RowInput[Array], runs: RunInput[Array], slots: SlotState[Array], tables: Tables[Array], page_size: int
) -> RowInput[Array]:
    """The input as the host would have packed it, had it waited for the step before. No token is left `ON_DEVICE`."""
    shifts = jnp.minimum(slots.kept[inputs.request_slots], runs.slacks)  # [sequences]
    guesses = slots.guesses[inputs.request_slots, jnp.maximum(runs.offsets - 1, 0)]
    on_device = jnp.where(runs.offsets > 0, guesses, slots.last_tokens[inputs.request_slots])  # [sequences]

    owners = inputs.sequence_ids  # [tokens]
    token_shifts = jnp.where(inputs.places < 0, 0, shifts[owners])
    positions = inputs.positions + token_shifts

    def shifted(places: Array, table: Array) -> Array:
        pages = table[inputs.request_slots[owners], positions // page_size]
        return jnp.where(token_shifts > 0, pages * page_size + positions % page_size, places)

    window_places = inputs.window_places
    if window_places is not None and tables.window_table is not None:
        window_places = shifted(window_places, tables.window_table)
    return inputs._replace(
        seq_lens=inputs.seq_lens + shifts,
        token_ids=jnp.where(inputs.token_ids == ON_DEVICE, on_device[owners], inputs.token_ids),
        positions=positions,
        places=shifted(inputs.places, tables.page_table),
        window_places=window_places,
    )


def count_kept(inputs: RowInput[Array], runs: RunInput[Array], sampled: Array, cuts: Array) -> Array:
    """int32 [sequences]: how many guesses each entry's run keeps. `Run.judge` does the same on the host.

    Args:
        sampled: int32 [sequences], the token that was drawn after each entry.
        cuts: from `pack_cuts`.
    """
    entries = jnp.arange(len(sampled))
    own_tokens = inputs.token_ids[: len(sampled)]  # a guess is a decode, so its token has the index of its entry
    is_wrong = (runs.offsets > 0) & (own_tokens != jnp.roll(sampled, 1))

    firsts = entries - runs.offsets
    ends_run = is_wrong[None, :] & (firsts[None, :] == firsts[:, None])  # [sequences, sequences]
    most = runs.counts - cuts
    return jnp.minimum(jnp.where(ends_run, runs.offsets[None, :] - 1, most[:, None]).min(1), most)


def accept(
    inputs: RowInput[Array], runs: RunInput[Array], slots: SlotState[Array], sampled: Array, kept: Array
) -> tuple[SlotState[Array], Accepted[Array]]:
    """Ends each run after the `kept` [sequences] guesses that `count_kept` gave."""
    last_entries = jnp.arange(len(sampled)) - runs.offsets + kept  # [sequences]: the same for all of one run
    slots = slots._replace(
        last_tokens=set_unless_padding(slots.last_tokens, inputs.request_slots, sampled[last_entries]),
        kept=set_unless_padding(slots.kept, inputs.request_slots, kept),
    )

    after_entries = jnp.where(runs.next_tokens == ON_DEVICE, sampled, runs.next_tokens)  # [sequences]
    last_queries = inputs.query_starts + inputs.query_lens - 1
    is_last_query = last_queries[inputs.sequence_ids] == jnp.arange(len(inputs.token_ids))  # [tokens]
    next_tokens = jnp.where(is_last_query, after_entries[inputs.sequence_ids], jnp.roll(inputs.token_ids, -1))
    return slots, Accepted(
        next_tokens=jnp.maximum(next_tokens, 0),  # the sampler gives -1 for logits that hold NaN
        is_kept=(runs.offsets <= kept) & (inputs.request_slots >= 0),
        entries=last_entries[runs.drafted_entries],
        depths=runs.depths,
    )
