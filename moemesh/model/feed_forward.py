"""The gated feed-forward layer, and its activation functions."""

from collections.abc import Callable

import jax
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


def read_activation(config: Config) -> Activation:
    config.choice("hidden_act", among=["silu", "swish"], default="silu")
    return swiglu


class FeedForward(nnx.Module):
    def __init__(self, scope: Scope, config: Config, width: int | None = None) -> None:
        hidden = Axis("hidden", config.integer("hidden_size"))
        inner = Axis("ffn", width or config.integer("intermediate_size"))
        self.gate_proj = Linear(scope / "gate_proj", inner, hidden)
        self.up_proj = Linear(scope / "up_proj", inner, hidden)
        self.down_proj = Linear(scope / "down_proj", hidden, inner)
        self.activation = read_activation(config)
        self.scope = scope

    def __call__(self, x: Array, site: Site) -> Array:
        return self.down_proj(self.activation(*project(x, site, self.gate_proj, self.up_proj)), site)
