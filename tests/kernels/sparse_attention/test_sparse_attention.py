from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moemesh.kernels import native
from moemesh.kernels.selection import MOSAIC, MOSAIC_INTERPRETED, XLA
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.sparse_attention import (
    Choice,
    Index,
    Source,
    attend_to_chosen,
    choose_pools,
    index_gpu,
    top_k_gpu,
    xla,
)
from moemesh.kernels.threshold_gpu import GROUPS, STEP
from moemesh.kernels.trials.sparse_attention import POOLS, TOKENS, sparse_trial
from moemesh.kernels.trials.trial import ROUNDING_TOLERANCE, difference
from moemesh.kernels.usage import recording
from tests.kernels.test_gpu_programs import compile_for_h100
from tests.support import needs_wgmma_interpreter

PAGE_SIZE = 16
PADDING = 3


def attend(lengths, pool, budget, heads, width, index_shape, dtype, version):
    """The result, NumPy's, and the version that ran. `lengths` has each sequence's queries and its tokens in all."""
    random = np.random.default_rng(0)
    counts, lengths = np.array([*lengths, (0, 0)]).T
    first = np.cumsum(counts) - counts
    table = random.permutation(len(counts) * -(-lengths.max() // PAGE_SIZE)).reshape(len(counts), -1)
    owners = np.pad(np.repeat(np.arange(len(counts)), counts), (0, PADDING))
    value_width = width - 64 if width > 64 else width - 2

    def normal(*shape):
        return random.standard_normal(shape).astype(dtype).astype(float)

    queries = normal(len(owners), heads, width) / 2 ** np.floor(np.log2(width) / 2)
    # Whole numbers make the scores exact, and many of them equal.
    index_queries = random.integers(-1, 2, (len(owners), *index_shape)).astype(float)
    index_weights = random.integers(-1, 2, index_queries.shape[:2]).astype(float)
    cache = np.full((2, table.size, PAGE_SIZE, 1, width), np.nan)
    keys = np.full((2, table.size, PAGE_SIZE // pool, 1, index_shape[1]), np.nan)
    want = []
    for start, count, length, pages in zip(first, counts, lengths, table, strict=True):
        entries = normal(length, width)
        pooled = random.integers(-2, 3, (length // pool, index_shape[1]))
        for store, rows in ((cache, entries), (keys, pooled)):
            page, offset = np.divmod(np.arange(len(rows)), store.shape[2])
            store[1, pages[page], offset, 0] = rows
        for token, seen in zip(range(start, start + count), range(length - count + 1, length + 1), strict=True):
            scores = index_weights[token] @ np.maximum(index_queries[token] @ pooled[: seen // pool].T, 0)
            chosen = np.isin(np.arange(seen) // pool, [*np.argsort(-scores, kind="stable")[:budget], seen // pool])
            odds = np.exp(queries[token] @ entries[:seen].T) * chosen
            want.append(odds / odds.sum(1, keepdims=True) @ entries[:seen, :value_width])

    @jax.jit
    def run(queries, cache, sequences, index):
        choice = choose_pools(index, 1, sequences, pool, budget, version=version)
        return attend_to_chosen(queries, [Source(cache, 1, choice, pool)], value_width, version=version)

    sequences = Sequences(len(counts) - 1, np.sum(counts == 1), first, counts, lengths, None, table, owners)
    index = Index(index_queries, index_weights, keys.astype(dtype))
    with recording(usage := {}):
        got = run(queries, cache.astype(dtype), sequences, index)
    assert np.isfinite(got).all()
    return got[: len(want)], np.array(want), usage["sparse_attention"]


@pytest.mark.parametrize(
    ("pool", "budget", "platform", "version"),
    [(4, 35, "cpu", XLA), (16, 2, "cpu", XLA), (1, 1000, "cpu", MOSAIC), (1, 70, "cpu", XLA), (4, 35, "default", XLA)],
)
def test_xla_attends_to_the_best_pools_and_takes_any_shape(pool, budget, platform, version, monkeypatch):
    monkeypatch.setattr(xla, "ON_CPU", xla.ON_CPU._replace(scored_pages=3))
    monkeypatch.setattr(xla, "ON_GPU", xla.TripSizes(32, 7, 128))
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda **branches: branches[platform]())
    lengths = [(1, 1), (1, 317), (20, 20), (15, 200)]
    got, want, ran = attend(lengths, pool, budget, 3, 6, (2, 4), np.float32, version)
    assert ran == {XLA}
    np.testing.assert_allclose(got, want, atol=2e-5)


@needs_wgmma_interpreter
@pytest.mark.parametrize(
    ("lengths", "pool", "budget", "heads", "width"),
    [
        pytest.param([(1, 1), (1, 1102), (4, 4), (5, 150)], 4, 36, 3, 128, id="spans, and tiles in two turns"),
        pytest.param([(2, 70)], 1, 20, 5, 128, id="single tokens", marks=pytest.mark.slow),
        pytest.param([(1, 45)], 16, 1000, 36, 192, id="all pools, and two groups of heads"),
    ],
)
def test_the_kernels_attend_to_the_best_pools(lengths, pool, budget, heads, width, monkeypatch, no_races):
    monkeypatch.setattr(index_gpu, "COST_BYTES", 4 * STEP * index_gpu.TILE)
    monkeypatch.setattr(index_gpu, "SCORING_BLOCKS", 2)
    got, want, ran = attend(lengths, pool, budget, heads, width, (8, 64), jnp.bfloat16, MOSAIC_INTERPRETED)
    assert ran == {MOSAIC_INTERPRETED}
    np.testing.assert_allclose(got, want, atol=ROUNDING_TOLERANCE * np.abs(want).max())
    no_races()


@needs_wgmma_interpreter
@pytest.mark.matrix("kernels")
@pytest.mark.parametrize("shape", [POOLS, TOKENS], ids=["pools", "tokens"])
def test_published_shapes_interpret_as_xla_computes(shape, no_races):
    trial = sparse_trial("", [(1, 2300)], shape, budget=2048 // shape.pool_size)
    with recording(usage := {}):
        got = trial.run(MOSAIC_INTERPRETED)
    assert usage["sparse_attention"] == {MOSAIC_INTERPRETED}
    assert difference(got, trial.run(XLA)) <= trial.tolerance
    no_races()


@pytest.mark.parametrize(
    "version", [XLA, *native.instruction_sets(), pytest.param(MOSAIC_INTERPRETED, marks=needs_wgmma_interpreter)]
)
def test_one_softmax_covers_the_sinks_and_all_the_sources(version, no_races):
    random = np.random.default_rng(0)
    queries = random.standard_normal((3, 2, 64)).astype(jnp.bfloat16).astype(np.float32) / 8
    sinks = np.array([3, -1], np.float32)
    sources = []
    for layer, pool, counts in ((0, 16, [150, 0, 0]), (1, 8, [3, 20, 0])):
        cache = random.standard_normal((2, 10, PAGE_SIZE, 1, 64)).astype(jnp.bfloat16)
        places = np.array([random.permutation(10) for _ in counts], np.int32)
        sources.append(Source(cache, layer, Choice(places, np.array(counts, np.int32)), pool))

    want = []
    for token, query in enumerate(queries):
        seen = []
        for cache, layer, choice, pool in sources:
            chosen = cache[layer].reshape(-1, pool, 64)[choice.places[token]]
            seen.append(chosen.reshape(-1, 64)[: choice.num_entries[token]])
        entries = np.concatenate(seen).astype(float)
        odds = np.exp(query @ entries.T)
        want.append(odds @ entries / (odds.sum(1) + np.exp(sinks))[:, None])

    sources = [source._replace(cache=jnp.asarray(source.cache)) for source in sources]
    with recording(usage := {}):
        got = jax.jit(lambda queries: attend_to_chosen(queries, sources, 64, sinks, version=version))(queries)
    assert usage["sparse_attention"] == {version}
    np.testing.assert_allclose(got, want, atol=2e-5 if version == XLA else ROUNDING_TOLERANCE * np.abs(want).max())
    if version == MOSAIC_INTERPRETED:
        no_races()


@pytest.mark.slow
@pytest.mark.parametrize("budget", [200, pytest.param(2048, marks=pytest.mark.matrix("kernels"))])
def test_the_best_of_a_long_context_are_listed(budget, no_races):
    random = np.random.default_rng(0)
    costs = random.integers(-(2**31) + 1, 2**31, (3, 2 * STEP)).astype(np.int32)
    costs[1] = random.integers(0, 3, 2 * STEP)  # ties
    costs[2, 5::GROUPS] = -(2**31) + 1  # more of the best in one group than the registers keep
    lengths = np.array([STEP + 1, 4100, STEP + 2000], np.int32)
    best = jax.jit(partial(top_k_gpu.list_best, budget=budget, version=MOSAIC_INTERPRETED))(costs, lengths)
    for got, row, length in zip(np.asarray(best), costs, lengths, strict=True):
        assert sorted(got[:budget]) == sorted(np.argsort(row[:length], kind="stable")[:budget])
    no_races()


@pytest.mark.slow
@pytest.mark.gpu_compile
@pytest.mark.parametrize(
    ("shape", "spill_limit"),  # in bytes, stored and loaded: at the most heads and the largest budget, a few registers
    [pytest.param(POOLS, 0, marks=pytest.mark.matrix("kernels")), (TOKENS, 64)],
)
def test_the_kernels_compile_with_almost_no_spills(shape, spill_limit, spilled_bytes):
    trial = sparse_trial("", [(1, 2500), (20, 30)], shape, budget=2048 // shape.pool_size)
    compile_for_h100(partial(trial.function, version=MOSAIC), *trial.arguments)
    assert len(spilled_bytes()) == 3 and max(spilled_bytes()) <= spill_limit
