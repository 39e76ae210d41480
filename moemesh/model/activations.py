"""The activation functions of gated MLPs and experts."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from moemesh.model.config import Config

type Activation = Callable[[Array, Array], Array]  # takes the gate and up projections, each [tokens, intermediate]


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


def clamped_swiglu(gate: Array, up: Array, limit: float) -> Array:
    """SwiGLU with hard limits: an upper one for the gate, and both for the up projection."""
    gate = jnp.minimum(gate, limit)
    up = jnp.clip(up, -limit, limit)
    return swiglu(gate, up)


def situ(gate: Array, up: Array, gate_cap: float, up_cap: float) -> Array:
    """Kimi-K3's SwiGLU with soft caps."""
    capped_silu = gate_cap * jnp.tanh(gate / gate_cap) * jax.nn.sigmoid(gate)
    return capped_silu * up_cap * jnp.tanh(up / up_cap)


def read_activation(config: Config) -> Activation:
    """The function that a config's `hidden_act` and its limits describe."""
    name = config.choice("hidden_act", among=["silu", "swish", "situ"], default="silu")
    if name == "situ":
        gate_cap = config.positive("activation_situ_beta")
        up_cap = config.positive("activation_situ_linear_beta")
        return partial(situ, gate_cap=gate_cap, up_cap=up_cap)
    if config.has("swiglu_limit"):
        return partial(clamped_swiglu, limit=config.positive("swiglu_limit"))
    return swiglu
