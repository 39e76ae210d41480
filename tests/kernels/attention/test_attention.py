from functools import partial

import jax
import numpy as np
import pytest

from moemesh.kernels import native
from moemesh.kernels.attention import FP8, EntryLayout, differentiable, paged_attention, write_entries, x86
from moemesh.kernels.selection import DIFFERENTIABLE, MOSAIC_INTERPRETED
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.trials.trial import ROUNDING_TOLERANCE
from tests.support import needs_wgmma_interpreter

PAGE_SIZE = 16
PAGES_EACH = 14
KV_HEADS = 2
HEADS = 3
WIDTH = 8
CASES = {  # tokens, sequences with padding, and (queries, length) for each sequence
    "one decode": (1, 1, [(1, 70)]),
    "more decodes than a group": (24, 20, [(1, 1 + 11 * i) for i in range(19)]),
    "decodes and chunks": (256, 8, [(1, 1), (1, 130), (2, 2), (70, 200), (130, 130)]),
    "short chunks": (80, 7, [(1, 1), (1, 64), (1, 201), (2, 65), (3, 129), (5, 67), (65, 70)]),
    "nothing": (4, 4, []),
}
BATCHES = CASES | {"whole": (PAGES_EACH * PAGE_SIZE, 1, [(PAGES_EACH * PAGE_SIZE,) * 2])}  # its pages are in order
natively = pytest.mark.parametrize(
    "version_and_dtype", [(name, "bfloat16") for name in native.VERSIONS], ids="-".join, indirect=True
)


@pytest.mark.parametrize("layout", [EntryLayout(WIDTH, WIDTH), EntryLayout(0, 6)], ids=["separate", "latent"])
@pytest.mark.parametrize("case", CASES)
def test_matches_plain_attention_and_reads_only_its_own_entries(version_and_dtype, case, layout):
    got, want = attend(*version_and_dtype, case, layout, WIDTH)
    np.testing.assert_allclose(got, want, atol=2e-5)


@pytest.mark.parametrize(("window", "has_sinks"), [(1, False), (21, True), (129, False), (None, True)])
def test_a_window_reads_nothing_behind_it_and_sinks_join_the_softmax(version_and_dtype, window, has_sinks):
    layout = EntryLayout(WIDTH, 6)
    got, want = attend(*version_and_dtype, "short chunks", layout, WIDTH, window=window, has_sinks=has_sinks)
    np.testing.assert_allclose(got, want, atol=2e-5)


@pytest.mark.parametrize(("block", "window"), [(512, 21), (50, None), (50, 21)])  # five blocks of 45 end in padding
def test_the_version_with_a_gradient_has_windows_and_sinks(block, window, monkeypatch):
    monkeypatch.setattr(differentiable, "QUERY_BLOCK", block)
    got, want = attend(DIFFERENTIABLE, "float32", "whole", EntryLayout(WIDTH, 6), WIDTH, window=window, has_sinks=True)
    np.testing.assert_allclose(got, want, atol=2e-5)


def test_blocks_of_queries_have_the_gradients_of_a_single_block(monkeypatch):
    random = np.random.default_rng(0)
    shapes = [(32, KV_HEADS, HEADS, WIDTH), (2, 2, PAGE_SIZE, KV_HEADS, 2 * WIDTH), (2, KV_HEADS * HEADS)]
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]

    def gradients(block):
        def loss(arrays):
            queries, cache, sinks = arrays
            layout = EntryLayout(WIDTH, WIDTH)
            attended = paged_attention(queries, cache, 1, None, layout, window=5, sinks=sinks, version=DIFFERENTIABLE)
            return (attended**2).sum()

        monkeypatch.setattr(differentiable, "QUERY_BLOCK", block)
        return jax.jit(jax.grad(loss))(arrays)

    for got, want in zip(gradients(7), gradients(32), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5, equal_nan=False)


@natively
@pytest.mark.parametrize(
    ("heads", "layout"), [((9, 1), EntryLayout(64, 64)), ((41, 2), EntryLayout(64, 64)), ((1, 3), EntryLayout(0, 32))]
)
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (2, False), (70, True)])
def test_the_native_kernel_for_few_rows(version_and_dtype, heads, layout, window, has_sinks):
    got, want = attend(*version_and_dtype, "short chunks", layout, 64, heads, window, has_sinks)
    np.testing.assert_allclose(got, want, atol=2e-5)


@natively
@pytest.mark.parametrize("heads", [2, 9])
def test_natively_each_head_has_the_log_sum_of_its_scores(version_and_dtype, heads):
    random = np.random.default_rng(0)
    cache = random.standard_normal((1, 5, 1, 1, 32)).astype("bfloat16")  # pages of one token
    queries = random.standard_normal((3, 1, heads, 32), np.float32)
    sinks = random.standard_normal((1, heads), np.float32)
    table = np.array([[4, 0, 2], [0, 0, 0]])
    sequences = Sequences(2, 2, np.array([0, 1]), np.array([1, 1]), np.array([3, 0]), None, table, None)
    run = partial(x86.attend_with_log_sums, layout=EntryLayout(0, 32), version=version_and_dtype[0])

    attended, log_sums = jax.jit(run)(queries, cache, 0, sequences, sinks=sinks)
    scores = cache[0, table[0], 0, 0].astype(float) @ queries[0, 0].T  # [keys, heads]
    np.testing.assert_allclose(log_sums[0, 0], np.logaddexp.reduce([*scores, *sinks]), atol=2e-5)
    assert np.isneginf(log_sums[1:]).all()
    assert not attended[1:].any()


@needs_wgmma_interpreter
@pytest.mark.parametrize(
    ("case", "layout"),
    [
        pytest.param("decodes and chunks", EntryLayout(64, 64), marks=pytest.mark.slow),
        ("one decode", EntryLayout(0, 64)),
    ],
)
def test_the_same_on_the_interpreted_gpu(case, layout):
    got, want = attend(MOSAIC_INTERPRETED, "bfloat16", case, layout, 64)
    np.testing.assert_allclose(got, want, atol=ROUNDING_TOLERANCE * np.abs(want).max())


@needs_wgmma_interpreter
@pytest.mark.parametrize(
    ("case", "window", "has_sinks"),
    [
        ("one decode", 3, True),
        pytest.param("short chunks", 129, True, marks=pytest.mark.slow),
        pytest.param("short chunks", 1, False, marks=pytest.mark.matrix("kernels")),
        pytest.param("short chunks", None, True, marks=pytest.mark.matrix("kernels")),
        pytest.param("decodes and chunks", 21, False, marks=pytest.mark.matrix("kernels")),
    ],
)
def test_windows_and_sinks_on_the_interpreted_gpu(case, window, has_sinks, no_races):
    layout = EntryLayout(64, 64)
    got, want = attend(MOSAIC_INTERPRETED, "bfloat16", case, layout, 64, window=window, has_sinks=has_sinks)
    np.testing.assert_allclose(got, want, atol=ROUNDING_TOLERANCE * np.abs(want).max())
    no_races()


@pytest.mark.parametrize(
    ("heads", "width", "layout", "window"),
    [
        ((2, 3), 20, EntryLayout(20, 6), 21),
        ((9, 1), 64, EntryLayout(64, 64), 70),
        ((1, 7), 96, EntryLayout(0, 32), None),
    ],
)
def test_entries_may_be_fp8(version_and_dtype, heads, width, layout, window):
    version, dtype = version_and_dtype
    if dtype == "float32" or (version == "xla" and width != 20):
        pytest.skip("XLA has one way for all shapes")
    got, want = attend(version, "fp8", "short chunks", layout, width, heads, window, has_sinks=True)
    np.testing.assert_allclose(got, want, atol=2e-5)


@needs_wgmma_interpreter
@pytest.mark.parametrize(
    ("case", "layout", "window"),
    [
        ("one decode", EntryLayout(64, 64), 3),
        pytest.param("one decode", EntryLayout(0, 64), None, marks=pytest.mark.slow),
        pytest.param("short chunks", EntryLayout(64, 64), 129, marks=pytest.mark.matrix("kernels")),
    ],
)
def test_fp8_entries_on_the_interpreted_gpu(case, layout, window, no_races):
    got, want = attend(MOSAIC_INTERPRETED, "fp8", case, layout, 64, window=window, has_sinks=True)
    np.testing.assert_allclose(got, want, atol=ROUNDING_TOLERANCE * np.abs(want).max())
    no_races()


@needs_wgmma_interpreter
def test_more_heads_than_a_tile_holds_on_the_interpreted_gpu():
    got, want = attend(MOSAIC_INTERPRETED, "bfloat16", "one decode", EntryLayout(0, 128), 64, (1, 66))
    np.testing.assert_allclose(got, want, atol=ROUNDING_TOLERANCE * np.abs(want).max())


def attend(version, dtype, case, layout, width, heads=(KV_HEADS, HEADS), window=None, has_sinks=False):
    """The kernel's result, and that of plain attention. What no query may see is NaN."""
    tokens, max_sequences, shapes = BATCHES[case]
    random = np.random.default_rng(0)
    counts, lengths = np.array(shapes + [(0, 0)] * (max_sequences - len(shapes)), np.int32).T
    first = np.cumsum(counts) - counts
    table = random.permutation(max_sequences * PAGES_EACH).reshape(max_sequences, PAGES_EACH)
    if case == "whole":
        table.sort()
    is_fp8 = dtype == "fp8"
    dtype = "float8_e4m3fn" if is_fp8 else dtype
    cache = np.full((2, table.size, PAGE_SIZE, heads[0], 2 * width), np.nan, dtype)
    queries = random.standard_normal((tokens, *heads, width)).astype("bfloat16").astype(np.float32) / (width // 8)
    sinks = 3 * random.standard_normal((2, heads[0] * heads[1]), np.float32) if has_sinks else None
    sink_odds = np.exp(sinks[1].reshape(*heads, 1), dtype=float) if has_sinks else 0
    reach = window or PAGES_EACH * PAGE_SIZE
    want = []
    for start, count, length, pages in zip(first, counts, lengths, table, strict=True):
        entries = random.standard_normal((length, heads[0], 2 * width)).astype(dtype).astype(float)
        kept = np.arange(max(length - count + 1 - reach, 0), length)
        cache[1, pages[kept // PAGE_SIZE], kept % PAGE_SIZE] = entries[kept]
        for index in range(count):
            seen = entries[: length - count + index + 1][-reach:]
            odds = np.exp(np.einsum("khd,tkd->kht", queries[start + index], seen[..., :width], dtype=float))
            values = seen[..., layout.value_start :][..., : layout.value_width]
            want.append(np.einsum("kht,tkd->khd", odds / (odds.sum(-1, keepdims=True) + sink_odds), values))

    owners = np.pad(np.repeat(np.arange(max_sequences), counts), (0, tokens - counts.sum()))
    sequences = Sequences(len(shapes), np.sum(counts == 1), first, counts, lengths, None, table, owners)
    run = jax.jit(partial(paged_attention, layout=layout, window=window, version=version))
    got = np.asarray(run(queries, cache.view(FP8) if is_fp8 else cache, 1, sequences, sinks=sinks))

    assert np.isfinite(got).all()
    return got[: len(want)], np.reshape(want, (-1, *got.shape[1:]))


def test_padding_writes_nothing():
    cache = jax.jit(write_entries)(np.zeros((2, 3, 4, 1, 1)), 1, np.array([6, -1]), np.ones((2, 1, 1)))
    assert np.argwhere(cache).tolist() == [[1, 1, 2, 0, 0]]


def test_fp8_entries_are_rounded_once_to_the_nearest_and_clamped():
    levels = np.arange(127, dtype=np.uint8).view("float8_e4m3fn").astype(np.float32)
    ties = (levels[:-1] + levels[1:]) / 2
    beyond = np.array([449, 480, 1e9, np.inf], np.float32)
    numbers = np.concatenate([levels, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), beyond])
    below = np.arange(126)
    codes = np.concatenate([np.arange(127), below + below % 2, below, below + 1, [126] * len(beyond)])

    entries = np.stack([numbers, -numbers])[None]
    cache = jax.jit(write_entries)(np.zeros((1, 1, 1, *entries.shape[1:]), FP8), 0, np.array([0]), entries)
    np.testing.assert_array_equal(cache[0, 0, 0], [codes, codes + 128])
