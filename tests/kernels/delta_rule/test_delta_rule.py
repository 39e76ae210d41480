"""The kernels that keep state in request slots."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moemesh.kernels.delta_rule import DeltaInputs, DeltaProjections, DeltaWeights, delta_inputs, delta_rule
from moemesh.kernels.delta_rule.xla import all_decodes, solve_by_halves
from moemesh.kernels.selection import MOSAIC, MOSAIC_INTERPRETED, XLA
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.trials.delta_rule import delta_trial, inputs_trial
from moemesh.kernels.window import recent_rows
from tests.kernels.test_gpu_programs import compile_for_h100
from tests.support import needs_wgmma_interpreter

TOKENS = 80
# Two decodes, three chunks and padding. The first and the last start afresh, in request slots that hold NaN.
QUERIES, LENGTH, REQUEST_SLOTS = np.array([[1, 1, 2, 51, 16, 0], [1, 9, 3, 60, 16, 0], [4, 0, 2, 5, 1, -1]], np.int32)
FIRST = np.cumsum(QUERIES) - QUERIES
OWNERS = np.pad(np.repeat(np.arange(6), QUERIES), (0, TOKENS - QUERIES.sum()))
INTERPRETED = partial(pytest.param, MOSAIC_INTERPRETED, marks=needs_wgmma_interpreter)
SEQUENCES = Sequences(5, 2, FIRST, QUERIES, LENGTH, REQUEST_SLOTS, None, OWNERS)


def dirty_states(random, *shape):
    states = random.standard_normal((2, 7, *shape), np.float32)
    states[1, [4, 1]] = np.nan
    return states


def hard_inputs(random, heads, key, value):
    """The heads are ordinary, have a steep decay, and repeat one key. Padding is NaN."""
    q, k, v = (random.standard_normal((TOKENS, 3, width)) for width in (key, key, value))
    log_decay = -random.exponential(0.3, k.shape)
    beta = random.random((TOKENS, 3, 1))
    log_decay[::3, 1] *= 3000
    k[:, 2] = k[0, 2]
    log_decay[:, 2] = 0
    beta[:, 2] = 1
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    v[QUERIES.sum() :] = np.nan
    return DeltaInputs(*(x[:, :heads] for x in (q, k, v, log_decay, beta)))


def recurrence(inputs, before, sequences):
    """The outputs and the states after the first `sequences`, a token at a time in float64."""
    q, k, v, log_decay, beta = inputs
    outputs = np.zeros_like(v)
    after = before.astype(float)
    for first, count, length, request_slot in zip(FIRST[:sequences], QUERIES, LENGTH, REQUEST_SLOTS, strict=False):
        state = after[1, request_slot]
        state[:] = 0 if count == length else state
        for t in range(first, first + count):
            state *= np.exp(log_decay[t])[:, :, None]
            state += np.einsum("hk,hv->hkv", k[t], beta[t] * (v[t] - np.einsum("hk,hkv->hv", k[t], state)))
            outputs[t] = np.einsum("hk,hkv->hv", q[t], state)
    return outputs, after


def test_xlas_tiles_for_a_gpu_match_the_recurrence(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arguments, cpu, default: default(*arguments))
    random = np.random.default_rng(0)
    inputs = hard_inputs(random, 3, 8, 5)
    before = dirty_states(random, 3, 8, 5)

    results = jax.jit(partial(delta_rule, version=XLA))(inputs, before, 1, SEQUENCES)

    for got, want in zip(results, recurrence(inputs, before, 5), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize(("version", "heads", "key", "value"), [(XLA, 3, 8, 5), INTERPRETED(2, 64, 32)])
def test_delta_rule_matches_the_recurrence(version, heads, key, value, no_races):
    random = np.random.default_rng(0)
    inputs = hard_inputs(random, heads, key, value)
    before = dirty_states(random, heads, key, value)

    results = jax.jit(partial(delta_rule, version=version))(inputs, before, 1, SEQUENCES)

    for got, want in zip(results, recurrence(inputs, before, 5), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5, equal_nan=False)
    if version != XLA:
        no_races()


def test_all_decodes_at_once_leave_the_chunks_alone():
    random = np.random.default_rng(0)
    inputs = hard_inputs(random, 3, 8, 5)
    before = dirty_states(random, 3, 8, 5)

    outputs, after = jax.jit(all_decodes)(inputs, before, 1, SEQUENCES)

    want_outputs, want_after = recurrence(inputs, before, 2)
    np.testing.assert_allclose(outputs, want_outputs[:6], atol=2e-5, equal_nan=False)
    np.testing.assert_allclose(after, want_after, atol=2e-5)  # the last chunk's request slot still holds NaN


@pytest.mark.parametrize("size", [1, 5, 16])
def test_solving_by_halves_is_accurate_when_keys_nearly_repeat(size):
    random = np.random.default_rng(0)
    lower = random.uniform(0.95, 1, (2, size, size))
    right = random.standard_normal((2, size, 3))
    want = np.linalg.solve(np.eye(size) + np.tril(lower, -1), right)
    np.testing.assert_allclose(jax.jit(solve_by_halves)(lower, right), want, atol=2e-6)


@pytest.mark.parametrize(("version", "floor"), [(XLA, -5.0), (XLA, None), INTERPRETED(None)])
def test_delta_inputs_match_their_definition(version, floor, no_races):
    random = np.random.default_rng(0)
    heads = 1 if version != XLA else 2
    width = 128
    qkv = random.standard_normal((TOKENS, 3, heads, width), np.float32)
    forget = 8 * random.standard_normal((TOKENS, heads, width), np.float32)
    beta = random.standard_normal((TOKENS, heads), np.float32)
    taps = random.standard_normal((3, 2, heads * width, 1, 4), np.float32)
    bias, log_rate = (random.standard_normal((2, size), np.float32) for size in (heads * width, heads))
    before = dirty_states(random, 3, 3, heads, width).astype(jnp.bfloat16)
    projections = DeltaProjections(tuple(qkv.reshape(TOKENS, 3, -1).swapaxes(0, 1)), forget.reshape(TOKENS, -1), beta)

    run = jax.jit(partial(delta_inputs, floor=floor, version=version))
    inputs, after = run(projections, DeltaWeights(tuple(taps), bias, log_rate), before, 1, SEQUENCES)

    want_after = before.astype(float)
    convolved = []
    for first, count, length, request_slot in zip(FIRST[:5], QUERIES, LENGTH, REQUEST_SLOTS, strict=False):
        rows = np.concatenate([before[1, request_slot], qkv[first : first + count].astype(jnp.bfloat16)]).astype(float)
        rows[: max(3 - (length - count), 0)] = 0
        want_after[1, request_slot] = rows[-3:]
        windows = np.lib.stride_tricks.sliding_window_view(rows, 4, axis=0)  # [tokens, 3, heads, width, taps]
        convolved.extend((windows * taps[:, 1].reshape(3, heads, width, 4)).sum(-1))
    q, k, v = np.swapaxes(convolved / (1 + np.exp(-np.array(convolved))), 0, 1)
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    z = forget.astype(float) + bias[1].reshape(heads, width)
    rate = np.exp(log_rate[1])[:, None]
    log_decay = -rate * np.logaddexp(0, z) if floor is None else floor / (1 + np.exp(-rate * z))
    wanted = q / np.sqrt(width), k, v, log_decay, 1 / (1 + np.exp(-beta[:, :, None]))
    for got, want in zip(inputs, wanted, strict=True):
        np.testing.assert_allclose(got[: len(q)], want[: len(q)], rtol=1e-5, atol=2e-6, equal_nan=False)
    np.testing.assert_array_equal(np.asarray(after, float), want_after)
    if version != XLA:
        no_races()


@pytest.mark.gpu_compile
@pytest.mark.parametrize(
    "make", [partial(delta_trial, chunk=100), partial(inputs_trial, chunk=30)], ids=["rule", "inputs"]
)
def test_kimi_k3s_prefill_compiles_without_spills(make, spilled_bytes):
    trial = make(sequences=2, heads=12)
    compile_for_h100(partial(trial.function, version=MOSAIC), *trial.arguments)
    assert spilled_bytes() == [0]


def test_recent_rows_reach_back_into_earlier_steps():
    random = np.random.default_rng(0)
    x = random.standard_normal((TOKENS, 2), np.float32)
    before = dirty_states(random, 3, 2)

    window, after = jax.jit(recent_rows)(x, before, 1, SEQUENCES)

    want = before.copy()
    for first, count, length, request_slot in zip(FIRST[:5], QUERIES, LENGTH, REQUEST_SLOTS, strict=False):
        rows = np.concatenate([before[1, request_slot], x[first : first + count]])
        rows[: max(3 - (length - count), 0)] = 0
        for tap, got in enumerate(window):
            np.testing.assert_array_equal(got[first : first + count], rows[tap : tap + count])
        want[1, request_slot] = rows[-3:]
    np.testing.assert_array_equal(after, want)
