"""Kimi Delta Attention (KDA): a recurrent layer, whose state has one size however long the sequence is."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.delta_rule import DeltaProjections, DeltaWeights, delta_inputs, delta_rule
from moemesh.model.batch import Batch, Capacity, Site
from moemesh.model.config import Config
from moemesh.model.layers import Linear, RMSNorm, project
from moemesh.model.weights import Buffer, Scope
from moemesh.sharding.mesh import Axis


class DeltaAttention(nnx.Module):
    def __init__(self, scope: Scope, config: Config) -> None:
        settings = _settings(config)
        heads = settings.integer("num_heads")
        width = settings.integer("head_dim")
        taps = Axis("taps", settings.integer("short_conv_kernel_size", default=4, low=2, high=64))
        scope.target.mesh.check_heads(heads)
        hidden = Axis("hidden", config.integer("hidden_size"))
        narrow = Axis("narrow", width)
        each_head = Axis("heads", heads)
        channels = Axis("heads", heads * width, width)
        float32: dict[str, Any] = {"dtype": jnp.float32, "published": jnp.float32}

        self.qkv_proj = nnx.List([Linear(scope / f"{name}_proj", channels, hidden) for name in "qkv"])
        self.qkv_conv = nnx.List(
            [scope.weight(f"{name}_conv1d.weight", channels, Axis("one", 1), taps, **float32) for name in "qkv"]
        )
        self.b_proj = Linear(scope / "b_proj", each_head, hidden)
        # transformers moves these into a module of their own, and PEFT's adapters name them there.
        self.f_a_proj = Linear(scope / ("f_a_proj", "forget_gate.f_a_proj"), narrow, hidden)
        self.f_b_proj = Linear(scope / ("f_b_proj", "forget_gate.f_b_proj"), channels, narrow)
        self.dt_bias = scope.weight("dt_bias", channels, **float32)
        if is_full_rank := settings.flag("use_full_rank_gate", default=False):
            self.g_proj = Linear(scope / "g_proj", channels, hidden)
            self.g_b_proj = nnx.data(None)
        else:
            self.g_proj = Linear(scope / "g_a_proj", narrow, hidden)
            self.g_b_proj = Linear(scope / "g_b_proj", channels, narrow)
        # One value for each head, which Kimi-K3 pads to the width of a head.
        shapes = [(max(heads, width),), (1, 1, heads, 1), (heads,)][0 if is_full_rank else 1 :]
        sources = [source for shape in shapes for source in scope.sources("A_log", shape=shape)]
        self.log_rate = scope.weight(sources, each_head, **float32)
        self.o_norm = RMSNorm(scope / "o_norm", width, config.positive("rms_norm_eps"), published=jnp.float32)
        self.o_proj = Linear(scope / "o_proj", hidden, channels)
        has_floor = settings.has("gate_lower_bound")
        self.floor = settings.number("gate_lower_bound", low=-1e3, high=0) if has_floor else None
        self.scope = scope
        self.heads = heads
        self.width = width
        self.taps = taps.size
        self.rope = None

    def cache_buffers(self, capacity: Capacity) -> tuple[Buffer, Buffer]:
        """Each sequence's state, and its latest inputs to the three convolutions."""
        heads = Axis("heads", self.heads)
        key = Axis("key", self.width)
        value = Axis("value", self.width)
        states = self.scope.state_buffer(capacity, heads, key, value, dtype=jnp.float32)
        return states, self.scope.state_buffer(capacity, Axis("recent", self.taps - 1), Axis("qkv", 3), heads, key)

    def plan(self, batch: Batch) -> None:
        return None

    def __call__(self, x: Array, cache: tuple[Array, Array], site: Site) -> tuple[Array, tuple[Array, Array]]:
        states, histories = cache
        sequences = site.batch.sequences
        version = site.version(self.scope.target.kernels.delta_rule)
        *qkv, beta, forget, gate = project(x, site, *self.qkv_proj, self.b_proj, self.f_a_proj, self.g_proj)
        projections = DeltaProjections(tuple(qkv), self.f_b_proj(forget, site), beta)
        weights = DeltaWeights(tuple(conv[...] for conv in self.qkv_conv), self.dt_bias[...], self.log_rate[...])
        inputs, histories = delta_inputs(
            projections, weights, histories, site.layer, sequences, floor=self.floor, version=version
        )
        y, states = delta_rule(inputs, states, site.layer, sequences, version=version)

        gate = gate if self.g_b_proj is None else self.g_b_proj(gate, site)
        y = self.o_norm(y, site).reshape(len(x), -1) * jax.nn.sigmoid(gate)
        return self.o_proj(y, site), (states, histories)


def _settings(config: Config) -> Config:
    """Published configs nest these. transformers writes them at the top level."""
    spellings = {
        "num_heads": "linear_num_heads",
        "head_dim": "linear_head_dim",
        "short_conv_kernel_size": "linear_conv_kernel_dim",
        "gate_lower_bound": "linear_lower_bound",
    }
    return config.section("linear_attn_config").with_defaults(**{k: config.fields.get(v) for k, v in spellings.items()})
