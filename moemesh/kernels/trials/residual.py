"""Trials of the reads of the residual stream."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from moemesh.kernels.residual import Depth, Norm, add_and_normalize, attend_over_depth, sinkhorn
from moemesh.kernels.trials.trial import ROUNDING_TOLERANCE, Trial, noise

EPSILON = 1e-5


def trials(scale: int) -> Iterator[Trial]:
    yield add_trial(tokens=4 * scale, hidden=128 * scale)
    yield depth_trial(tokens=2 * scale**2, hidden=min(512 * scale, 7168))
    yield sinkhorn_trial(tokens=4 * scale)


def add_trial(tokens: int, hidden: int) -> Trial:
    def run(stream: Array, update: Array, gains: Array, layer: Array, *, version: str) -> tuple[Array, Array]:
        return add_and_normalize(stream, update, Norm(gains, EPSILON, jnp.bfloat16), layer, scale=0.5, version=version)

    stream, update = noise((2, tokens, hidden), np.float32)
    arguments = stream, update, noise((2, hidden), np.float32), np.int32(1)
    return Trial("residual", "add and norm", run, arguments, 3 * stream.nbytes, tolerance=ROUNDING_TOLERANCE)


def depth_trial(tokens: int, hidden: int) -> Trial:
    def find_depth(layer: Array | int) -> Depth:
        return Depth(layer + 7, layer > 0)

    def run(
        entries: Array, latest: Array, weights: tuple[Array, ...], layer: Array, *, version: str
    ) -> tuple[Array, Array]:
        queries, key_gains, gains = weights
        norms = Norm(key_gains, EPSILON), Norm(gains, EPSILON, jnp.bfloat16)
        return attend_over_depth(entries, latest, queries, *norms, layer, find_depth=find_depth, version=version)

    entries = noise((9, tokens, hidden), np.float32)
    queries, key_gains, gains = noise((3, 2, hidden), np.float32)
    weights = queries[:, None] / hidden**0.5, key_gains, gains
    arguments = entries, noise((tokens, hidden), np.float32), weights, np.int32(1)
    case = "attention over depth"
    return Trial("residual", case, run, arguments, entries.nbytes, tolerance=ROUNDING_TOLERANCE, updates=0)


def sinkhorn_trial(tokens: int) -> Trial:
    matrices = np.exp(noise((tokens, 4, 4), np.float32))
    return Trial("residual", "sinkhorn", partial(sinkhorn, rounds=20, epsilon=1e-6), (matrices,), 2 * matrices.nbytes)
