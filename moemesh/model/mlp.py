"""The gated feed-forward layer, and its activation functions."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.model.batch import Site
from moemesh.model.config import Config
from moemesh.model.layers import Linear, project
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import Axis

type Activation = Callable[[Array, Array], Array]  # of the gate and up projections


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


def clamped_swiglu(gate: Array, up: Array, limit: float) -> Array:
    return swiglu(jnp.minimum(gate, limit), jnp.clip(up, -limit, limit))


def situ(gate: Array, up: Array, gate_cap: float, up_cap: float) -> Array:
    """Kimi-K3's SwiGLU with soft caps."""
    return gate_cap * jnp.tanh(gate / gate_cap) * jax.nn.sigmoid(gate) * up_cap * jnp.tanh(up / up_cap)


def read_activation(config: Config) -> Activation:
    if config.choice("hidden_act", among=["silu", "swish", "situ"], default="silu") == "situ":
        caps = config.positive("activation_situ_beta"), config.positive("activation_situ_linear_beta")
        return partial(situ, gate_cap=caps[0], up_cap=caps[1])
    return partial(clamped_swiglu, limit=config.positive("swiglu_limit")) if config.has("swiglu_limit") else swiglu


class FeedForward(nnx.Module):
    def __init__(self, scope: Scope, config: Config, width: int | None = None, *, bias: bool = False) -> None:
        hidden = Axis("hidden", config.integer("hidden_size"))
        quantization = scope.target.quantization
        # Shards hold whole blocks of scales, and whole words of eight packed weights.
        unit = math.lcm(8, *quantization.block) if quantization and scope.target.mesh.tp > 1 else 1
        inner = Axis("ffn", width or config.integer("intermediate_size"), unit)
        self.gate_proj = Linear(scope / "gate_proj", inner, hidden, bias=bias)
        self.up_proj = Linear(scope / "up_proj", inner, hidden, bias=bias)
        self.down_proj = Linear(scope / "down_proj", hidden, inner, bias=bias)
        self.activation = read_activation(config)
        self.scope = scope

    def __call__(self, x: Array, site: Site) -> Array:
        return self.down_proj(self.activation(*project(x, site, self.gate_proj, self.up_proj)), site)
