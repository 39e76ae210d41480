"""Sampling on the device.

A CPU has one program for every option, which branches round the stages that no sequence asks for. For a GPU, the
host chooses the shortest of a few programs that holds them.
"""

from collections.abc import Iterable
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moemesh.engine.requests.options import MAX_LOGPROBS
from moemesh.engine.requests.sampling_settings import FILTERS, PENALTIES, SETTINGS_DTYPE, SamplingSettings
from moemesh.kernels.rounding import ceil_div
from moemesh.kernels.sampling import NO_TOKEN, best_token, skip_unless, top_tokens, widest_gap
from moemesh.kernels.selection import Kernels, KernelVersion

GREEDY_BELOW = 1e-6  # a temperature below this counts as 0
_DRAW_BLOCK = 256  # tokens of the vocabulary
# The pages of a sequence's history that the penalties read at a time.
_HISTORY_PAGES = 32
_HISTORY_PAGES_ON_GPU = 4096
_NEED_ALL_STAGES = (*PENALTIES, "wants_logprobs")


class Stages(IntEnum):
    """How much of the sampler a program holds. Each has all that the one before it has."""

    GREEDY = 0
    TEMPERATURE = 1
    FILTERS = 2  # top-k, top-p and min-p
    ALL = 3  # biases, grammars, penalties and logprobs


class SamplerInput(NamedTuple):
    """What a forward pass hands to the sampler."""

    logits: Array  # float32 [sequences, vocab]
    settings: Array  # int32 [sequences, SETTINGS_WORDS]
    seq_lens: Array  # int32 [sequences]
    request_slots: Array  # int32 [sequences]


class SamplerOutput(NamedTuple):
    """Only a program with `Stages.ALL` gives more than the tokens."""

    tokens: Array  # int32 [sequences]
    logprobs: Array | None = None  # float32 [sequences]
    top_tokens: Array | None = None  # int32 [sequences, MAX_LOGPROBS]
    top_logprobs: Array | None = None


def stages_for(packed: Iterable[bytes]) -> Stages:
    """Returns the stages that sequences with these packed settings need, if they have no biases or grammars."""
    settings = np.frombuffer(b"".join(packed), SETTINGS_DTYPE)
    if any(settings[name].any() for name in _NEED_ALL_STAGES):
        return Stages.ALL

    not_greedy = settings[settings["temperature"] >= GREEDY_BELOW]
    if any(not_greedy[name].any() for name in FILTERS):
        return Stages.FILTERS
    return Stages.TEMPERATURE if len(not_greedy) else Stages.GREEDY


def sample(
    inputs: SamplerInput,
    biases: Array,
    banned: Array,
    page_table: Array,
    history: Array,
    stages: Stages,
    kernels: Kernels,
) -> SamplerOutput:
    """Draws a token from each row of logits. Biases, penalties and bans apply first, then temperature and filters.

    Args:
        biases: int32 [sequences, 2, biases], token ids and the bits of the float32 to add to their logits.
        banned: uint32 [sequences, vocab / 32], a bit for each token, lowest first.
        page_table: int32 [request_slots, pages].
        history: int32 [pages, page_size], the token at each place in the cache.
    """
    logits = inputs.logits
    settings = _unpack_settings(inputs.settings)
    keys = jnp.stack([settings.key_high, settings.key_low], axis=1)  # uint32 [sequences, 2]
    rows = jnp.arange(len(logits))
    is_greedy = settings.temperature < GREEDY_BELOW
    has_penalty = jnp.stack(settings.penalties()).any(0)
    when = partial(skip_unless, static_loops=kernels.static_loops)
    find_best = partial(best_token, static_loops=kernels.static_loops)

    def draw_from(adjusted: Array) -> Array:
        largest, best = find_best(adjusted)
        if stages == Stages.GREEDY:
            return best

        def draw() -> Array:
            # How far each logit lies below the largest, in units of the temperature.
            gaps = jnp.abs(largest[:, None] - adjusted) / jnp.maximum(settings.temperature, GREEDY_BELOW)[:, None]
            filtered = _filter(gaps, settings, kernels.sampler) if stages >= Stages.FILTERS else -gaps
            takes_best = is_greedy | (best == NO_TOKEN)
            return jnp.where(takes_best, best, _draw(filtered, keys, inputs.seq_lens))

        return when(~is_greedy.all(), draw, lambda: best)

    def draw_from_adjusted() -> Array:
        biased = _add_biases(logits, rows, biases)

        def penalize() -> Array:
            seq_lens = jnp.where(has_penalty, inputs.seq_lens, 0)  # so that no other sequence's history is read
            pages = _HISTORY_PAGES_ON_GPU if kernels.static_loops else _HISTORY_PAGES
            return _penalize(biased, settings, inputs._replace(seq_lens=seq_lens), page_table, history, pages)

        penalized = when(has_penalty.any(), penalize, lambda: biased)
        return draw_from(_ban(penalized, banned))

    if stages < Stages.ALL:
        return SamplerOutput(draw_from(logits))

    is_plain = is_greedy.all() & ~has_penalty.any() & ~biases[:, 1].any() & ~banned.any()
    tokens = when(~is_plain, draw_from_adjusted, lambda: find_best(logits)[1])

    with_logprobs = partial(_with_logprobs, logits, rows, tokens, kernels)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(with_logprobs))
    without_logprobs = zeros._replace(tokens=tokens)
    return when(settings.wants_logprobs.any(), with_logprobs, lambda: without_logprobs)


def _unpack_settings(words: Array) -> SamplingSettings[Array]:
    """Gives each column of int32 [sequences, SETTINGS_WORDS] its own type."""
    columns = [column.view(SETTINGS_DTYPE[index]) for index, column in enumerate(words.T)]
    return SamplingSettings(*columns)


def _add_biases(logits: Array, rows: Array, biases: Array) -> Array:
    """Unused places in `biases` add 0 to token 0."""
    biased_logits = logits.at[rows[:, None], biases[:, 0]]
    return biased_logits.add(biases[:, 1].view(jnp.float32), mode="drop")


def _ban(logits: Array, banned: Array) -> Array:
    sequences, vocab_size = logits.shape
    bits = (banned[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1  # [sequences, vocab / 32, 32]
    is_banned = bits.reshape(sequences, -1)[:, :vocab_size] == 1
    return jnp.where(is_banned, -jnp.inf, logits)


def _penalize(
    logits: Array,
    settings: SamplingSettings[Array],
    inputs: SamplerInput,
    page_table: Array,
    history: Array,
    pages: int,
) -> Array:
    """Applies the penalties. That for repetition covers the prompt too; the other two cover only generated tokens."""
    in_prompt, generated = _count_tokens(inputs, settings.prompt_length, page_table, history, pages)

    has_occurred = in_prompt + generated > 0
    repetition = jnp.where(has_occurred, 1 + settings.extra_repetition_penalty[:, None], 1)
    logits = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = logits - settings.frequency_penalty[:, None] * generated
    return logits - settings.presence_penalty[:, None] * (generated > 0)


def _count_tokens(inputs: SamplerInput, prompt_length: Array, page_table: Array, history: Array, pages: int) -> Array:
    """Returns int32 [2, sequences, vocab]: how often each token occurs in the prompt, and how often after it.

    The history is read in blocks of `pages` pages.
    """
    sequences, vocab_size = inputs.logits.shape
    rows = jnp.arange(sequences)[:, None]
    pages = min(pages, page_table.shape[1])
    block_size = pages * history.shape[1]

    def count_block(index: Array | int, counts: Array) -> Array:
        columns = index * pages + jnp.arange(pages)
        page_ids = page_table.at[inputs.request_slots[:, None], columns].get(mode="clip")  # [sequences, pages]
        tokens = history[page_ids].reshape(sequences, block_size)
        positions = index * block_size + jnp.arange(block_size)
        tokens = jnp.where(positions < inputs.seq_lens[:, None], tokens, vocab_size)  # dropped, past a sequence's end
        is_generated = (positions >= prompt_length[:, None]).astype(jnp.int32)
        return counts.at[is_generated, rows, tokens].add(1, mode="drop")

    counts = jnp.zeros((2, sequences, vocab_size), jnp.int32)
    if pages == page_table.shape[1]:
        return count_block(0, counts)
    blocks = ceil_div(inputs.seq_lens.max(), block_size)
    return lax.fori_loop(0, blocks, count_block, counts)


def _filter(gaps: Array, settings: SamplingSettings[Array], version: KernelVersion) -> Array:
    """Returns the logits that top-k, top-p and min-p leave, of which the largest is 0. The others are -inf."""
    widest = widest_gap(gaps, settings.top_k, settings.tail, version=version)
    is_kept = (gaps <= widest[:, None]) & (jnp.exp(-gaps) >= settings.min_p[:, None])
    return jnp.where(is_kept, -gaps, -jnp.inf)


def _draw(logits: Array, keys: Array, positions: Array) -> Array:
    """Draws a block of tokens and then a token in it, which needs far fewer random numbers than one draw over all.

    The noise depends only on the request's key and the position, never on the rest of the batch.
    """
    sequences, vocab_size = logits.shape
    padded = jnp.pad(logits, ((0, 0), (0, -vocab_size % _DRAW_BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(sequences, -1, _DRAW_BLOCK)
    block_count = blocks.shape[1]

    def gumbel_noise(key_data: Array, position: Array) -> Array:
        request_key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        key = jax.random.fold_in(request_key, position)
        return jax.random.gumbel(key, (block_count + _DRAW_BLOCK,), jnp.float32)

    noise = jax.vmap(gumbel_noise)(keys, positions)
    block_noise, token_noise = jnp.split(noise, [block_count], axis=1)

    block_logits = jnp.log(jnp.exp(blocks).sum(2))  # it cannot overflow, since the largest logit is 0
    block = jnp.argmax(block_logits + block_noise, axis=1)
    token_logits = blocks[jnp.arange(sequences), block]  # [sequences, _DRAW_BLOCK]
    token = jnp.argmax(token_logits + token_noise, axis=1)
    return (block * _DRAW_BLOCK + token).astype(jnp.int32)


def _with_logprobs(logits: Array, rows: Array, tokens: Array, kernels: Kernels) -> SamplerOutput:
    """Adds the log-probabilities of the drawn tokens and of the likeliest, from the logits as the model gave them."""
    logprobs = jax.nn.log_softmax(logits)
    count = min(MAX_LOGPROBS, logits.shape[1])
    top_logprobs, likeliest = top_tokens(logprobs, count, static_loops=kernels.static_loops)
    return SamplerOutput(tokens, logprobs[rows, tokens], likeliest, top_logprobs)
