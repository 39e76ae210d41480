"""`delta_rule`, which every recurrent layer calls, and `delta_inputs`, which makes its inputs for KDA.

A sequence has a state of fixed size, S [key, value] for each head. Each token changes it, and then reads it:

    S = exp(log_decay)[:, None] * S;    S += beta * outer(k, v - k @ S);    output = q @ S

KDA has a decay for each row of S, and Gated DeltaNet one for all. Mamba-2 has one too, and leaves out the correction
`- k @ S`; it calls q, k, v and beta C, B, x and dt.
"""

from functools import partial

from jax import Array, lax

from moemesh.kernels import native, usage
from moemesh.kernels.delta_rule import commit_xla, inputs_xla, x86, xla
from moemesh.kernels.delta_rule.base import DeltaInputs, DeltaLog, DeltaProjections, DeltaWeights
from moemesh.kernels.runs import Runs, State, kept_entries, repack, unpack, write_log
from moemesh.kernels.selection import DIFFERENTIABLE, MOSAIC_VERSIONS, XLA, KernelVersion
from moemesh.kernels.sequences import Sequences


def delta_inputs[S: State](
    projections: DeltaProjections,
    weights: DeltaWeights,
    histories: S,
    layer: Array | int,
    sequences: Sequences,
    *,
    floor: float | None,
    version: KernelVersion = XLA,
) -> tuple[DeltaInputs, S]:
    """Applies the short convolutions, the normalisations and the gates to a KDA layer's projections.

    Args:
        histories: [layers, request_slots, taps - 1, 3, heads, width], each sequence's latest rows of `qkv`.
        floor: the lowest log decay, if the model has one.

    Returns:
        The rule's inputs, whose rows of padding may hold anything; and the histories after this batch.
    """
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.delta_rule import inputs_gpu

        array, _, _ = unpack(histories, sequences)
        if inputs_gpu.supports(array):
            usage.record("delta_rule", version)
            return inputs_gpu.delta_inputs(projections, weights, histories, layer, sequences, floor, version)

    return inputs_xla.delta_inputs(projections, weights, histories, layer, sequences, floor, version)


def delta_rule[S: State](
    inputs: DeltaInputs,
    states: S,
    layer: Array | int,
    sequences: Sequences,
    *,
    corrects: bool = True,
    version: KernelVersion = XLA,
) -> tuple[Array, S]:
    """The outputs [tokens, heads, value], and `states` [layers, request_slots, heads, key, value] after this batch.

    The outputs of padding are zeros, whatever its inputs are. If the states are `Logged`, the log is a `DeltaLog`.

    Args:
        corrects: whether a token's value is corrected by what the state holds for its key already.
    """
    array, log, sequences = unpack(states, sequences)
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.delta_rule import gpu

        if gpu.supports(array):
            usage.record("delta_rule", version)
            outputs, array, log = gpu.delta_rule(inputs, array, log, layer, sequences, corrects, version)
            return outputs, repack(states, array, log)

    arguments = (inputs, array, layer, sequences, corrects, log is not None)
    if version in native.VERSIONS and x86.supports(array):
        usage.record("delta_rule", version)
        outputs, array = x86.delta_rule(*arguments)
    elif version == DIFFERENTIABLE:
        usage.record("delta_rule", XLA)
        outputs = xla.whole_sequence(inputs, array, layer, corrects)
    else:
        usage.record("delta_rule", XLA)
        outputs, array = lax.platform_dependent(
            cpu=partial(xla.by_tokens, *arguments), default=partial(xla.by_tiles, *arguments)
        )
    return outputs, repack(states, array, write_log(log, layer, DeltaLog(*inputs[1:])))


def commit_states(
    states: Array,
    log: DeltaLog[Array],
    runs: Runs[Array],
    kept: Array,
    *,
    corrects: bool = True,
    version: KernelVersion = XLA,
) -> Array:
    """The states of all the layers after each run's kept entries, which go through the same arithmetic as decodes.

    Args:
        kept: int32 [entries], with each run's count at its first entry.
    """
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.delta_rule import commit_gpu, gpu

        if gpu.supports(states):
            usage.record("delta_rule", version)
            return commit_gpu.commit_states(states, log, runs, kept, corrects, version)

    arguments = (states, log, runs, kept_entries(runs, kept), corrects)
    if version in native.VERSIONS and x86.supports(states):
        usage.record("delta_rule", version)
        return x86.commit_states(*arguments)
    usage.record("delta_rule", XLA)
    return lax.platform_dependent(
        cpu=partial(commit_xla.commit_each_layer, *arguments), default=partial(commit_xla.commit_all_layers, *arguments)
    )
