"""A drafter as one data row's devices run it: it adds a step's tokens to its cache, and guesses the next ones."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moemesh.engine.cache.buffers import DeviceState
from moemesh.engine.step.forward import set_unless_padding
from moemesh.engine.step.inputs import ON_DEVICE, RowInput
from moemesh.engine.step.runs import Accepted
from moemesh.engine.step.sampler import SamplerInput, Stages, sample
from moemesh.kernels.sequences import Sequences
from moemesh.model.batch import Batch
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

    batch = _batch_of(inputs, state.page_table)._replace(token_ids=token_ids)
    return head.forward(model, batch, model_states, state.draft_cache).cache


def fill_model(drafter: Decoder, state: DeviceState[Array], inputs: RowInput[Array]) -> Cache:
    """Adds chunks of tokens, which the model has run already, to a draft model's cache."""
    return drafter.forward(_batch_of(inputs, state.page_table), state.draft_cache).cache


def start_guessing(
    inputs: RowInput[Array], accepted: Accepted[Array], model_states: Array | None, sequences: int
) -> Guessing[Array]:
    """Gathers what the first guess needs of a step. Only a head needs the `model_states` [tokens, state_width]."""
    padding = (0, sequences - len(accepted.entries))
    entries = jnp.pad(accepted.entries, padding)
    last_kept = (inputs.query_starts + inputs.query_lens - 1)[entries]  # [sequences], among the step's tokens
    return Guessing(
        made=jnp.int32(0),
        depths=jnp.pad(accepted.depths, padding),
        request_slots=inputs.request_slots[entries],
        settings=inputs.settings[entries],
        positions=inputs.seq_lens[entries],
        tokens=accepted.next_tokens[last_kept],
        before=inputs.token_ids[last_kept] if model_states is None else model_states[last_kept],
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
) -> Guess:
    """Guesses one more token for each of the first `sequences`, which must include all that have a depth.

    A guess is drawn with the very noise that the sampler will have at its position. So the nearer the drafter's
    probabilities are to the model's, the likelier it is to be the token that is sampled.
    """
    own = Guessing(guessing.made, *(field[:sequences] for field in guessing[1:]))
    count = jnp.count_nonzero(own.depths).astype(jnp.int32)
    is_wanted = own.made < own.depths  # [sequences]
    # A sequence that has all its guesses stays where it is, since it may have no further page.
    positions = own.positions + jnp.minimum(own.made, own.depths - 1)
    decodes = _Decodes(own.request_slots, positions, own.tokens, is_wanted)

    before = guessing.before
    if isinstance(drafter, DraftHead):
        batch = _decode_batch(decodes._replace(positions=positions - 1), count, state)
        output = drafter.forward(model, batch, own.before, state.draft_cache)
        before = before.at[:sequences].set(output.state)
        cache = output.cache
        logits = model.logits(output.hidden, count)
    else:
        batch = _batch_of_draft_model(decodes, own, count, state)
        hidden, cache, _ = drafter.forward(batch, state.draft_cache)
        logits = drafter.logits(hidden[:sequences], count)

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


class _Decodes(NamedTuple):
    """Entries that each run one token. Each field is [entries]."""

    request_slots: Array
    positions: Array
    token_ids: Array
    is_written: Array  # to the cache


def _batch_of_draft_model(decodes: _Decodes, own: Guessing[Array], count: Array, state: DeviceState[Array]) -> Batch:
    """For its first guess, a draft model also runs the token before each of these `count`, in further entries.

    It lacks that token if it was its own last guess, which it never ran.
    """
    entries = jnp.arange(2 * len(own.tokens))
    is_earlier = entries >= count
    owners = jnp.where(is_earlier, entries - count, entries)
    both = _Decodes(
        request_slots=decodes.request_slots[owners],
        positions=decodes.positions[owners] - is_earlier,
        token_ids=jnp.where(is_earlier, own.before[owners], decodes.token_ids[owners]),
        is_written=decodes.is_written[owners],
    )
    return _decode_batch(both, jnp.where(own.made == 0, 2 * count, count), state)


def _decode_batch(decodes: _Decodes, count: Array, state: DeviceState[Array]) -> Batch:
    """A batch of the first `count` entries."""
    entries = jnp.arange(len(decodes.positions))
    is_real = entries < count
    positions = jnp.where(is_real, decodes.positions, 0)
    request_slots = jnp.where(is_real, decodes.request_slots, -1)
    page_table = state.page_table[request_slots]  # [entries, pages]
    page_size = state.history.shape[1]
    places = page_table[entries, positions // page_size] * page_size + positions % page_size

    sequences = Sequences(
        sequence_count=count,
        decode_count=count,
        query_starts=jnp.where(is_real, entries, 0),
        query_lens=is_real.astype(jnp.int32),
        seq_lens=jnp.where(is_real, positions + 1, 0),
        request_slots=request_slots,
        page_table=page_table,
        sequence_ids=jnp.where(is_real, entries, 0),
    )
    return Batch(count, decodes.token_ids, positions, jnp.where(is_real & decodes.is_written, places, -1), sequences)


def _batch_of(inputs: RowInput[Array], page_table: Array) -> Batch:
    """Without window pages, since a drafter's windowed layers use the full ones."""
    sequences = Sequences(
        sequence_count=inputs.sequence_count,
        decode_count=inputs.decode_count,
        query_starts=inputs.query_starts,
        query_lens=inputs.query_lens,
        seq_lens=inputs.seq_lens,
        request_slots=inputs.request_slots,
        page_table=page_table[inputs.request_slots],
        sequence_ids=inputs.sequence_ids,
    )
    return Batch(inputs.token_count, inputs.token_ids, inputs.positions, inputs.places, sequences)
