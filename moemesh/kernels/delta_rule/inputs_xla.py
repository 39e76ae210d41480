"""From a KDA layer's projections to the delta rule's inputs, in plain JAX."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.delta_rule.base import L2_EPSILON, DeltaInputs, DeltaProjections, DeltaWeights
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.window import recent_rows


def delta_inputs(
    projections: DeltaProjections,
    weights: DeltaWeights,
    histories: Array,
    layer: Array | int,
    sequences: Sequences,
    floor: float | None,
) -> tuple[DeltaInputs, Array]:
    """See `api.delta_inputs`."""
    heads, width = histories.shape[-2:]
    qkv = jnp.stack([x.reshape(-1, heads, width) for x in projections.qkv], axis=1)  # [tokens, 3, heads, width]
    window, histories = recent_rows(qkv, histories, layer, sequences)
    filters = [stack[layer].reshape(heads, width, -1) for stack in weights.convolutions]
    taps = jnp.stack(filters)  # [3, heads, width, taps]
    convolved = sum(rows * taps[..., tap] for tap, rows in enumerate(window))
    q, k, v = jnp.unstack(jax.nn.silu(convolved), axis=1)

    forget = (projections.forget + weights.forget_bias[layer]).reshape(-1, heads, width)
    rate = jnp.exp(weights.log_rate[layer])[:, None]  # [heads, 1]
    log_decay = -rate * jax.nn.softplus(forget) if floor is None else floor * jax.nn.sigmoid(rate * forget)
    beta = jax.nn.sigmoid(projections.beta)[:, :, None]

    q = _l2_normalize(q) * width**-0.5
    k = _l2_normalize(k)
    return DeltaInputs(q, k, v, log_decay, beta), histories


def _l2_normalize(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + L2_EPSILON)
