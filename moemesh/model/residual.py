"""How each half of a layer reads what the layers before it made, and adds its own result."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from moemesh.kernels.precision import einsum
from moemesh.model.batch import Site
from moemesh.model.config import Config
from moemesh.model.layers import RMSNorm, rms_normalize
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import Axis

MIXER, FEED_FORWARD = 0, 1

type Write = Callable[[Array], Array]  # from the half's output [tokens, hidden] to the next state


class Residual(nnx.Module):
    """The usual stream, to which every output is added."""

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = scale

    def start(self, embeddings: Array) -> Array:
        return embeddings

    def read(self, state: Array, half: int, site: Site) -> tuple[Array, Write]:
        return state, lambda y: state + self.scale * y

    def finish(self, state: Array, site: Site) -> Array:
        return state


class AttentionResidual(Residual):
    """Kimi-K3's. The state [entries, tokens, hidden] is the embedding, then a sum for each block of layers."""

    def __init__(self, body: Scope, config: Config) -> None:
        layers = body.in_layers(config.layers)
        self.readers = nnx.List([_DepthAttention(layers, name, config) for name in ("self_attention", "mlp")])
        self.last_reader = _DepthAttention(body, "output_attn", config)
        self.block = config.integer("attn_res_block_size")
        self.entries = 1 + -(-len(config.layers) // self.block)

    def start(self, embeddings: Array) -> Array:
        return jnp.pad(embeddings[None], ((0, self.entries - 1), (0, 0), (0, 0)))

    def read(self, state: Array, half: int, site: Site) -> tuple[Array, Write]:
        own = 1 + site.layer // self.block
        is_own_empty = (half == MIXER) & (site.layer % self.block == 0)
        x = self.readers[half](state, own + 1 - is_own_empty, site)
        return x, lambda y: lax.dynamic_update_index_in_dim(state, state[own] + y, own, 0)

    def finish(self, state: Array, site: Site) -> Array:
        return self.last_reader(state, self.entries, site)


class _DepthAttention(nnx.Module):
    def __init__(self, scope: Scope, name: str, config: Config) -> None:
        hidden = config.integer("hidden_size")
        self.norm = RMSNorm(scope / f"{name}_res_norm", hidden, config.positive("rms_norm_eps"))
        self.query = scope.weight(f"{name}_res_proj.weight", Axis("one", 1), Axis("hidden", hidden), dtype=jnp.float32)

    def __call__(self, entries: Array, count: Array | int, site: Site) -> Array:
        scores = (self.norm(entries, site) * self.query[site.layer]).sum(-1, keepdims=True)  # [entries, tokens, 1]
        shares = jax.nn.softmax(scores, axis=0, where=jnp.arange(len(entries))[:, None, None] < count)
        return (shares * entries).sum(0)


class HyperConnections(Residual):
    """GLM's. The state [tokens, streams, hidden] is read, written and mixed with weights that it sets itself."""

    def __init__(self, body: Scope, config: Config) -> None:
        layers, self.streams = body.in_layers(config.layers), config.integer("hc_mult", default=4, high=64)
        self.halves = nnx.List([_StreamWeights(layers, name, config, self.streams) for name in ("hc_attn", "hc_ffn")])

    def start(self, embeddings: Array) -> Array:
        return embeddings[:, None].repeat(self.streams, axis=1)

    def read(self, state: Array, half: int, site: Site) -> tuple[Array, Write]:
        reading, writing, mixing = self.halves[half](state, site)
        mixed = sum(mixing[:, source, :, None] * state[:, source, None] for source in range(self.streams))
        return (reading[:, :, None] * state).sum(1), lambda y: mixed + writing[:, :, None] * y[:, None]

    def finish(self, state: Array, site: Site) -> Array:
        return state.mean(1)


class _StreamWeights(nnx.Module):
    def __init__(self, scope: Scope, name: str, config: Config, streams: int) -> None:
        outputs = Axis("stream_weights", (2 + streams) * streams)
        inputs = Axis("all_streams", streams * config.integer("hidden_size"))
        self.projection = scope.weight(f"{name}_fn", outputs, inputs, dtype=jnp.float32)
        self.base = scope.weight(f"{name}_base", outputs, dtype=jnp.float32, published=jnp.float32)
        self.gains = scope.weight(f"{name}_scale", Axis("uses", 3), dtype=jnp.float32, published=jnp.float32, fill=1.0)
        self.norm_epsilon, self.epsilon = config.positive("rms_norm_eps"), config.number("hc_eps", default=1e-6)
        self.rounds = config.integer("hc_sinkhorn_iters", default=20, high=1000)

    def __call__(self, state: Array, site: Site) -> tuple[Array, Array, Array]:
        """Weights to read and to write [tokens, streams], and a doubly stochastic [tokens, from, to] to mix."""
        tokens, streams, _ = state.shape
        flat = rms_normalize(state.reshape(tokens, -1), self.norm_epsilon)
        gains = self.gains[site.layer][jnp.minimum(jnp.arange((2 + streams) * streams) // streams, 2)]
        logits = gains * einsum("ti,oi->to", flat, self.projection[site.layer], jnp.float32) + self.base[site.layer]
        reading, writing, mixing = jnp.split(logits, [streams, 2 * streams], axis=1)

        def balance(matrix: Array, axis: int) -> Array:
            return matrix / (matrix.sum(axis, keepdims=True) + self.epsilon)

        mixing = balance(jax.nn.softmax(mixing.reshape(tokens, streams, streams)) + self.epsilon, 1)
        mixing = lax.fori_loop(1, self.rounds, lambda _, matrix: balance(balance(matrix, 2), 1), mixing)
        return jax.nn.sigmoid(reading) + self.epsilon, 2 * jax.nn.sigmoid(writing), mixing
