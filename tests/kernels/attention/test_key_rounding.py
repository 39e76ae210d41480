"""Keys rounded to E4M3 so that their errors cancel in the scores."""

from functools import partial

import jax
import numpy as np
import pytest

from moemesh.kernels.attention import round_keys
from moemesh.kernels.selection import MOSAIC, MOSAIC_INTERPRETED, XLA
from moemesh.kernels.trials.attention import rounding_trial
from tests.kernels.test_gpu_programs import compile_for_h100

LEVELS = np.arange(127, dtype=np.uint8).view("float8_e4m3fn").astype(float)
LEVELS = np.concatenate([-LEVELS[:0:-1], LEVELS])


def nearest(keys):
    return keys.clip(-448, 448).astype("float8_e4m3fn").astype(float)


def by_trying_each_channel(key, queries):
    key = key.clip(-448, 448)
    both = LEVELS[np.searchsorted(LEVELS, key)] + LEVELS[np.searchsorted(LEVELS, key, "right") - 1]
    rounded = nearest(key)
    for _ in range(2):
        options = [rounded, *np.where(np.eye(len(key)), both - rounded, rounded)]
        rounded = min(options, key=lambda option: np.sum((queries @ (option - key)) ** 2))
    return rounded


@pytest.mark.parametrize("version", [XLA, MOSAIC_INTERPRETED])
def test_the_best_two_channels_go_to_their_other_neighbours(version, no_races):
    keys, queries = rounding_trial(tokens=2, kv_heads=2, heads=3, width=64).arguments
    keys[0, 0, :6] = [1e9, -np.inf, 449, 447, 0, -31.5]
    keys[1, 1] /= 2**10  # most are subnormal
    got = np.asarray(jax.jit(partial(round_keys, version=version))(keys, queries))

    for index in np.ndindex(2, 2):
        np.testing.assert_array_equal(got[index], by_trying_each_channel(keys[index], queries[index]))
    assert (got != nearest(keys)).any(-1).all()
    if version != XLA:
        no_races()


def test_other_tokens_scores_gain_if_queries_are_alike():
    random = np.random.default_rng(0)
    sizes = np.where(np.arange(64) < 4, 5, 1)  # a few large channels, as trained models have
    keys = (sizes * random.standard_normal((200, 1, 64))).astype(np.float32)
    queries = (sizes + 0.5 * random.standard_normal((200, 1, 2, 64))).astype(np.float32)

    def error(rounded):
        return np.einsum("qkhd,tkd->qht", queries[100:], (rounded - keys)[:100]).std()

    assert error(np.asarray(jax.jit(round_keys)(keys, queries))) < 0.5 * error(nearest(keys))


@pytest.mark.gpu_compile
@pytest.mark.slow
@pytest.mark.parametrize("width", [128, pytest.param(192, marks=pytest.mark.matrix("kernels"))])
def test_the_kernel_compiles_without_spills(width, spilled_bytes):
    trial = rounding_trial(tokens=16, kv_heads=4, heads=8, width=width)
    compile_for_h100(partial(trial.function, version=MOSAIC), *trial.arguments)
    assert spilled_bytes() == [0]
