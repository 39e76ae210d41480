"""The sampler's searches of the vocabulary: for the best tokens, and for those that top-k and top-p keep."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import usage
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA

NO_TOKEN = -1  # the best of logits that hold NaN
_SORTED_BLOCK = 128


def skip_unless[T](is_needed: Array, run: Callable[[], T], skip: Callable[[], T], *, static_loops: bool) -> T:
    """For a stage that changes nothing where it is not needed. A GPU runs it anyway, and so has no branch."""
    return run() if static_loops else lax.cond(is_needed, run, skip)


def best_token(logits: Array, *, static_loops: bool) -> tuple[Array, Array]:
    """Each row's largest logit, and the first token that has it."""
    vocab = logits.shape[1]
    tokens = jnp.arange(vocab)
    if not static_loops:  # XLA vectorises plain reductions for a CPU, but not those of pairs
        largest = logits.max(1)
        rank = jnp.where(logits == largest[:, None], tokens, vocab)
        best = jnp.where(jnp.isnan(logits), NO_TOKEN, rank).min(1)
        return largest, jnp.where(best == vocab, NO_TOKEN, best)

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        is_first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jnp.where(is_first, a[0], b[0]), jnp.where(is_first, a[1], b[1])

    is_nan = jnp.isnan(logits)
    pairs = jnp.where(is_nan, jnp.inf, logits), jnp.where(is_nan, NO_TOKEN, tokens)
    return lax.reduce(pairs, (jnp.float32(-jnp.inf), jnp.int32(vocab)), better, [1])


def top_tokens(logits: Array, count: int, *, static_loops: bool) -> tuple[Array, Array]:
    """As `lax.top_k`, which on a GPU sorts the whole vocabulary. Only the best `count` blocks can hold the result."""
    rows, vocab = logits.shape
    if not static_loops or vocab <= count * _SORTED_BLOCK:
        values, tokens = lax.top_k(logits, count)
        return values, tokens

    def first(costs: Array, ids: Array) -> tuple[Array, Array]:
        costs, ids = lax.sort((costs, jnp.broadcast_to(ids, costs.shape)), num_keys=2, is_stable=False)
        return costs[:, :count], ids[:, :count]

    costs = jnp.pad(-logits, ((0, 0), (0, -vocab % _SORTED_BLOCK)), constant_values=jnp.inf)
    costs = costs.reshape(rows, -1, _SORTED_BLOCK)
    _, blocks = first(costs.min(2), jnp.arange(costs.shape[1]))  # [rows, count]
    tokens = blocks[:, :, None] * _SORTED_BLOCK + jnp.arange(_SORTED_BLOCK)
    costs, tokens = first(costs[jnp.arange(rows)[:, None], blocks].reshape(rows, -1), tokens.reshape(rows, -1))
    return -costs, tokens


def widest_gap(gaps: Array, top_k: Array, tail: Array, *, version: str = XLA) -> Array:
    """The largest gap that top-k and then top-p keep in each row, or inf. Tokens that tie stay or go together.

    Args:
        gaps: float32 [rows, vocab], how far each logit is below its row's largest, over the temperature.
        top_k: int32 [rows]; 0 keeps all.
        tail: float32 [rows], 1 - top_p.
    """
    usage.record("sampler", version)
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.sampling.gpu import widest_gap_on_gpu

        return widest_gap_on_gpu(gaps, top_k, tail, version)

    def by_count() -> Array:
        return jnp.where(top_k > 0, _smallest_gap(gaps, jnp.ones(()), top_k), jnp.inf)

    def by_mass() -> Array:
        odds = jnp.where(gaps <= widest[:, None], jnp.exp(-gaps), 0)  # against the likeliest token
        narrowed = _smallest_gap(gaps, odds, jnp.maximum((1 - tail) * odds.sum(1), 1))
        return jnp.where(tail > 0, jnp.minimum(narrowed, widest), widest)

    widest = lax.cond((top_k > 0).any(), by_count, lambda: jnp.full(len(gaps), jnp.inf, jnp.float32))
    return lax.cond((tail > 0).any(), by_mass, lambda: widest)


def _smallest_gap(gaps: Array, weights: Array, needed: Array) -> Array:
    """For each row, the smallest gap within which the weights add up to `needed`; inf if they never do.

    Floats that are not negative have the order of their bits, so this bisects those and sorts nothing.
    """

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        is_enough = jnp.where(gaps <= middle.view(jnp.float32)[:, None], weights, 0).sum(1) >= needed
        return jnp.where(is_enough, low, jnp.minimum(middle + 1, high)), jnp.where(is_enough, middle, high)

    bounds = jnp.zeros(len(gaps), jnp.int32), jnp.full(len(gaps), jnp.inf, jnp.float32).view(jnp.int32)
    return lax.fori_loop(0, 31, halve, bounds)[1].view(jnp.float32)
