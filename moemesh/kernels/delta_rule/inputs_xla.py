"""From a KDA layer's projections to the delta rule's inputs: any version of the convolution, and gates in JAX."""

import jax
import jax.numpy as jnp
from jax import Array

from moemesh.kernels.convolution import Filters, Part, convolve
from moemesh.kernels.delta_rule.base import DeltaInputs, DeltaProjections, DeltaWeights
from moemesh.kernels.runs import State, repack, unpack
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.sequences import Sequences


def delta_inputs[S: State](
    projections: DeltaProjections,
    weights: DeltaWeights,
    state: S,
    layer: Array | int,
    sequences: Sequences,
    floor: float | None,
    version: KernelVersion,
) -> tuple[DeltaInputs, S]:
    """See `api.delta_inputs`."""
    histories, log, _ = unpack(state, sequences)
    heads, width = histories.shape[-2:]
    qkv = jnp.concatenate(projections.qkv, axis=1)  # [tokens, 3 * heads * width]
    taps = jnp.concatenate([stack[layer] for stack in weights.convolutions])  # [3 * heads * width, 1, taps]
    by_channel = repack(state, histories.reshape(*histories.shape[:3], -1), log)
    parts = (Part(width, length=width**-0.5), Part(width, length=1.0), Part(width))
    filters = Filters(taps[None])  # of this layer alone
    (q, k, v), by_channel = convolve(qkv, filters, by_channel, layer, sequences, parts=parts, version=version)

    forget = (projections.forget + weights.forget_bias[layer]).reshape(-1, heads, width)
    rate = jnp.exp(weights.log_rate[layer])[:, None]  # [heads, 1]
    log_decay = -rate * jax.nn.softplus(forget) if floor is None else floor * jax.nn.sigmoid(rate * forget)
    beta = jax.nn.sigmoid(projections.beta)[:, :, None]
    latest, log, _ = unpack(by_channel, sequences)
    return DeltaInputs(q, k, v, log_decay, beta), repack(state, latest.reshape(histories.shape), log)
