"""The searches of the vocabulary, against sorting in NumPy."""

from functools import partial

import jax
import numpy as np
import pytest

from moemesh.kernels.sampling import NO_TOKEN, best_token, top_tokens, widest_gap
from moemesh.kernels.selection import MOSAIC, MOSAIC_INTERPRETED, XLA
from moemesh.kernels.threshold_gpu import GROUPS
from moemesh.kernels.trials.sampling import NARROW, sampling_trial
from tests.kernels.test_gpu_programs import compile_for_h100

VOCAB = 9000
FILTERS = [(0, 1), (1, 1), (20, 0.9), (0, 0.6), (4000, 1), (VOCAB + 5, 1), (0, 0.99), (3000, 0.98), (0, 1e-30)]


def kept_by_sorting(gaps, top_k, top_p):
    ordered = np.sort(gaps)
    ordered = ordered[ordered <= ordered[min(top_k or VOCAB, VOCAB) - 1]]
    mass = np.cumsum(np.exp(-ordered.astype(float)))
    return gaps <= (ordered[np.searchsorted(mass, top_p * mass[-1])] if top_p < 1 else ordered[-1])


@pytest.mark.parametrize("version", [XLA, MOSAIC_INTERPRETED])
def test_top_k_and_top_p_keep_what_sorting_keeps(version, no_races):
    logits = np.random.default_rng(0).standard_normal((len(FILTERS) + 3, VOCAB), np.float32) * 3
    logits[-3] = np.round(logits[-3])  # ties at the edge
    logits[-2, 7::GROUPS] += 30  # more of the best tokens in one group than the kernel keeps
    logits[-1, 5:] = -np.inf  # fewer tokens than top-k
    top_k, top_p = np.array([*FILTERS, (30, 0.8), (6, 1), (9, 0.999)]).T
    gaps = logits.max(1, keepdims=True) - logits

    widest = jax.jit(partial(widest_gap, version=version))(gaps, top_k.astype(np.int32), np.float32(1 - top_p))

    want = [kept_by_sorting(*row) for row in zip(gaps, top_k.astype(int), top_p, strict=True)]
    np.testing.assert_array_equal(gaps <= np.asarray(widest)[:, None], want)
    if version == MOSAIC_INTERPRETED:
        no_races()


@pytest.mark.parametrize("static_loops", [False, True])
def test_ties_go_to_the_first_token_and_nan_to_none(static_loops):
    logits = np.random.default_rng(0).integers(-900, 900, (4, VOCAB)).astype(np.float32)
    logits[1, :-3] = -np.inf
    logits[2] = -np.inf
    values, tokens = jax.jit(partial(top_tokens, count=20, static_loops=static_loops))(logits)
    np.testing.assert_array_equal(tokens, np.argsort(-logits, kind="stable")[:, :20])
    np.testing.assert_array_equal(values, -np.sort(-logits)[:, :20])

    logits[3, [5, 77]] = np.inf, np.nan
    largest, best = jax.jit(partial(best_token, static_loops=static_loops))(logits)
    assert best.tolist() == [*logits[:3].argmax(1), NO_TOKEN]
    np.testing.assert_array_equal(largest[:3], logits[:3].max(1))


@pytest.mark.gpu_compile
def test_the_kernel_compiles_without_spills(spilled_bytes):
    trial = sampling_trial("", NARROW, 151_936)
    compile_for_h100(partial(trial.function, version=MOSAIC), *trial.arguments)
    assert spilled_bytes() == [0]
