"""The two kernels that keep state in seats."""

from functools import partial

import jax
import numpy as np
import pytest

from moemesh.kernels.delta_rule import DeltaInputs, delta_rule
from moemesh.kernels.selection import MOSAIC_INTERPRETED, XLA
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.window import recent_rows
from tests.support import needs_wgmma_interpreter

TOKENS, HEADS = 64, 2
# Two decodes, three chunks and padding. The first and the last start afresh, in seats that hold NaN.
QUERIES, LENGTH, SEATS = np.array([[1, 1, 2, 37, 16, 0], [1, 9, 3, 50, 16, 0], [4, 0, 2, 5, 1, -1]], np.int32)
FIRST = np.cumsum(QUERIES) - QUERIES
OWNERS = np.pad(np.repeat(np.arange(6), QUERIES), (0, TOKENS - QUERIES.sum()))
SEQUENCES = Sequences(5, 2, FIRST, QUERIES, LENGTH, SEATS, None, OWNERS)


def dirty_seats(random, *shape):
    seats = random.standard_normal((2, 7, *shape), np.float32)
    seats[1, [4, 1]] = np.nan
    return seats


@pytest.mark.parametrize("case", ["ordinary", "steep decay", "one key repeated"])
@pytest.mark.parametrize(
    ("version", "key", "value"), [(XLA, 8, 5), pytest.param(MOSAIC_INTERPRETED, 64, 32, marks=needs_wgmma_interpreter)]
)
def test_delta_rule_matches_the_recurrence(case, version, key, value):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((TOKENS, HEADS, width)) for width in (key, key, value))
    log_decay, beta = -random.exponential(0.3, k.shape), random.random((TOKENS, HEADS, 1))
    if case == "steep decay":
        log_decay[::3] *= 3000
    if case == "one key repeated":
        k[:], log_decay[:], beta[:] = k[0], 0, 1
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    v[QUERIES.sum() :] = np.nan
    before = dirty_seats(random, HEADS, key, value)

    outputs, after = jax.jit(partial(delta_rule, version=version))(
        DeltaInputs(q, k, v, log_decay, beta), before, 1, SEQUENCES
    )

    want = before.astype(float)
    for first, count, length, seat in zip(FIRST[:5], QUERIES, LENGTH, SEATS, strict=False):
        state = want[1, seat]
        state[:] = 0 if count == length else state
        for t in range(first, first + count):
            state *= np.exp(log_decay[t])[:, :, None]
            state += np.einsum("hk,hv->hkv", k[t], beta[t] * (v[t] - np.einsum("hk,hkv->hv", k[t], state)))
            np.testing.assert_allclose(outputs[t], np.einsum("hk,hkv->hv", q[t], state), atol=2e-5, equal_nan=False)
    np.testing.assert_allclose(after, want, atol=2e-5, equal_nan=False)


def test_recent_rows_reach_back_into_earlier_steps():
    random = np.random.default_rng(0)
    x, before = random.standard_normal((TOKENS, 2), np.float32), dirty_seats(random, 3, 2)

    window, after = jax.jit(recent_rows)(x, before, 1, SEQUENCES)

    want = before.copy()
    for first, count, length, seat in zip(FIRST[:5], QUERIES, LENGTH, SEATS, strict=False):
        rows = np.concatenate([before[1, seat], x[first : first + count]])
        rows[: max(3 - (length - count), 0)] = 0
        for tap, got in enumerate(window):
            np.testing.assert_array_equal(got[first : first + count], rows[tap : tap + count])
        want[1, seat] = rows[-3:]
    np.testing.assert_array_equal(after, want)
