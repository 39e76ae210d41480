"""How each half of a layer reads what the layers before it made, and adds its own result."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from moemesh.kernels.precision import einsum
from moemesh.kernels.residual import (
    Depth,
    FindDepth,
    Norm,
    add_and_normalize,
    attend_over_depth,
    rms_normalize,
    sinkhorn,
)
from moemesh.kernels.selection import MOSAIC_VERSIONS
from moemesh.model.batch import Site
from moemesh.model.config import Config
from moemesh.model.layers import RMSNorm
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import Axis

MIXER = 0
FEED_FORWARD = 1

type Write[State] = Callable[[Array], State]  # from the half's output [tokens, hidden] to the next state
type Sum = tuple[Array, Array | None]  # a sum [tokens, hidden], and an output that is still to be added
type Blocks = tuple[Array, Array]  # the finished entries [entries, tokens, hidden], and the latest [tokens, hidden]


class ResidualStream[State](nnx.Module):
    """A kind of residual stream. `version` is that of the kernels that read it."""

    def start(self, embeddings: Array, version: str) -> State:
        raise NotImplementedError

    def read(self, state: State, half: int, norm: Norm, site: Site, version: str) -> tuple[Array, Write[State]]:
        """The half's input [tokens, hidden] after `norm`, and the function that takes its output."""
        raise NotImplementedError

    def finish(self, state: State, norm: Norm, site: Site, version: str) -> Array:
        """The final hidden states, after `norm`."""
        raise NotImplementedError


class Residual(ResidualStream[Sum]):
    """The usual stream, to which every output is added. A GPU kernel adds each as it makes the next input."""

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = scale

    def start(self, embeddings: Array, version: str) -> Sum:
        return embeddings, jnp.zeros_like(embeddings) if version in MOSAIC_VERSIONS else None

    def read(self, state: Sum, half: int, norm: Norm, site: Site, version: str) -> tuple[Array, Write[Sum]]:
        total, output = state
        if output is None:
            return norm(total, site.layer), lambda y: (total + self.scale * y, None)
        total, x = add_and_normalize(total, output, norm, site.layer, scale=self.scale, version=version)
        return x, lambda y: (total, y)

    def finish(self, state: Sum, norm: Norm, site: Site, version: str) -> Array:
        return self.read(state, MIXER, norm, site, version)[0]


class AttentionResidual(ResidualStream[Blocks]):
    """Kimi-K3's. It attends to the embedding, and to the sum of the outputs of each block of layers so far."""

    def __init__(self, body: Scope, config: Config) -> None:
        layers = body.in_layers(config.layers)
        self.readers = nnx.List([_DepthAttention(layers, name, config) for name in ("self_attention", "mlp")])
        self.last_reader = _DepthAttention(body, "output_attn", config)
        self.block = config.integer("attn_res_block_size")
        self.entries = 1 + -(-len(config.layers) // self.block)

    def start(self, embeddings: Array, version: str) -> Blocks:
        return jnp.zeros((self.entries, *embeddings.shape), embeddings.dtype), embeddings

    def read(self, state: Blocks, half: int, norm: Norm, site: Site, version: str) -> tuple[Array, Write[Blocks]]:
        def find_depth(layer: Array | int) -> Depth:
            """A block's first mixer still reads the block before as the latest entry, and then starts its own."""
            finished = lax.div(jnp.int32(layer + half + self.block - 1), self.block)
            return Depth(finished, half == MIXER and lax.rem(jnp.int32(layer), self.block) == 0)

        x, entries = self.readers[half](state, find_depth, norm, site, version)
        latest = jnp.where(find_depth(site.layer).is_latest_finished, 0, state[1])
        return x, lambda y: (entries, latest + y)

    def finish(self, state: Blocks, norm: Norm, site: Site, version: str) -> Array:
        return self.last_reader(state, lambda _: Depth(self.entries - 1, False), norm, site, version)[0]


class _DepthAttention(nnx.Module):
    def __init__(self, scope: Scope, name: str, config: Config) -> None:
        hidden = config.integer("hidden_size")
        self.norm = RMSNorm(scope / f"{name}_res_norm", hidden, config.positive("rms_norm_eps"))
        self.query = scope.weight(f"{name}_res_proj.weight", Axis("one", 1), Axis("hidden", hidden), dtype=jnp.float32)

    def __call__(
        self, state: Blocks, find_depth: FindDepth, norm: Norm, site: Site, version: str
    ) -> tuple[Array, Array]:
        key_norm = Norm(self.norm.weight[...], self.norm.epsilon)
        queries = self.query[...]
        return attend_over_depth(*state, queries, key_norm, norm, site.layer, find_depth=find_depth, version=version)


class HyperConnections(ResidualStream[Array]):
    """GLM's. The state [tokens, streams, hidden] is read, written and mixed with weights that it sets itself."""

    def __init__(self, body: Scope, config: Config) -> None:
        layers = body.in_layers(config.layers)
        self.streams = config.integer("hc_mult", default=4, high=64)
        self.halves = nnx.List([_StreamWeights(layers, name, config, self.streams) for name in ("hc_attn", "hc_ffn")])

    def start(self, embeddings: Array, version: str) -> Array:
        return embeddings[:, None].repeat(self.streams, axis=1)

    def read(self, state: Array, half: int, norm: Norm, site: Site, version: str) -> tuple[Array, Write[Array]]:
        reading, writing, mixing = self.halves[half](state, site, version)
        mixed = sum(mixing[:, source, :, None] * state[:, source, None] for source in range(self.streams))
        x = norm((reading[:, :, None] * state).sum(1), site.layer)
        return x, lambda y: mixed + writing[:, :, None] * y[:, None]

    def finish(self, state: Array, norm: Norm, site: Site, version: str) -> Array:
        return norm(state.mean(1), site.layer)


class _StreamWeights(nnx.Module):
    def __init__(self, scope: Scope, name: str, config: Config, streams: int) -> None:
        outputs = Axis("stream_weights", (2 + streams) * streams)
        inputs = Axis("all_streams", streams * config.integer("hidden_size"))
        self.projection = scope.weight(f"{name}_fn", outputs, inputs, dtype=jnp.float32)
        self.base = scope.weight(f"{name}_base", outputs, dtype=jnp.float32, published=jnp.float32)
        self.gains = scope.weight(f"{name}_scale", Axis("uses", 3), dtype=jnp.float32, published=jnp.float32, fill=1.0)
        self.norm_epsilon = config.positive("rms_norm_eps")
        self.epsilon = config.number("hc_eps", default=1e-6)
        self.rounds = config.integer("hc_sinkhorn_iters", default=20, high=1000)

    def __call__(self, state: Array, site: Site, version: str) -> tuple[Array, Array, Array]:
        """Weights to read and to write [tokens, streams], and a doubly stochastic [tokens, from, to] to mix."""
        tokens, streams, _ = state.shape
        flat = rms_normalize(state.reshape(tokens, -1), self.norm_epsilon)
        gains = self.gains[site.layer][jnp.minimum(jnp.arange((2 + streams) * streams) // streams, 2)]
        logits = gains * einsum("ti,oi->to", flat, self.projection[site.layer], jnp.float32) + self.base[site.layer]
        reading, writing, mixing = jnp.split(logits, [streams, 2 * streams], axis=1)
        mixing = jax.nn.softmax(mixing.reshape(tokens, streams, streams)) + self.epsilon
        mixing = sinkhorn(mixing, self.rounds, self.epsilon, version=version)
        return jax.nn.sigmoid(reading) + self.epsilon, 2 * jax.nn.sigmoid(writing), mixing
