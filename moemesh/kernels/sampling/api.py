"""The functions that the sampler calls."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import usage
from moemesh.kernels.sampling import xla
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA, KernelVersion

NO_TOKEN = -1  # the best of logits that hold NaN
_SORTED_BLOCK = 128  # tokens


def skip_unless[T](is_needed: Array, run: Callable[[], T], skip: Callable[[], T], *, static_loops: bool) -> T:
    """Runs a stage that changes nothing where it is not needed. A GPU runs it anyway, and so has no branch."""
    if static_loops:
        return run()
    return lax.cond(is_needed, run, skip)


def best_token(logits: Array, *, static_loops: bool) -> tuple[Array, Array]:
    """The largest logit in each row of [rows, vocab], and the first token that has it."""
    vocab = logits.shape[1]
    tokens = jnp.arange(vocab)
    if not static_loops:  # XLA vectorises plain reductions for a CPU, but not those of pairs
        largest = logits.max(1)
        candidates = jnp.where(logits == largest[:, None], tokens, vocab)
        best = jnp.where(jnp.isnan(logits), NO_TOKEN, candidates).min(1)
        return largest, jnp.where(best == vocab, NO_TOKEN, best)

    is_nan = jnp.isnan(logits)
    pairs = _Candidate(jnp.where(is_nan, jnp.inf, logits), jnp.where(is_nan, NO_TOKEN, tokens))
    worst = _Candidate(jnp.float32(-jnp.inf), jnp.int32(vocab))
    winner = lax.reduce(pairs, worst, _better, [1])
    return winner.logit, winner.token


class _Candidate(NamedTuple):
    logit: Array
    token: Array


def _better(a: _Candidate, b: _Candidate) -> _Candidate:
    a_wins = (a.logit > b.logit) | ((a.logit == b.logit) & (a.token < b.token))
    return _Candidate(jnp.where(a_wins, a.logit, b.logit), jnp.where(a_wins, a.token, b.token))


def top_tokens(logits: Array, count: int, *, static_loops: bool) -> tuple[Array, Array]:
    """The `count` largest logits of each row, and their tokens.

    On a GPU, `lax.top_k` sorts the whole vocabulary. Only the `count` blocks of tokens with the largest maxima can
    hold the result, so this sorts the blocks, and then the tokens of those.
    """
    rows, vocab = logits.shape
    if not static_loops or vocab <= count * _SORTED_BLOCK:
        values, tokens = lax.top_k(logits, count)
        return values, tokens

    def cheapest(costs: Array, ids: Array) -> tuple[Array, Array]:
        ids = jnp.broadcast_to(ids, costs.shape)
        costs, ids = lax.sort((costs, ids), num_keys=2, is_stable=False)
        return costs[:, :count], ids[:, :count]

    costs = jnp.pad(-logits, ((0, 0), (0, -vocab % _SORTED_BLOCK)), constant_values=jnp.inf)
    costs = costs.reshape(rows, -1, _SORTED_BLOCK)  # [rows, blocks, tokens of a block]
    _, blocks = cheapest(costs.min(2), jnp.arange(costs.shape[1]))  # [rows, count]

    tokens = blocks[:, :, None] * _SORTED_BLOCK + jnp.arange(_SORTED_BLOCK)  # [rows, count, tokens of a block]
    costs = costs[jnp.arange(rows)[:, None], blocks]
    costs, tokens = cheapest(costs.reshape(rows, -1), tokens.reshape(rows, -1))
    return -costs, tokens


def widest_gap(gaps: Array, top_k: Array, tail: Array, *, version: KernelVersion = XLA) -> Array:
    """The largest gap that top-k and then top-p keep in each row, or inf. Tokens that tie stay or go together.

    Args:
        gaps: float32 [rows, vocab], how far each logit is below its row's largest, over the temperature.
        top_k: int32 [rows]; 0 keeps all.
        tail: float32 [rows], 1 - top_p.
    """
    usage.record("sampler", version)
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.sampling import gpu

        return gpu.widest_gap(gaps, top_k, tail, version)
    return xla.widest_gap(gaps, top_k, tail)
