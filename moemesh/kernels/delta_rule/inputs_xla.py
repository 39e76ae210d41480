"""From a KDA layer's projections to the delta rule's inputs: short convolutions, normalisations and gates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import usage
from moemesh.kernels.delta_rule.api import DeltaInputs
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.window import recent_rows

UNIT_EPSILON = 1e-6


class DeltaProjections(NamedTuple):
    """All float32."""

    qkv: tuple[Array, ...]  # three of [tokens, heads * width]
    forget: Array  # [tokens, heads * width]
    beta: Array  # [tokens, heads]


class DeltaWeights(NamedTuple):
    """All float32."""

    convolutions: tuple[Array, ...]  # three of [layers, heads * width, 1, taps]
    forget_bias: Array  # [layers, heads * width]
    log_rate: Array  # [layers, heads]


def delta_inputs(
    projections: DeltaProjections,
    weights: DeltaWeights,
    histories: Array,
    layer: Array | int,
    sequences: Sequences,
    *,
    floor: float | None,
    version: str = XLA,
) -> tuple[DeltaInputs, Array]:
    """The inputs, whose rows of padding may hold anything, and the histories after this batch.

    Args:
        histories: [layers, request_slots, taps - 1, 3, heads, width], each sequence's latest rows of `qkv`.
        floor: the lowest log decay, if the model has one.
    """
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.delta_rule.inputs_gpu import delta_inputs_on_gpu, takes

        if takes(histories):
            usage.record("delta_rule", version)
            return delta_inputs_on_gpu(projections, weights, histories, layer, sequences, floor, version)
    usage.record("delta_rule", XLA)
    heads, width = histories.shape[-2:]
    stacked = jnp.stack([x.reshape(-1, heads, width) for x in projections.qkv], axis=1)  # [tokens, 3, heads, width]
    window, histories = recent_rows(stacked, histories, layer, sequences)
    taps = jnp.stack([stack[layer].reshape(heads, width, -1) for stack in weights.convolutions])
    q, k, v = jnp.unstack(jax.nn.silu(sum(rows * taps[..., i] for i, rows in enumerate(window))), axis=1)

    forget = (projections.forget + weights.forget_bias[layer]).reshape(-1, heads, width)
    rate = jnp.exp(weights.log_rate[layer])[:, None]
    log_decay = -rate * jax.nn.softplus(forget) if floor is None else floor * jax.nn.sigmoid(rate * forget)
    beta = jax.nn.sigmoid(projections.beta)[:, :, None]
    return DeltaInputs(_unit(q) * width**-0.5, _unit(k), v, log_decay, beta), histories


def _unit(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + UNIT_EPSILON)
