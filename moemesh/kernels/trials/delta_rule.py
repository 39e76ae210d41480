"""Trials of the delta rule."""

from collections.abc import Iterator

import numpy as np

from moemesh.kernels.delta_rule import DeltaInputs, delta_rule
from moemesh.kernels.trials.trial import Trial, make_sequences, noise


def trials(scale: int) -> Iterator[Trial]:
    yield delta_trial(sequences=2 * scale, heads=3 * scale)


def delta_trial(sequences: int, heads: int, width: int = 128) -> Trial:
    q, k, v, decay = noise((4, sequences, heads, width), np.float32) / 8
    inputs = DeltaInputs(q, k, v, -np.abs(decay), np.abs(decay[..., :1]))
    states = noise((2, sequences, heads, width, width), np.float32)
    arguments = inputs, states, np.int32(1), make_sequences([(1, 1 + number) for number in range(sequences)])
    return Trial("delta_rule", "decode", delta_rule, arguments, states.nbytes, updates=1)
