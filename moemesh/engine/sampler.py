"""Sampling on the device. One program serves every option, and skips the stages that no sequence asks for."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moemesh.engine.options import MAX_LOGPROBS, Options

GREEDY_BELOW = 1e-6  # of temperature
NO_TOKEN = -1  # drawn from logits that hold NaN
_DRAW_BLOCK = 256
_HISTORY_PAGES = 32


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


_SETTINGS_TYPES = "fifffffiiII"  # as `struct` spells them
SETTINGS_WORDS = len(_SETTINGS_TYPES)


def pack_settings(options: Options, prompt_length: int, key: Iterable[int]) -> bytes:
    filters = options.temperature, options.top_k, 1 - options.top_p, options.min_p
    penalties = options.presence_penalty, options.frequency_penalty, options.repetition_penalty - 1
    return struct.pack(_SETTINGS_TYPES, *filters, *penalties, prompt_length, options.logprobs is not None, *key)


def _unpack_settings(words: Array) -> Settings:
    *fields, high, low = (column.view(np.dtype(kind)) for column, kind in zip(words.T, _SETTINGS_TYPES, strict=True))
    return Settings._make([*fields, jnp.stack([high, low], axis=1)])


class Choice(NamedTuple):
    """What a forward pass hands to the sampler."""

    logits: Array  # float32 [sequences, vocab]
    settings: Array  # int32 [sequences, SETTINGS_WORDS]
    length: Array  # int32 [sequences]
    seats: Array  # int32 [sequences]


class Draws(NamedTuple):
    tokens: Array  # int32 [sequences]
    logprobs: Array  # float32 [sequences]
    top_tokens: Array  # int32 [sequences, MAX_LOGPROBS]
    top_logprobs: Array


def sample(choice: Choice, biases: Array, banned: Array, page_table: Array, history: Array) -> Draws:
    """Draws a token from each row of logits.

    Args:
        biases: int32 [sequences, 2, biases], token ids and the bits of the float32 to add to their logits.
        banned: uint32 [sequences, vocab / 32], a bit for each token, lowest first.
        page_table: int32 [seats, pages].
        history: int32 [pages, page_size], the token at each place in the cache.
    """
    logits, settings, rows = choice.logits, _unpack_settings(choice.settings), jnp.arange(len(choice.logits))
    penalties = jnp.stack([settings.presence_penalty, settings.frequency_penalty, settings.extra_repetition_penalty])
    is_greedy = settings.temperature < GREEDY_BELOW

    def draw_from(adjusted: Array) -> Array:
        best = _argmax(adjusted)

        def draw() -> Array:
            drawn = _draw(_filter(adjusted, settings), settings.key, choice.length)
            return jnp.where(is_greedy | (best == NO_TOKEN), best, drawn)

        return lax.cond(is_greedy.all(), lambda: best, draw)

    def draw_from_adjusted() -> Array:
        biased = logits.at[rows[:, None], biases[:, 0]].add(biases[:, 1].view(jnp.float32), mode="drop")
        adjusted = lax.cond(
            penalties.any(), lambda: _penalize(biased, settings, choice, page_table, history), lambda: biased
        )
        bits = banned[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
        return draw_from(jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1, -jnp.inf, adjusted))

    is_plain = is_greedy.all() & ~penalties.any() & ~biases[:, 1].any() & ~banned.any()
    tokens = lax.cond(is_plain, lambda: _argmax(logits), draw_from_adjusted)

    def with_logprobs() -> Draws:
        logprobs = jax.nn.log_softmax(logits)
        top_logprobs, top_tokens = lax.top_k(logprobs, min(MAX_LOGPROBS, logits.shape[1]))
        return Draws(tokens, logprobs[rows, tokens], top_tokens, top_logprobs)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(with_logprobs))._replace(tokens=tokens)
    return lax.cond(settings.wants_logprobs.any(), with_logprobs, lambda: blank)


def _argmax(x: Array) -> Array:
    """Two plain reductions, which XLA vectorises; it does not do that for `jnp.argmax`."""
    width = x.shape[1]
    rank = jnp.where(x == x.max(1, keepdims=True), jnp.arange(width), width)
    best = jnp.where(jnp.isnan(x), NO_TOKEN, rank).min(1)
    return jnp.where(best == width, NO_TOKEN, best)


def _penalize(logits: Array, settings: Settings, choice: Choice, page_table: Array, history: Array) -> Array:
    """The repetition penalty covers the prompt too; the other two cover only generated tokens."""
    rows, block = jnp.arange(len(logits))[:, None], _HISTORY_PAGES * history.shape[1]

    def count_block(index: Array, counts: Array) -> Array:
        columns = index * _HISTORY_PAGES + jnp.arange(_HISTORY_PAGES)
        tokens = history[page_table.at[choice.seats[:, None], columns].get(mode="clip")].reshape(len(logits), block)
        positions = index * block + jnp.arange(block)
        is_generated = (positions >= settings.prompt_length[:, None]).astype(jnp.int32)
        return counts.at[is_generated, rows, tokens].add(positions < choice.length[:, None], mode="drop")

    blocks = -(-choice.length.max() // block)
    in_prompt, generated = lax.fori_loop(0, blocks, count_block, jnp.zeros((2, *logits.shape), jnp.int32))
    repetition = jnp.where(in_prompt + generated > 0, 1 + settings.extra_repetition_penalty[:, None], 1)
    logits = jnp.where(logits > 0, logits / repetition, logits * repetition)
    return (
        logits - settings.frequency_penalty[:, None] * generated - settings.presence_penalty[:, None] * (generated > 0)
    )


def _filter(logits: Array, settings: Settings) -> Array:
    """Applies the temperature, then top-k, top-p and min-p. Tokens that tie are kept or dropped together."""
    gap = jnp.abs(logits.max(1, keepdims=True) - logits) / jnp.maximum(settings.temperature, GREEDY_BELOW)[:, None]

    def keep_nearest(gap: Array, is_asked: Array, weights: Array, needed: Array) -> Array:
        def narrow() -> Array:
            return jnp.where(is_asked[:, None] & (gap > _smallest_gap(gap, weights, needed)[:, None]), jnp.inf, gap)

        return lax.cond(is_asked.any(), narrow, lambda: gap)

    gap = keep_nearest(gap, settings.top_k > 0, jnp.ones(()), settings.top_k)
    odds = jnp.exp(-gap)  # against the likeliest token
    gap = keep_nearest(gap, settings.tail > 0, odds, jnp.maximum((1 - settings.tail) * odds.sum(1), 1))
    return jnp.where(odds >= settings.min_p[:, None], -gap, -jnp.inf)


def _smallest_gap(gap: Array, weights: Array, needed: Array) -> Array:
    """For each row, the smallest gap within which the weights add up to `needed`; inf if they never do.

    Floats that are not negative have the order of their bits, so this bisects those and sorts nothing.
    """

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        is_enough = jnp.where(gap <= middle.view(jnp.float32)[:, None], weights, 0).sum(1) >= needed
        return jnp.where(is_enough, low, jnp.minimum(middle + 1, high)), jnp.where(is_enough, middle, high)

    bounds = jnp.zeros(len(gap), jnp.int32), jnp.full(len(gap), jnp.inf, jnp.float32).view(jnp.int32)
    return lax.fori_loop(0, 31, halve, bounds)[1].view(jnp.float32)


def _draw(logits: Array, keys: Array, positions: Array) -> Array:
    """Draws a block of tokens and then a token in it, which needs far fewer random numbers than one stage.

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
