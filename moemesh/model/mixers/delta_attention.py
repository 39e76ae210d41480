"""Kimi Delta Attention (KDA): a recurrent layer, whose state has one size however long the sequence is."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.delta_rule import DeltaProjections, DeltaWeights, delta_inputs, delta_rule
from moemesh.model.batch import LayerContext
from moemesh.model.blocks import MixerOutput
from moemesh.model.cache import CacheBuffer, Capacity, rule_buffer, state_buffer
from moemesh.model.config import Config
from moemesh.model.layers import Linear, RMSNorm, project
from moemesh.model.mixers.recurrent import MAX_TAPS, RecurrentCache, RecurrentMixer
from moemesh.model.weights import Scope, Source, Weight
from moemesh.sharding.mesh import Axis


class DeltaAttention(RecurrentMixer):
    def __init__(self, scope: Scope, config: Config) -> None:
        settings = _read_settings(config)
        heads = settings.integer("num_heads")
        head_dim = settings.integer("head_dim")
        taps = Axis("taps", settings.integer("short_conv_kernel_size", default=4, low=2, high=MAX_TAPS))
        scope.target.mesh.check_heads(heads)
        hidden = Axis("hidden", config.integer("hidden_size"))
        low_rank = Axis("narrow", head_dim)
        each_head = Axis("heads", heads)
        channels = Axis("heads", heads * head_dim, head_dim)

        def float32_weight(sources: str | list[Source], *axes: Axis) -> Weight:
            return scope.weight(sources, *axes, dtype=jnp.float32, published=jnp.float32)

        self.qkv_proj = nnx.List([Linear(scope / f"{name}_proj", channels, hidden) for name in "qkv"])
        self.qkv_conv = nnx.List(
            [float32_weight(f"{name}_conv1d.weight", channels, Axis("one", 1), taps) for name in "qkv"]
        )
        self.b_proj = Linear(scope / "b_proj", each_head, hidden)

        # The forget gate. transformers moves it into a module of its own, and PEFT's adapters name it there.
        self.f_a_proj = Linear(scope / ("f_a_proj", "forget_gate.f_a_proj"), low_rank, hidden)
        self.f_b_proj = Linear(scope / ("f_b_proj", "forget_gate.f_b_proj"), channels, low_rank)
        self.dt_bias = float32_weight("dt_bias", channels)

        # The output gate.
        is_full_rank = settings.flag("use_full_rank_gate", default=False)
        if is_full_rank:
            self.g_proj = Linear(scope / "g_proj", channels, hidden)
            self.g_b_proj = nnx.data(None)
        else:
            self.g_proj = Linear(scope / "g_a_proj", low_rank, hidden)
            self.g_b_proj = Linear(scope / "g_b_proj", channels, low_rank)

        self.log_rate = float32_weight(_log_rate_sources(scope, heads, head_dim, is_full_rank), each_head)
        self.o_norm = RMSNorm(scope / "o_norm", head_dim, config.positive("rms_norm_eps"), published=jnp.float32)
        self.o_proj = Linear(scope / "o_proj", hidden, channels)

        has_floor = settings.has("gate_lower_bound")
        self.floor = settings.number("gate_lower_bound", low=-1e3, high=0) if has_floor else None  # of the log decay
        self.scope = scope
        self.heads = heads
        self.width = head_dim
        self.taps = taps.size

    def cache_buffers(self, capacity: Capacity) -> RecurrentCache[CacheBuffer]:
        heads = Axis("heads", self.heads)
        key = Axis("key", self.width)
        value = Axis("value", self.width)
        states = rule_buffer(self.scope, capacity, heads, key, value, groups=heads, decay=key, corrects=True)
        conv_inputs = state_buffer(self.scope, capacity, Axis("recent", self.taps - 1), Axis("qkv", 3), heads, key)
        return RecurrentCache(states, conv_inputs)

    def __call__(
        self, x: Array, cache: RecurrentCache[Array], plan: None, context: LayerContext
    ) -> MixerOutput[RecurrentCache[Array]]:
        sequences = context.batch.sequences
        version = context.batch.kernel_version(self.scope.target.kernels.delta_rule)

        # q, k and v are [tokens, heads * head_dim], and beta is [tokens, heads].
        q, k, v, beta, forget, gate = project(x, context, *self.qkv_proj, self.b_proj, self.f_a_proj, self.g_proj)
        forget = self.f_b_proj(forget, context)  # [tokens, heads * head_dim]
        projections = DeltaProjections((q, k, v), forget, beta)
        convolutions = tuple(weight[...] for weight in self.qkv_conv)
        weights = DeltaWeights(convolutions, self.dt_bias[...], self.log_rate[...])

        inputs, conv_inputs = delta_inputs(
            projections, weights, cache.conv_inputs, context.layer, sequences, floor=self.floor, version=version
        )
        y, states = delta_rule(inputs, cache.states, context.layer, sequences, version=version)

        if self.g_b_proj is not None:
            gate = self.g_b_proj(gate, context)  # [tokens, heads * head_dim]
        y = self.o_norm(y, context)  # [tokens, heads, head_dim]
        y = y.reshape(len(x), -1) * jax.nn.sigmoid(gate)  # [tokens, heads * head_dim]
        return MixerOutput(self.o_proj(y, context), RecurrentCache(states, conv_inputs))


def _read_settings(config: Config) -> Config:
    """Published configs nest these settings. transformers writes them at the top level, under other names."""
    return config.section("linear_attn_config").with_defaults(
        num_heads=config.fields.get("linear_num_heads"),
        head_dim=config.fields.get("linear_head_dim"),
        short_conv_kernel_size=config.fields.get("linear_conv_kernel_dim"),
        gate_lower_bound=config.fields.get("linear_lower_bound"),
    )


def _log_rate_sources(scope: Scope, heads: int, head_dim: int, is_full_rank: bool) -> list[Source]:
    """`A_log` has one value for each head, but checkpoints store it in several shapes."""
    shapes: list[tuple[int, ...]] = [(1, 1, heads, 1), (heads,)]
    if is_full_rank:  # Kimi-K3 pads it to the width of a head
        shapes.insert(0, (max(heads, head_dim),))

    sources = []
    for shape in shapes:
        sources += scope.sources("A_log", shape=shape)
    return sources
