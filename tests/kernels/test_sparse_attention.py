from functools import partial

import jax
import numpy as np
import pytest

from moemesh.kernels import sparse_attention as kernel
from moemesh.kernels.attention import EntryLayout
from moemesh.kernels.sequences import Sequences

PAGE_SIZE, PAGES_EACH, WIDTH = 16, 20, 6


@pytest.mark.parametrize(("pool", "budget"), [(4, 35), (16, 2), (1, 1000)])
def test_matches_attention_over_the_best_pools(pool, budget, monkeypatch):
    monkeypatch.setattr(kernel, "SCORED_PAGES", 3)
    random, (counts, lengths) = np.random.default_rng(0), np.array([[1, 1, 20, 15, 0], [1, 317, 20, 200, 0]])
    first, table = np.cumsum(counts) - counts, random.permutation(5 * PAGES_EACH).reshape(5, -1)
    owners = np.pad(np.repeat(np.arange(5), counts), (0, 3))
    queries = random.standard_normal((40, 1, 3, WIDTH))
    # Whole numbers make the scores exact, and many of them equal.
    index_queries, index_weights = (random.integers(-1, 2, shape).astype(float) for shape in ((40, 2, 4), (40, 2)))
    cache = np.full((2, table.size, PAGE_SIZE, 1, WIDTH), np.nan)
    keys = np.full((2, table.size, PAGE_SIZE // pool, 1, 4), np.nan)
    want = []
    for start, count, length, pages in zip(first, counts, lengths, table, strict=True):
        entries, pooled = random.standard_normal((length, WIDTH)), random.integers(-2, 3, (length // pool, 4))
        for store, rows in ((cache, entries), (keys, pooled)):
            page, offset = np.divmod(np.arange(len(rows)), store.shape[2])
            store[1, pages[page], offset, 0] = rows
        for token, seen in zip(range(start, start + count), range(length - count + 1, length + 1), strict=True):
            scores = index_weights[token] @ np.maximum(index_queries[token] @ pooled[: seen // pool].T, 0)
            chosen = np.isin(np.arange(seen) // pool, [*np.argsort(-scores, kind="stable")[:budget], seen // pool])
            odds = np.exp(queries[token, 0] @ entries[:seen].T) * chosen
            want.append(odds / odds.sum(1, keepdims=True) @ entries[:seen, :4])

    attend = jax.jit(partial(kernel.sparse_attention, layout=EntryLayout(0, 4), budget=budget))
    sequences = Sequences(4, 2, first, counts, lengths, None, table, owners)
    got = attend(queries, cache, 1, sequences, index=kernel.Index(index_queries, index_weights, keys))

    assert np.isfinite(got).all()
    np.testing.assert_allclose(got[: len(want), 0], want, atol=2e-5)
