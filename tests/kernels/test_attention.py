from functools import partial

import jax
import numpy as np
import pytest

from moemesh.kernels.attention import EntryLayout, paged_attention, write_entries
from moemesh.kernels.sequences import Sequences

PAGE_SIZE, PAGES_EACH, KV_HEADS, HEADS, WIDTH = 16, 14, 2, 3, 8
CASES = {  # tokens, sequence slots, and (queries, length) for each sequence
    "one decode": (1, 1, [(1, 70)]),
    "more decodes than a group": (24, 20, [(1, 1 + 11 * i) for i in range(19)]),
    "decodes and chunks": (256, 8, [(1, 1), (1, 130), (2, 2), (70, 200), (130, 130)]),
    "nothing": (4, 4, []),
}


@pytest.mark.parametrize("layout", [EntryLayout(WIDTH, WIDTH), EntryLayout(0, 6)], ids=["separate", "latent"])
@pytest.mark.parametrize("case", CASES)
def test_matches_plain_attention_and_reads_only_its_own_entries(version_and_dtype, case, layout):
    version, dtype = version_and_dtype
    (tokens, slots, shapes), random = CASES[case], np.random.default_rng(0)
    counts, lengths = np.array(shapes + [(0, 0)] * (slots - len(shapes)), np.int32).T
    first = np.cumsum(counts) - counts
    table = random.permutation(slots * PAGES_EACH).reshape(slots, PAGES_EACH)
    cache = np.full((2, table.size, PAGE_SIZE, KV_HEADS, 2 * WIDTH), np.nan, dtype)
    queries = random.standard_normal((tokens, KV_HEADS, HEADS, WIDTH), np.float32)
    want = []
    for start, count, length, pages in zip(first, counts, lengths, table, strict=True):
        entries = random.standard_normal((length, KV_HEADS, 2 * WIDTH)).astype(dtype).astype(float)
        cache[1, pages[np.arange(length) // PAGE_SIZE], np.arange(length) % PAGE_SIZE] = entries
        for index in range(count):
            seen = entries[: length - count + index + 1]
            odds = np.exp(np.einsum("khd,tkd->kht", queries[start + index], seen[..., :WIDTH], dtype=float))
            values = seen[..., layout.value_start :][..., : layout.value_width]
            want.append(np.einsum("kht,tkd->khd", odds / odds.sum(-1, keepdims=True), values))

    sequences = Sequences(len(shapes), np.sum(counts == 1), first, counts, lengths, None, table, None)
    got = np.asarray(jax.jit(partial(paged_attention, layout=layout, version=version))(queries, cache, 1, sequences))

    assert np.isfinite(got).all()
    np.testing.assert_allclose(got[: len(want)], np.reshape(want, (-1, *got.shape[1:])), atol=2e-5)


def test_padding_writes_nothing():
    cache = jax.jit(write_entries)(np.zeros((2, 3, 4, 1, 1)), 1, np.array([6, -1]), np.ones((2, 1, 1)))
    assert np.argwhere(cache).tolist() == [[1, 1, 2, 0, 0]]
