"""The functions that a KDA layer calls: `delta_inputs`, and then `delta_rule`.

A sequence has a state of fixed size, S [key, value] for each head. Each token changes it, and then reads it:

    S = exp(log_decay)[:, None] * S;    S += beta * outer(k, v - k @ S);    output = q @ S
"""

from functools import partial

from jax import Array, lax

from moemesh.kernels import usage
from moemesh.kernels.delta_rule import inputs_xla, xla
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
    """Applies the short convolutions, the normalisations and the gates to a layer's projections.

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

    usage.record("delta_rule", XLA)
    return inputs_xla.delta_inputs(projections, weights, histories, layer, sequences, floor)


def delta_rule(
    inputs: DeltaInputs, states: Array, layer: Array | int, sequences: Sequences, *, version: KernelVersion = XLA
) -> tuple[Array, Array]:
    """The outputs [tokens, heads, value], and `states` [layers, request_slots, heads, key, value] after this batch.

    The outputs of padding are zeros, whatever its inputs are.
    """
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.delta_rule import gpu

        if gpu.supports(states):
            usage.record("delta_rule", version)
            return gpu.delta_rule(inputs, states, layer, sequences, version)

    usage.record("delta_rule", XLA)
    if version == DIFFERENTIABLE:
        return xla.whole_sequence(inputs, states, layer), states
    return lax.platform_dependent(
        cpu=partial(xla.by_tokens, inputs, states, layer, sequences),
        default=partial(xla.by_tiles, inputs, states, layer, sequences),
    )
