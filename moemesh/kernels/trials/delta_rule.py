"""Trials of the delta rule, and of the making of its inputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moemesh.kernels.convolution import Filters, Part, commit_rows, convolve
from moemesh.kernels.delta_rule import (
    DeltaInputs,
    DeltaLog,
    DeltaProjections,
    DeltaWeights,
    commit_states,
    delta_inputs,
    delta_rule,
)
from moemesh.kernels.runs import Logged, find_runs, join_runs
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.trials.trial import LAYER, LAYERS, Lengths, Trial, make_sequences, noise
from moemesh.type_aliases import PyTree

TAPS = 4
RUN = 4  # entries
KEY_WIDTH = 128  # of Gated DeltaNet and Mamba-2


def trials(scale: int) -> Iterator[Trial]:
    heads = min(2 * scale, 12)  # as one of eight devices has in Kimi-K3
    chunk = 48 + 7 * scale**2  # three tiles or more, and a part of one
    yield delta_trial(sequences=2 * scale, heads=heads)
    yield delta_trial(sequences=1, heads=heads, chunk=chunk)
    yield inputs_trial(sequences=2, heads=heads, chunk=11 * scale)

    yield grouped_trial("gated deltanet", sequences=2 * scale, groups=scale, group_size=2, chunk=0)
    yield grouped_trial("gated deltanet", sequences=1, groups=scale, group_size=2, chunk=chunk)
    yield grouped_trial("mamba", sequences=2 * scale, groups=scale, group_size=4, chunk=0)
    yield grouped_trial("mamba", sequences=1, groups=scale, group_size=4, chunk=chunk)
    yield convolution_trial(sequences=2, groups=scale, value_width=256, chunk=11 * scale)

    entries = 2 * RUN * scale + 1  # the last is a lone decode
    yield with_runs(delta_trial(entries, heads))
    yield with_runs(inputs_trial(entries, heads, chunk=6))
    yield with_runs(grouped_trial("mamba", entries, groups=scale, group_size=2, chunk=19))
    yield with_runs(convolution_trial(entries, groups=scale, value_width=256, chunk=6))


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


def grouped_trial(layer: str, sequences: int, groups: int, group_size: int, chunk: int) -> Trial:
    """The same for a `layer` that is "gated deltanet" or "mamba": heads share q and k, and each has one decay."""
    is_mamba = layer == "mamba"
    value_width = 64 if is_mamba else 128
    lengths = _lengths(sequences, chunk)
    tokens = sequences + chunk
    heads = groups * group_size

    q, k = noise((2, tokens, groups, KEY_WIDTH), np.float32) / 8
    v = noise((tokens, heads, value_width), np.float32)
    decay, beta = np.abs(noise((2, tokens, heads, 1), np.float32)) / 8
    states = noise((LAYERS, len(lengths), heads, KEY_WIDTH, value_width), np.float32)
    arguments = (DeltaInputs._make([q, k, v, -decay, beta]), states, LAYER, make_sequences(lengths))
    bytes_moved = states.nbytes + 2 * q.nbytes + 2 * v.nbytes
    case = f"{layer}, {'prefill' if chunk else 'decode'}"
    return Trial("delta_rule", case, partial(delta_rule, corrects=not is_mamba), arguments, bytes_moved, updates=1)


def convolution_trial(sequences: int, groups: int, value_width: int, chunk: int) -> Trial:
    """`value_width` is that of a whole group. It has Gated DeltaNet's normalisation and Mamba-2's bias."""
    lengths = _lengths(sequences, chunk)
    parts = (Part(KEY_WIDTH, length=0.5), Part(KEY_WIDTH, length=1.0), Part(value_width))
    channels = groups * sum(part.width for part in parts)
    x = noise((sequences + chunk, channels), jnp.bfloat16).astype(np.float32)  # XLA may skip a rounding
    filters = Filters._make([noise((LAYERS, channels, 1, TAPS), np.float32), noise((LAYERS, channels), np.float32)])
    histories = noise((LAYERS, len(lengths), TAPS - 1, channels), jnp.bfloat16)
    arguments = (x, filters, histories, LAYER, make_sequences(lengths))
    return Trial("delta_rule", "convolution", partial(convolve, parts=parts), arguments, 2 * x.nbytes, updates=2)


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


def with_runs(trial: Trial, length: int = RUN) -> Trial:
    """Joins the decodes of any trial above into runs of this length, and then commits a part of each."""
    *inputs, first_state, _, sequences = trial.arguments
    entry = np.arange(len(sequences.seq_lens))
    first = np.where(entry < sequences.decode_count, entry - entry % length, entry)  # of each entry's run
    sequences = sequences._replace(request_slots=sequences.request_slots[first])
    kept = (1 + (length - 2 + entry // length) % length).astype(np.int32)

    if isinstance(inputs[0], DeltaInputs):
        rows: PyTree = DeltaLog(*inputs[0][1:])
        commit: PyTree = partial(commit_states, **getattr(trial.function, "keywords", {}))
    else:
        rows = first_state[0, :, 0]
        commit = commit_rows

    def run_and_commit(*arguments: PyTree, version: KernelVersion) -> tuple[PyTree, Array]:
        *inputs, state, layer, sequences, kept = arguments
        joined = join_runs(sequences)
        log = jax.tree.map(lambda array: jnp.zeros((LAYERS, len(kept), *array.shape[1:]), array.dtype), rows)
        outputs, logged = trial.function(*inputs, Logged(state, log, joined), layer, sequences, version=version)
        return outputs, commit(logged.array, logged.log, find_runs(joined), kept, version=version)

    arguments = (*inputs, first_state, LAYER, sequences, kept)
    return replace(trial, case=f"{trial.case}, with runs", function=run_and_commit, arguments=arguments, bytes_moved=0)


def _lengths(decodes: int, chunk: int) -> Lengths:
    lengths = [(1, 1 + index) for index in range(decodes)]
    if chunk:
        lengths.append((chunk, chunk + 5))
    return lengths
