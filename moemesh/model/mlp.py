"""The dense feed-forward: a gated MLP. An MoE's shared expert is one too."""

import math

from jax import Array

from moemesh.model.activations import read_activation
from moemesh.model.batch import LayerContext
from moemesh.model.blocks import FeedForward, FeedForwardOutput
from moemesh.model.config import Config
from moemesh.model.layers import Linear, project
from moemesh.model.weights import Scope, Target
from moemesh.sharding.mesh import Axis


class MLP(FeedForward):
    """`intermediate_size` is the config's, unless it is given."""

    def __init__(
        self, scope: Scope, config: Config, intermediate_size: int | None = None, *, bias: bool = False
    ) -> None:
        hidden = Axis("hidden", config.integer("hidden_size"))
        if intermediate_size is None:
            intermediate_size = config.integer("intermediate_size")
        intermediate = Axis("ffn", intermediate_size, _shard_unit(scope.target))

        self.gate_proj = Linear(scope / "gate_proj", intermediate, hidden, bias=bias)
        self.up_proj = Linear(scope / "up_proj", intermediate, hidden, bias=bias)
        self.down_proj = Linear(scope / "down_proj", hidden, intermediate, bias=bias)
        self.activation = read_activation(config)
        self.scope = scope

    def __call__(self, x: Array, context: LayerContext) -> FeedForwardOutput:
        gate, up = project(x, context, self.gate_proj, self.up_proj)  # each [tokens, intermediate]
        activated = self.activation(gate, up)  # [tokens, intermediate]
        hidden = self.down_proj(activated, context)  # [tokens, hidden]
        return FeedForwardOutput(hidden)


def _shard_unit(target: Target) -> int:
    """A shard of a quantised matrix holds whole blocks of scales, and whole words of eight packed weights."""
    if target.quantization is None or target.mesh.tp == 1:
        return 1
    return math.lcm(8, *target.quantization.block)
