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
from moemesh.engine.requests.sampling_settings import SETTINGS_TYPES
from moemesh.kernels.sampling import NO_TOKEN, best_token, skip_unless, top_tokens, widest_gap
from moemesh.kernels.selection import Kernels

GREEDY_BELOW = 1e-6  # of temperature
_DRAW_BLOCK = 256
_HISTORY_PAGES = 32
_HISTORY_PAGES_ON_GPU = 4096


class Stages(IntEnum):
    """How much of the sampler a program holds. Each has all that the one before it has."""

    GREEDY = 0
    TEMPERATURE = 1
    FILTERS = 2  # top-k, top-p and min-p
    ALL = 3  # biases, grammars, penalties and logprobs


class Settings(NamedTuple):
    """Each is [sequences]. Zeros switch a stage off, so padding asks for nothing."""

    temperature: Array
    top_k: Array
    tail: Array  # 1 - top_p
    min_p: Array
    presence_penalty: Array
    frequency_penalty: Array
    extra_repetition_penalty: Array  # repetition_penalty - 1
    prompt_length: Array
    wants_logprobs: Array
    key: Array  # uint32 [sequences, 2]


_SETTINGS_RECORD = np.dtype(list(zip([*Settings._fields, "rest_of_key"], SETTINGS_TYPES, strict=True)))
_PENALTIES = ("presence_penalty", "frequency_penalty", "extra_repetition_penalty")


def stages_for(packed: Iterable[bytes]) -> Stages:
    """What sequences with these settings need, if they have no biases or grammars."""
    settings = np.frombuffer(b"".join(packed), _SETTINGS_RECORD)
    if any(settings[name].any() for name in (*_PENALTIES, "wants_logprobs")):
        return Stages.ALL
    drawn = settings[settings["temperature"] >= GREEDY_BELOW]
    if any(drawn[name].any() for name in ("top_k", "tail", "min_p")):
        return Stages.FILTERS
    return Stages.TEMPERATURE if len(drawn) else Stages.GREEDY


def _unpack_settings(words: Array) -> Settings:
    *fields, high, low = (column.view(np.dtype(kind)) for column, kind in zip(words.T, SETTINGS_TYPES, strict=True))
    return Settings._make([*fields, jnp.stack([high, low], axis=1)])


class SamplerInput(NamedTuple):
    """What a forward pass hands to the sampler."""

    logits: Array  # float32 [sequences, vocab]
    settings: Array  # int32 [sequences, SETTINGS_WORDS]
    length: Array  # int32 [sequences]
    request_slots: Array  # int32 [sequences]


class SamplerOutput(NamedTuple):
    """Only a program with `Stages.ALL` gives more than the tokens."""

    tokens: Array  # int32 [sequences]
    logprobs: Array | None = None  # float32 [sequences]
    top_tokens: Array | None = None  # int32 [sequences, MAX_LOGPROBS]
    top_logprobs: Array | None = None


def sample(
    choice: SamplerInput,
    biases: Array,
    banned: Array,
    page_table: Array,
    history: Array,
    stages: Stages,
    kernels: Kernels,
) -> SamplerOutput:
    """SamplerOutput a token from each row of logits.

    Args:
        biases: int32 [sequences, 2, biases], token ids and the bits of the float32 to add to their logits.
        banned: uint32 [sequences, vocab / 32], a bit for each token, lowest first.
        page_table: int32 [request_slots, pages].
        history: int32 [pages, page_size], the token at each place in the cache.
    """
    logits = choice.logits
    settings = _unpack_settings(choice.settings)
    rows = jnp.arange(len(logits))
    is_greedy = settings.temperature < GREEDY_BELOW
    has_penalty = jnp.stack([getattr(settings, name) for name in _PENALTIES]).any(0)
    when = partial(skip_unless, static_loops=kernels.static_loops)
    find_best = partial(best_token, static_loops=kernels.static_loops)

    def draw_from(adjusted: Array) -> Array:
        largest, best = find_best(adjusted)

        def draw() -> Array:
            gaps = jnp.abs(largest[:, None] - adjusted) / jnp.maximum(settings.temperature, GREEDY_BELOW)[:, None]
            filtered = _filter(gaps, settings, kernels.sampler) if stages >= Stages.FILTERS else -gaps
            return jnp.where(is_greedy | (best == NO_TOKEN), best, _draw(filtered, settings.key, choice.length))

        return best if stages == Stages.GREEDY else when(~is_greedy.all(), draw, lambda: best)

    def draw_from_adjusted() -> Array:
        def penalize() -> Array:
            lengths = jnp.where(has_penalty, choice.length, 0)
            pages = _HISTORY_PAGES_ON_GPU if kernels.static_loops else _HISTORY_PAGES
            return _penalize(biased, settings, choice._replace(length=lengths), page_table, history, pages)

        biased = logits.at[rows[:, None], biases[:, 0]].add(biases[:, 1].view(jnp.float32), mode="drop")
        adjusted = when(has_penalty.any(), penalize, lambda: biased)
        bits = banned[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
        return draw_from(jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1, -jnp.inf, adjusted))

    if stages < Stages.ALL:
        return SamplerOutput(draw_from(logits))
    is_plain = is_greedy.all() & ~has_penalty.any() & ~biases[:, 1].any() & ~banned.any()
    tokens = when(~is_plain, draw_from_adjusted, lambda: find_best(logits)[1])

    def with_logprobs() -> SamplerOutput:
        logprobs = jax.nn.log_softmax(logits)
        count = min(MAX_LOGPROBS, logits.shape[1])
        top_logprobs, likeliest = top_tokens(logprobs, count, static_loops=kernels.static_loops)
        return SamplerOutput(tokens, logprobs[rows, tokens], likeliest, top_logprobs)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(with_logprobs))._replace(tokens=tokens)
    return when(settings.wants_logprobs.any(), with_logprobs, lambda: blank)


def _penalize(
    logits: Array, settings: Settings, choice: SamplerInput, page_table: Array, history: Array, pages: int
) -> Array:
    """The repetition penalty covers the prompt too; the other two cover only generated tokens.

    The history is read `pages` at a time.
    """
    rows = jnp.arange(len(logits))[:, None]
    pages = min(pages, page_table.shape[1])
    block = pages * history.shape[1]

    def count_block(index: Array | int, counts: Array) -> Array:
        columns = index * pages + jnp.arange(pages)
        tokens = history[page_table.at[choice.request_slots[:, None], columns].get(mode="clip")].reshape(
            len(logits), block
        )
        positions = index * block + jnp.arange(block)
        tokens = jnp.where(positions < choice.length[:, None], tokens, logits.shape[1])
        is_generated = (positions >= settings.prompt_length[:, None]).astype(jnp.int32)
        return counts.at[is_generated, rows, tokens].add(1, mode="drop")

    counts = jnp.zeros((2, *logits.shape), jnp.int32)
    if pages == page_table.shape[1]:
        in_prompt, generated = count_block(0, counts)
    else:
        in_prompt, generated = lax.fori_loop(0, -(-choice.length.max() // block), count_block, counts)
    repetition = jnp.where(in_prompt + generated > 0, 1 + settings.extra_repetition_penalty[:, None], 1)
    logits = jnp.where(logits > 0, logits / repetition, logits * repetition)
    return (
        logits - settings.frequency_penalty[:, None] * generated - settings.presence_penalty[:, None] * (generated > 0)
    )


def _filter(gaps: Array, settings: Settings, version: str) -> Array:
    """The logits that top-k, top-p and min-p leave, of which the largest is 0."""
    widest = widest_gap(gaps, settings.top_k, settings.tail, version=version)
    is_kept = (gaps <= widest[:, None]) & (jnp.exp(-gaps) >= settings.min_p[:, None])
    return jnp.where(is_kept, -gaps, -jnp.inf)


def _draw(logits: Array, keys: Array, positions: Array) -> Array:
    """SamplerOutput a block of tokens and then a token in it, which needs far fewer random numbers than one stage.

    The noise depends only on the request's key and the position, never on the rest of the batch.
    """
    padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % _DRAW_BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(len(logits), -1, _DRAW_BLOCK)

    def noise(key: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (blocks.shape[1] + _DRAW_BLOCK,), jnp.float32)

    block_noise, token_noise = jnp.split(jax.vmap(noise)(keys, positions), [blocks.shape[1]], axis=1)
    block = jnp.argmax(jnp.log(jnp.exp(blocks).sum(2)) + block_noise, axis=1)  # the largest logit is 0
    token = jnp.argmax(blocks[jnp.arange(len(logits)), block] + token_noise, axis=1)
    return (block * _DRAW_BLOCK + token).astype(jnp.int32)
