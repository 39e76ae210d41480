"""`delta_rule`, which every recurrent layer calls, and `delta_inputs`, which makes its inputs for KDA.

A sequence has a state of fixed size, S [key, value] for each head. Each token changes it, and then reads it:

    S = exp(log_decay)[:, None] * S;    S += beta * outer(k, v - k @ S);    output = q @ S

KDA has a decay for each row of S, and Gated DeltaNet one for all. Mamba-2 has one too, and leaves out the correction
`- k @ S`; it calls q, k, v and beta C, B, x and dt.
"""

from functools import partial

from jax import Array, lax

from moemesh.kernels import native, usage
from moemesh.kernels.delta_rule import inputs_xla, x86, xla
from moemesh.kernels.delta_rule.base import DeltaInputs, DeltaProjections, DeltaWeights
from moemesh.kernels.selection import DIFFERENTIABLE, MOSAIC_VERSIONS, XLA, KernelVersion
from moemesh.kernels.sequences import Sequences


def delta_inputs(
    projections: DeltaProjections,
    weights: DeltaWeights,
    histories: Array,
    layer: Array | int,
    sequences: Sequences,
    *,
    floor: float | None,
    version: KernelVersion = XLA,
) -> tuple[DeltaInputs, Array]:
    """Applies the short convolutions, the normalisations and the gates to a KDA layer's projections.

    Args:
        histories: [layers, request_slots, taps - 1, 3, heads, width], each sequence's latest rows of `qkv`.
        floor: the lowest log decay, if the model has one.

    Returns:
        The rule's inputs, whose rows of padding may hold anything; and the histories after this batch.
    """
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.delta_rule import inputs_gpu

        if inputs_gpu.supports(histories):
            usage.record("delta_rule", version)
            return inputs_gpu.delta_inputs(projections, weights, histories, layer, sequences, floor, version)

    return inputs_xla.delta_inputs(projections, weights, histories, layer, sequences, floor, version)


def delta_rule(
    inputs: DeltaInputs,
    states: Array,
    layer: Array | int,
    sequences: Sequences,
    *,
    corrects: bool = True,
    version: KernelVersion = XLA,
) -> tuple[Array, Array]:
    """The outputs [tokens, heads, value], and `states` [layers, request_slots, heads, key, value] after this batch.

    The outputs of padding are zeros, whatever its inputs are.

    Args:
        corrects: whether a token's value is corrected by what the state holds for its key already.
    """
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.delta_rule import gpu

        if gpu.supports(states):
            usage.record("delta_rule", version)
            return gpu.delta_rule(inputs, states, layer, sequences, corrects, version)
    elif version in native.VERSIONS and x86.supports(states):
        usage.record("delta_rule", version)
        return x86.delta_rule(inputs, states, layer, sequences, corrects)

    usage.record("delta_rule", XLA)
    if version == DIFFERENTIABLE:
        return xla.whole_sequence(inputs, states, layer, corrects), states
    return lax.platform_dependent(
        cpu=partial(xla.by_tokens, inputs, states, layer, sequences, corrects),
        default=partial(xla.by_tiles, inputs, states, layer, sequences, corrects),
    )
