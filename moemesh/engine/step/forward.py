"""The forward pass as one data row's devices run it: from the packed input to the logits that the sampler needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.engine.cache.buffers import DeviceState
from moemesh.engine.step.inputs import ON_DEVICE, RowInput
from moemesh.engine.step.sampler import SamplerInput
from moemesh.kernels.sequences import Sequences
from moemesh.model.adapters import Adapters, Factors
from moemesh.model.batch import Batch, WindowPages
from moemesh.model.decoder import Decoder
from moemesh.model.heads.head import DraftHead
from moemesh.model.runs import begin_runs, end_runs
from moemesh.sharding.mesh import ALL_DEVICES
from moemesh.type_aliases import PyTree


class Activations[Leaf](NamedTuple):
    """What a forward pass leaves on the devices for each token, for the requests that ask for it."""

    hidden: Leaf  # float32 [rows, tokens, hidden]: the final hidden states
    slots: Leaf | None  # int32 [rows, moe_layers, tokens padded for the tensor group, top_k]; None without experts


class ForwardOutput(NamedTuple):
    state: DeviceState[Array]
    sampler_input: SamplerInput  # with a leading axis of rows
    activations: Activations[Array]
    slot_counts: Array | None  # int32 [moe_layers, slots]: the tokens that each slot got; None without experts
    pending: PyTree = None  # what runs will add to the recurrent states, in a bucket that `has_runs`
    head_states: Array | None = None  # float32 [rows, tokens, width], for a draft head that needs more than `hidden`


def forward_pass(
    model: Decoder,
    factors: dict[str, Factors] | None,
    state: DeviceState[Array],
    inputs: RowInput[Array],
    sampled_vocab: int,
    *,
    has_runs: bool = False,
    head: DraftHead | None = None,
) -> ForwardOutput:
    """Runs the model on one row's tokens. `factors` are the adapter pool's, in a step that has adapters."""
    adapters = None
    if factors:
        adapters = Adapters(factors, inputs.rank_ranges[inputs.sequence_ids])
    token_ids = _with_last_tokens(inputs, state.last_tokens)
    page_size = state.history.shape[1]
    history = set_unless_padding(state.history.ravel(), inputs.places, token_ids)
    history = history.reshape(state.history.shape)
    page_table = _record_pages(state.page_table, inputs, inputs.places, page_size)

    window_table = state.window_table
    window_pages = None
    if window_table is not None:
        assert inputs.window_places is not None, "the bucket of a model with windows must have `has_window`"
        window_table = _record_pages(window_table, inputs, inputs.window_places, page_size)
        window_pages = WindowPages(inputs.window_places, window_table[inputs.request_slots])

    sequences = sequences_of(inputs, page_table)
    batch = Batch(
        inputs.token_count, token_ids, inputs.positions, inputs.places, sequences, adapters, window_pages=window_pages
    )
    cache = begin_runs(model, state.cache, sequences) if has_runs else state.cache
    (hidden, cache, slots), stream = model.forward_with_stream(batch, cache)
    pending = None
    if has_runs:
        cache, pending = end_runs(cache)

    with jax.named_scope("head"):
        last_query = inputs.query_starts + inputs.query_lens - 1  # -1 for padding
        logits = model.logits(hidden[last_query], inputs.sequence_count)  # [sequences, vocab]
        logits = logits[:, :sampled_vocab]

    slot_counts = None
    if slots is not None:
        _, experts = model.moe_shape
        slot_counts = _count_slots(slots, model.target.slots(experts))

    return ForwardOutput(
        state=state._replace(cache=cache, page_table=page_table, history=history, window_table=window_table),
        sampler_input=add_row_axis(SamplerInput(logits, inputs.settings, inputs.seq_lens, inputs.request_slots)),
        activations=add_row_axis(Activations(hidden, slots)),
        slot_counts=slot_counts,
        pending=pending,
        head_states=None if head is None else add_row_axis(head.state_of(hidden, stream)),
    )


def sequences_of(inputs: RowInput[Array], page_table: Array) -> Sequences:
    """The sequences that a packed input describes. `page_table` is the state's, with this step's pages."""
    return Sequences(
        sequence_count=inputs.sequence_count,
        decode_count=inputs.decode_count,
        query_starts=inputs.query_starts,
        query_lens=inputs.query_lens,
        seq_lens=inputs.seq_lens,
        request_slots=inputs.request_slots,
        page_table=page_table[inputs.request_slots],
        sequence_ids=inputs.sequence_ids,
    )


def add_row_axis[Tree](tree: Tree) -> Tree:
    """Gives each array of one data row a leading axis of length 1, along which the rows' results are joined."""
    return jax.tree.map(lambda array: array[None], tree)


def set_unless_padding(array: Array, index: Array | tuple[Array, Array], values: Array) -> Array:
    """`array[index] = values`, but for the indices of -1, which padding has."""
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)


def _with_last_tokens(inputs: RowInput[Array], last_tokens: Array) -> Array:
    """int32 [tokens]: the token ids, with each `ON_DEVICE` replaced by what its sequence sampled last."""
    sampled = last_tokens[inputs.request_slots]  # [sequences]
    # Only decodes need it. They come first, so a decode's token has the index of its sequence.
    sampled = jnp.pad(sampled, (0, len(inputs.token_ids) - len(sampled)))
    return jnp.where(inputs.token_ids == ON_DEVICE, sampled, inputs.token_ids)


def _record_pages(table: Array, inputs: RowInput[Array], places: Array, page_size: int) -> Array:
    """Returns a page table with the pages that this step's tokens go to, which `places` [tokens] name."""
    columns = jnp.where(places < 0, -1, inputs.positions // page_size)  # [tokens]
    request_slots = inputs.request_slots[inputs.sequence_ids]  # [tokens]
    return set_unless_padding(table, (request_slots, columns), places // page_size)


def _count_slots(slots: Array, slot_count: int) -> Array:
    """int32 [layers, slot_count]: how often each slot is among all devices' `slots` [layers, tokens, top_k]."""
    layers = jnp.arange(len(slots))[:, None, None]
    counts = jnp.zeros((len(slots), slot_count), jnp.int32)
    counts = counts.at[layers, slots].add(1, mode="drop", wrap_negative_indices=False)
    return lax.psum(counts, ALL_DEVICES)
