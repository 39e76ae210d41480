"""GLM's residual stream: several streams side by side, joined by manifold-constrained hyper-connections (mHC)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.precision import einsum
from moemesh.kernels.residual import Norm, rms_normalize, sinkhorn
from moemesh.kernels.selection import KernelVersion
from moemesh.model.batch import LayerContext
from moemesh.model.config import Config
from moemesh.model.residual import ResidualStream, Sublayer, Write
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import Axis


class _Connections(NamedTuple):
    """The weights that join one block to the streams."""

    read: Array  # [tokens, streams]: of each stream in the block's input
    write: Array  # [tokens, streams]: of the block's output in each stream
    mix: Array  # [tokens, from stream, to stream]; doubly stochastic


class HyperConnections(ResidualStream[Array]):
    """The state [tokens, streams, hidden] is read, written and mixed with weights that it sets itself."""

    def __init__(self, body: Scope, config: Config) -> None:
        layers = body.in_layers(config.layers)
        self.streams = config.integer("hc_mult", default=4, high=64)
        self.halves = nnx.List([_StreamWeights(layers, name, config, self.streams) for name in ("hc_attn", "hc_ffn")])

    def start(self, embeddings: Array, version: KernelVersion) -> Array:
        return embeddings[:, None].repeat(self.streams, axis=1)  # [tokens, streams, hidden]

    def read(
        self, state: Array, sublayer: Sublayer, norm: Norm, context: LayerContext, version: KernelVersion
    ) -> tuple[Array, Write[Array]]:
        connections = self.halves[sublayer.value](state, context, version)

        mixed: Array | int = 0  # [tokens, streams, hidden]
        for source in range(self.streams):
            mixed += connections.mix[:, source, :, None] * state[:, source, None]

        x = (connections.read[:, :, None] * state).sum(1)  # [tokens, hidden]
        x = norm(x, context.layer)
        return x, lambda output: mixed + connections.write[:, :, None] * output[:, None]

    def finish(self, state: Array, norm: Norm, context: LayerContext, version: KernelVersion) -> Array:
        return norm(state.mean(1), context.layer)  # [tokens, hidden]


class _StreamWeights(nnx.Module):
    """Computes a block's `_Connections` from the streams themselves."""

    def __init__(self, scope: Scope, name: str, config: Config, streams: int) -> None:
        outputs = Axis("stream_weights", (2 + streams) * streams)
        inputs = Axis("all_streams", streams * config.integer("hidden_size"))
        self.projection = scope.weight(f"{name}_fn", outputs, inputs, dtype=jnp.float32)
        self.base = scope.weight(f"{name}_base", outputs, dtype=jnp.float32, published=jnp.float32)
        self.gains = scope.weight(f"{name}_scale", Axis("uses", 3), dtype=jnp.float32, published=jnp.float32, fill=1.0)
        self.norm_epsilon = config.positive("rms_norm_eps")
        self.epsilon = config.number("hc_eps", default=1e-6)
        self.rounds = config.integer("hc_sinkhorn_iters", default=20, high=1000)

    def __call__(self, state: Array, context: LayerContext, version: KernelVersion) -> _Connections:
        tokens, streams, _ = state.shape
        outputs = (2 + streams) * streams  # the logits to read, then those to write, then those to mix
        flat = rms_normalize(state.reshape(tokens, -1), self.norm_epsilon)  # [tokens, streams * hidden]

        gain_of_use = self.gains[context.layer]  # [3]
        use_of_output = jnp.minimum(jnp.arange(outputs) // streams, 2)  # [outputs]
        gains = gain_of_use[use_of_output]  # [outputs]
        projected = einsum("ti,oi->to", flat, self.projection[context.layer], jnp.float32)  # [tokens, outputs]
        logits = gains * projected + self.base[context.layer]
        read_logits, write_logits, mix_logits = jnp.split(logits, [streams, 2 * streams], axis=1)

        mix = jax.nn.softmax(mix_logits.reshape(tokens, streams, streams)) + self.epsilon
        mix = sinkhorn(mix, self.rounds, self.epsilon, version=version)
        read = jax.nn.sigmoid(read_logits) + self.epsilon
        write = 2 * jax.nn.sigmoid(write_logits)
        return _Connections(read, write, mix)
