"""A drafter as one data row's devices run it: it adds a step's tokens to its cache, and guesses the next ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.engine.cache.buffers import DeviceState
from moemesh.engine.step.draft_batches import Entries, batch_of_step, chunk_batch, decode_batch, with_earlier_tokens
from moemesh.engine.step.forward import set_unless_padding
from moemesh.engine.step.inputs import ON_DEVICE, RowInput
from moemesh.engine.step.runs import Accepted
from moemesh.engine.step.sampler import SamplerInput, Stages, sample
from moemesh.model.cache import CacheKind, Capacity
from moemesh.model.decoder import Decoder
from moemesh.model.drafter import Drafter
from moemesh.model.heads.head import DraftHead
from moemesh.model.layer_stack import Cache


class Guessing[Leaf](NamedTuple):
    """What each guess leaves for the next. The sequences to guess for come first, and then padding."""

    made: Leaf  # int32 []: the guesses so far
    depths: Leaf  # int32 [sequences]: the guesses to make; 0 for padding
    request_slots: Leaf  # int32 [sequences]
    settings: Leaf  # int32 [sequences, SETTINGS_WORDS]
    positions: Leaf  # int32 [sequences]: of the token that the model sampled last
    tokens: Leaf  # int32 [sequences]: that token, and then the latest guess
    # What comes before `tokens`. For a head, float32 [sequences, state_width]: the state.
    # For a draft model, int32 [sequences]: the token before the sampled one.
    # For one with recurrent layers, int32 [sequences]: how many tokens its states lack, the sampled one included.
    before: Leaf


def fill_head(
    head: DraftHead,
    model: Decoder,
    state: DeviceState[Array],
    inputs: RowInput[Array],
    model_states: Array,
    next_tokens: Array,
) -> Cache:
    """Adds a step to a head's cache. Nothing reads the head's output, so only what leads to its entries is compiled.

    Args:
        model_states: float32 [tokens, state_width].
        next_tokens: int32 [tokens]. `ON_DEVICE` stands for the batch's own next, or at a chunk's end the sampled one.
    """
    owners = inputs.sequence_ids  # [tokens]
    is_last = (inputs.query_starts + inputs.query_lens - 1)[owners] == jnp.arange(len(owners))
    following = jnp.where(is_last, state.last_tokens[inputs.request_slots][owners], jnp.roll(inputs.token_ids, -1))
    token_ids = jnp.where(next_tokens == ON_DEVICE, following, next_tokens)

    batch = batch_of_step(inputs, state)._replace(token_ids=token_ids)
    return head.forward(model, batch, model_states, state.draft_cache).cache


def fill_model(drafter: Decoder, state: DeviceState[Array], inputs: RowInput[Array]) -> Cache:
    """Adds chunks of tokens, which the model has run already, to a draft model's cache."""
    return drafter.forward(batch_of_step(inputs, state), state.draft_cache).cache


def start_guessing(
    inputs: RowInput[Array],
    accepted: Accepted[Array],
    model_states: Array | None,
    sequences: int,
    *,
    is_recurrent: bool,
) -> Guessing[Array]:
    """Gathers what the first guess needs of a step. Only a head needs the `model_states` [tokens, state_width]."""
    padding = (0, sequences - len(accepted.entries))
    entries = jnp.pad(accepted.entries, padding)
    last_kept = (inputs.query_starts + inputs.query_lens - 1)[entries]  # [sequences], among the step's tokens
    request_slots = inputs.request_slots[entries]
    if model_states is not None:
        before = model_states[last_kept]
    elif is_recurrent:
        is_in_run = (inputs.request_slots == request_slots[:, None]) & accepted.is_kept  # [sequences, step's entries]
        before = is_in_run.sum(1, dtype=jnp.int32)
    else:
        before = inputs.token_ids[last_kept]
    return Guessing(
        made=jnp.int32(0),
        depths=jnp.pad(accepted.depths, padding),
        request_slots=request_slots,
        settings=inputs.settings[entries],
        positions=inputs.seq_lens[entries],
        tokens=accepted.next_tokens[last_kept],
        before=before,
    )


class Guess(NamedTuple):
    guessing: Guessing[Array]
    cache: Cache  # the drafter's
    table: Array  # as `SlotState.guesses`


def guess_next(
    drafter: Drafter,
    model: Decoder,
    state: DeviceState[Array],
    guessing: Guessing[Array],
    table: Array,
    *,
    sequences: int,
    sampled_vocab: int,
    stages: Stages,
    takes_in_kept: bool,
) -> Guess:
    """Guesses one more token for each of the first `sequences`, which must include all that have a depth.

    A guess is drawn with the very noise that the sampler will have at its position. So the nearer the drafter's
    probabilities are to the model's, the likelier it is to be the token that is sampled.

    Args:
        takes_in_kept: true for the first guess of a recurrent draft model, which has a program of its own.
    """
    own = Guessing(guessing.made, *(field[:sequences] for field in guessing[1:]))
    count = jnp.count_nonzero(own.depths).astype(jnp.int32)
    is_wanted = own.made < own.depths  # [sequences]
    # A sequence that has all its guesses stays where it is, since it may have no further page.
    positions = own.positions + jnp.minimum(own.made, own.depths - 1)
    entries = Entries(own.request_slots, positions, own.tokens, is_wanted)

    before = guessing.before
    if isinstance(drafter, DraftHead):
        batch = decode_batch(entries._replace(positions=positions - 1), count, state)
        hidden, head_states, cache = drafter.forward(model, batch, own.before, state.draft_cache)
        before = before.at[:sequences].set(head_states)
    elif not drafter.is_recurrent:
        hidden, cache = _run_draft_model(drafter, entries, own, count, state)
    elif takes_in_kept:
        most_kept = min(sequences * (1 + table.shape[1]), len(guessing.tokens))  # they were entries of one step
        hidden, cache = _take_in_kept(drafter, entries, own.before, count, state, most_kept)
    else:
        hidden, cache = _run_on_scratch(drafter, entries, count, state)
    logits = (model if isinstance(drafter, DraftHead) else drafter).logits(hidden, count)

    lacking = max(sampled_vocab - logits.shape[1], 0)  # two models may pad one vocabulary differently
    logits = jnp.pad(logits[:, :sampled_vocab], ((0, 0), (0, lacking)), constant_values=-jnp.inf)
    settings = jnp.where(is_wanted[:, None], own.settings, 0)  # the others count as greedy, which is cheapest
    inputs = SamplerInput(logits, settings, positions + 1, own.request_slots)
    unread = jnp.zeros(0)  # the stages before `ADJUSTMENTS` take no biases or masks
    drawn = sample(inputs, unread, unread, state.page_table, state.history, stages, model.target.kernels).tokens
    tokens = jnp.clip(drawn, 0, sampled_vocab - 1)  # NaN gives no token, and is only a bad guess

    table = set_unless_padding(table, (jnp.where(is_wanted, own.request_slots, -1), own.made), tokens)
    guessing = guessing._replace(made=own.made + 1, tokens=guessing.tokens.at[:sequences].set(tokens), before=before)
    return Guess(guessing, cache, table)


def _run_draft_model(
    drafter: Decoder, entries: Entries, own: Guessing[Array], count: Array, state: DeviceState[Array]
) -> tuple[Array, Cache]:
    """For the first guess it also runs the token before each entry. If that was its own last guess, it never ran it."""
    both = with_earlier_tokens(entries, own.before, count)
    batch = decode_batch(both, jnp.where(own.made == 0, 2 * count, count), state)
    hidden, cache, _ = drafter.forward(batch, state.draft_cache)
    return hidden[: len(own.tokens)], cache


def _take_in_kept(
    drafter: Decoder, entries: Entries, lengths: Array, count: Array, state: DeviceState[Array], tokens: int
) -> tuple[Array, Cache]:
    """Brings a recurrent draft model's own states through the kept guesses and the sampled token."""
    batch = chunk_batch(entries, lengths, count, state, tokens)
    hidden, cache, _ = drafter.forward(batch, state.draft_cache)
    last_queries = batch.sequences.query_starts + batch.sequences.query_lens - 1
    return hidden[last_queries], _copy_to_scratch(drafter, cache, entries.request_slots, count, len(state.last_tokens))


def _run_on_scratch(drafter: Decoder, entries: Entries, count: Array, state: DeviceState[Array]) -> tuple[Array, Cache]:
    batch = decode_batch(entries, count, state)
    request_slots = batch.sequences.request_slots
    scratch_slots = jnp.where(request_slots < 0, -1, len(state.last_tokens) + request_slots)
    batch = batch._replace(sequences=batch.sequences._replace(request_slots=scratch_slots))
    hidden, cache, _ = drafter.forward(batch, state.draft_cache)
    return hidden, cache


def _copy_to_scratch(drafter: Decoder, cache: Cache, request_slots: Array, count: Array, first_scratch: int) -> Cache:
    """Gives the first `count` sequences a copy of their recurrent states, which their guesses may spoil."""
    buffers = drafter.cache_buffers(Capacity(pages=1, page_size=1, request_slots=1, context=1))
    leaves, structure = jax.tree.flatten(cache)
    places = [place for place, buffer in enumerate(jax.tree.leaves(buffers)) if buffer.kind is CacheKind.STATE]

    def copy(sequence: Array, states: list[Array]) -> list[Array]:
        slot = request_slots[sequence]
        return [lax.dynamic_update_index_in_dim(array, array[:, slot], first_scratch + slot, 1) for array in states]

    copied = lax.fori_loop(0, count, copy, [leaves[place] for place in places])
    for place, array in zip(places, copied, strict=True):
        leaves[place] = array
    return jax.tree.unflatten(structure, leaves)
