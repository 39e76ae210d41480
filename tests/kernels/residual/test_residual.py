"""The reads of the residual stream, against their definitions in float64."""

from functools import partial

import jax
import numpy as np
import pytest

from moemesh.kernels.residual import Depth, Norm, add_and_normalize, attend_over_depth, sinkhorn
from moemesh.kernels.selection import MOSAIC, MOSAIC_INTERPRETED, XLA
from moemesh.kernels.trials.residual import add_trial, depth_trial, sinkhorn_trial
from tests.kernels.test_gpu_programs import compile_for_h100
from tests.support import needs_wgmma_interpreter

TOKENS = 3
HIDDEN = 256
EPSILON = 0.01
each_version = pytest.mark.parametrize(
    "version", [XLA, pytest.param(MOSAIC_INTERPRETED, marks=needs_wgmma_interpreter)]
)


def normalized(x):
    return x / np.sqrt(np.mean(np.square(x, dtype=float), -1, keepdims=True) + EPSILON)


@each_version
def test_add_and_normalize(version):
    stream, update, gains = np.random.default_rng(0).standard_normal((3, TOKENS, HIDDEN), np.float32)

    @jax.jit
    def run(stream, update, gains, layer):
        return add_and_normalize(stream, update, Norm(gains, EPSILON), layer, scale=0.25, version=version)

    total, x = run(stream, update, gains, 2)
    np.testing.assert_array_equal(total, stream + update / 4)
    np.testing.assert_allclose(x, normalized(stream + update / 4) * gains[2], atol=2e-6)


@each_version
def test_attention_over_depth_sees_the_finished_entries_and_the_latest(version):
    random = np.random.default_rng(0)
    entries = random.standard_normal((6, TOKENS, HIDDEN), np.float32)
    latest, queries, key_gains, gains = random.standard_normal((4, 3, HIDDEN), np.float32)
    queries = queries[:, None] / 16

    def find_depth(layer):
        return Depth(2 * layer, layer > 0)

    @jax.jit
    def run(entries, latest, queries, key_gains, gains, layer):
        norms = Norm(key_gains, EPSILON), Norm(gains, EPSILON)
        return attend_over_depth(entries, latest, queries, *norms, layer, find_depth=find_depth, version=version)

    for layer in (0, 2):
        x, after = run(entries, latest, queries, key_gains, gains, layer)
        seen = np.stack([*entries[: 2 * layer], latest])
        shares = np.exp((normalized(seen) * key_gains[layer] * queries[layer]).sum(-1, keepdims=True))
        np.testing.assert_allclose(x, normalized((shares * seen).sum(0) / shares.sum(0)) * gains[layer], atol=1e-5)
    np.testing.assert_array_equal(after[:5], seen)


@each_version
def test_sinkhorn(version):
    matrices = np.random.default_rng(0).exponential(size=(TOKENS, 3, 3))
    got = jax.jit(partial(sinkhorn, rounds=3, epsilon=EPSILON, version=version))(matrices)
    for axis in (1, 2, 1, 2, 1):
        matrices = matrices / (matrices.sum(axis, keepdims=True) + EPSILON)
    np.testing.assert_allclose(got, matrices, atol=1e-6)


@pytest.mark.gpu_compile
def test_real_widths_compile_without_spills(spilled_bytes):
    for trial in (add_trial(8, 7168), depth_trial(8, 8192), sinkhorn_trial(8)):
        compile_for_h100(partial(trial.function, version=MOSAIC), *trial.arguments)
    assert spilled_bytes() == [0, 0, 0]
