"""Native attention over contexts of several segments, which threads share, and whose sums must not show it."""

from functools import partial

import jax
import numpy as np
import pytest

from moemesh.kernels import native
from moemesh.kernels.attention import FP8, EntryLayout, paged_attention
from moemesh.kernels.sequences import Sequences

PAGE_SIZE = 16
PAGES = 38
LENGTH = 600
KV_HEADS = 3


@pytest.fixture(params=[native.AVX512, native.AVX2])
def version(request):
    if request.param not in native.instruction_sets():
        pytest.skip("this processor, or this build, lacks the kernel")
    return request.param


@partial(jax.jit, static_argnames=("layout", "window", "version"))
def attend(queries, cache, lengths, table, sinks, layout, window, version):
    """Each of `lengths` is a sequence with an equal share of the queries."""
    count = len(queries) // len(lengths)
    starts = count * np.arange(len(lengths))
    sequences = Sequences(len(lengths), 0, starts, np.full(len(lengths), count), lengths, None, table, None)
    return paged_attention(queries, cache, 0, sequences, layout, window=window, sinks=sinks, version=version)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize(
    ("heads", "width", "layout", "window"),
    [(2, 64, EntryLayout(64, 64), None), (7, 192, EntryLayout(0, 128), 300), (1, 32, EntryLayout(32, 32), 37)],
)
def test_a_token_has_the_same_bits_in_a_prefill_a_decode_and_a_batch(version, dtype, heads, width, layout, window):
    random = np.random.default_rng(0)
    entries = random.standard_normal((PAGES * PAGE_SIZE, KV_HEADS, max(width, layout.value_columns.stop))).astype(dtype)
    pages = random.permutation(PAGES)
    cache = entries.reshape(1, PAGES, PAGE_SIZE, KV_HEADS, -1)[:, np.argsort(pages)]
    queries = random.standard_normal((LENGTH, KV_HEADS, heads, width), np.float32) / 4
    sinks = random.standard_normal((1, KV_HEADS * heads), np.float32) if window else None
    stored = jax.device_put(cache if dtype == "bfloat16" else cache.view(FP8))

    def run(positions, sequences):
        lengths = positions.reshape(sequences, -1)[:, -1] + 1
        table = np.tile(pages, (sequences, 1))
        return np.asarray(attend(queries[positions], stored, lengths, table, sinks, layout, window, version))

    prefilled = run(np.arange(LENGTH), 1)
    for position in [*range(0, LENGTH, 7), 63, 64, 255, 256, 257, 511, 512, 555, 556]:
        np.testing.assert_array_equal(run(np.array([position]), 1)[0], prefilled[position])
    batch = np.arange(LENGTH - 1, 0, -13)
    guesses = np.array([254, 255, 256, 554, 555, 556])  # two runs, each of which the kernel takes as one sequence
    for positions in (batch, guesses):
        np.testing.assert_array_equal(run(positions, len(positions)), prefilled[positions])

    seen = entries[:LENGTH][-(window or LENGTH) :].astype(float)
    odds = np.exp(np.einsum("khd,tkd->kht", queries[-1], seen[..., :width]))
    total = odds.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks).reshape(KV_HEADS, heads, 1))
    want = np.einsum("kht,tkd->khd", odds / total, seen[..., layout.value_columns])
    np.testing.assert_allclose(prefilled[-1], want, atol=2e-5)


def test_neighbours_with_other_pages_are_not_taken_for_one_sequence(version):
    random = np.random.default_rng(0)
    cache = random.standard_normal((1, 3, PAGE_SIZE, 1, 128)).astype("bfloat16")
    queries = random.standard_normal((2, 1, 2, 64), np.float32)
    lengths = np.array([20, 21])
    table = np.array([[0, 1], [0, 2]])
    run = partial(attend, cache=cache, sinks=None, layout=EntryLayout(64, 64), window=None, version=version)

    alone = [run(queries[n : n + 1], lengths=lengths[n : n + 1], table=table[n : n + 1]) for n in range(2)]
    np.testing.assert_array_equal(run(queries, lengths=lengths, table=table), np.concatenate(alone))
