"""Trials of the delta rule, and of the making of its inputs."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np

from moemesh.kernels.delta_rule import DeltaInputs, DeltaProjections, DeltaWeights, delta_inputs, delta_rule
from moemesh.kernels.trials.trial import LAYER, LAYERS, Lengths, Trial, make_sequences, noise

TAPS = 4


def trials(scale: int) -> Iterator[Trial]:
    heads = min(2 * scale, 12)  # as one of eight devices has in Kimi-K3
    chunk = 48 + 7 * scale**2  # three tiles or more, and a part of one
    yield delta_trial(sequences=2 * scale, heads=heads)
    yield delta_trial(sequences=1, heads=heads, chunk=chunk)
    yield inputs_trial(sequences=2, heads=heads, chunk=11 * scale)


def delta_trial(sequences: int, heads: int, width: int = 128, chunk: int = 0) -> Trial:
    """The batch has `sequences` decodes, and then a chunk of `chunk` tokens, if that is not 0."""
    lengths = _lengths(sequences, chunk)
    q, k, v, decay = noise((4, sequences + chunk, heads, width), np.float32) / 8
    inputs = DeltaInputs(q, k, v, -np.abs(decay), np.abs(decay[..., :1]))
    states = noise((LAYERS, len(lengths), heads, width, width), np.float32)
    arguments = (inputs, states, LAYER, make_sequences(lengths))
    bytes_moved = states.nbytes + 5 * q.nbytes
    case = "prefill" if chunk else "decode"
    return Trial("delta_rule", case, delta_rule, arguments, bytes_moved, updates=1)


def inputs_trial(sequences: int, heads: int, chunk: int, width: int = 128) -> Trial:
    """For the same kind of batch as `delta_trial`."""
    lengths = _lengths(sequences, chunk)
    tokens = sequences + chunk
    # Rounded already, since XLA may skip a rounding.
    *qkv, forget = noise((4, tokens, heads * width), jnp.bfloat16).astype(np.float32)
    beta = noise((tokens, heads), np.float32)
    projections = DeltaProjections._make([tuple(qkv), forget, beta])

    convolutions = tuple(noise((3, LAYERS, heads * width, 1, TAPS), np.float32))
    forget_bias = noise((LAYERS, heads * width), np.float32)
    log_rate = noise((LAYERS, heads), np.float32)
    weights = DeltaWeights._make([convolutions, forget_bias, log_rate])

    histories = noise((LAYERS, len(lengths), TAPS - 1, 3, heads, width), jnp.bfloat16)
    arguments = (projections, weights, histories, LAYER, make_sequences(lengths))
    return Trial("delta_rule", "inputs", partial(delta_inputs, floor=-5.0), arguments, 8 * forget.nbytes, updates=2)


def _lengths(decodes: int, chunk: int) -> Lengths:
    lengths = [(1, 1 + index) for index in range(decodes)]
    if chunk:
        lengths.append((chunk, chunk + 5))
    return lengths
