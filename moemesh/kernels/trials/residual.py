"""Trials of the reads of the residual stream."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from jax import Array

from moemesh.kernels.residual import OPERATION, Norm, add_and_normalize, attend_over_depth, sinkhorn
from moemesh.kernels.trials.trial import Trial, noise

EPSILON = 1e-5


def trials(scale: int) -> Iterator[Trial]:
    yield add_trial(tokens=4 * scale, hidden=128 * scale)
    yield depth_trial(tokens=2 * scale**2, hidden=min(512 * scale, 7168))
    yield sinkhorn_trial(tokens=4 * scale)


def add_trial(tokens: int, hidden: int) -> Trial:
    def run(stream: Array, update: Array, gains: Array, layer: Array, *, version: str) -> tuple[Array, Array]:
        return add_and_normalize(stream, update, Norm(gains, EPSILON), layer, scale=0.5, version=version)

    stream, update = noise((2, tokens, hidden), np.float32)
    arguments = stream, update, noise((2, hidden), np.float32), np.int32(1)
    return Trial(OPERATION, "residual add and norm", run, arguments, 4 * stream.nbytes)


def depth_trial(tokens: int, hidden: int) -> Trial:
    def run(entries: Array, queries: Array, key_gains: Array, gains: Array, layer: Array, *, version: str) -> Array:
        norms = Norm(key_gains, EPSILON), Norm(gains, EPSILON)
        return attend_over_depth(entries, queries, *norms, layer, count=lambda layer: layer + 7, version=version)

    entries = noise((9, tokens, hidden), np.float32)
    queries, key_gains, gains = noise((3, 2, 1, hidden), np.float32)
    arguments = entries, queries / hidden**0.5, key_gains[:, 0], gains[:, 0], np.int32(1)
    return Trial(OPERATION, "attention over depth", run, arguments, entries.nbytes)


def sinkhorn_trial(tokens: int) -> Trial:
    matrices = np.exp(noise((tokens, 4, 4), np.float32))
    return Trial(OPERATION, "sinkhorn", partial(sinkhorn, rounds=20, epsilon=1e-6), (matrices,), 2 * matrices.nbytes)
