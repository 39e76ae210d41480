"""Grouped-query attention, over a sequence's whole context or a sliding window. `qkv.py` has its projections."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.attention import (
    FP8,
    EntryLayout,
    SpanPlan,
    paged_attention,
    plan_attention,
    round_keys,
    write_entries,
)
from moemesh.model.batch import Batch, LayerContext
from moemesh.model.blocks import Mixer, MixerOutput
from moemesh.model.cache import CacheBuffer, CacheKind, Capacity, paged_buffer, window_buffer
from moemesh.model.config import Config
from moemesh.model.layers import Linear
from moemesh.model.mixers.cache_format import (
    KEY_SCALES,
    SHARED_SCALES,
    VALUE_SCALES,
    CacheScale,
    attention_version,
    divided,
    in_cache_dtype,
    multiplied,
)
from moemesh.model.mixers.qkv import QKV, PlainQKV
from moemesh.model.rope import Rope, Rotation
from moemesh.model.weights import Scope, Source
from moemesh.sharding.mesh import Axis

FULL = "full_attention"  # the two entries of a config's `layer_types`
SLIDING = "sliding_attention"


class AttentionPlan(NamedTuple):
    """What all layers of attention share in one step."""

    rotation: Rotation | None
    kernel_plan: SpanPlan | None  # only the GPU's kernel needs one
    k_scales: Array | None  # of the cache: [layers, kv_heads or 1]
    v_scales: Array | None


class Attention(Mixer[Array, AttentionPlan]):
    """Its cache is [layers, pages, page_size, kv_heads, key width + value width]: each token's key, then its value.

    Kinds of layer that differ in window, heads or RoPE are each an `Attention`, with a config of its own.

    Args:
        qkv: builds the projections of the input.
        rope: "partial" for a family that heeds `partial_rotary_factor`; "none" for one that rotates nothing.
        output_bias: whether the config's `attention_bias` covers the output projection too.
        scale: of the scores; by default head_dim ** -0.5.
        window: the last tokens that a token sees, its own included; by default all.
        sinks: the spellings of a tensor with a score for each head, which joins the softmax and has no value.
    """

    def __init__(
        self,
        scope: Scope,
        config: Config,
        qkv: Callable[[Scope, Config], QKV] = PlainQKV,
        *,
        rope: Literal["whole", "partial", "none"] = "whole",
        output_bias: bool = True,
        scale: float | None = None,
        window: int | None = None,
        sinks: str | tuple[str, ...] = (),
    ) -> None:
        self.qkv = qkv(scope, config)
        heads = self.qkv.heads
        hidden = Axis("hidden", config.integer("hidden_size"))
        bias = output_bias and config.flag("attention_bias", default=False)
        self.o_proj = Linear(scope / "o_proj", hidden, heads.axis(heads.value_width), bias=bias)
        sink_sources = [Source(path) for path in (scope / sinks).paths]
        self.sinks = nnx.data(scope.weight(sink_sources, heads.axis(1), dtype=jnp.float32) if sinks else None)
        self.k_scale = CacheScale(scope, (*KEY_SCALES, *SHARED_SCALES), heads.kv_axis(1))
        self.v_scale = CacheScale(scope, VALUE_SCALES, heads.kv_axis(1))

        self.rope = None if rope == "none" else Rope.read(config, heads.key_width, is_partial=rope == "partial")
        self.scale = heads.key_width**-0.5 if scale is None else scale
        self.window = window
        self.scope = scope

    @property
    def cache_kind(self) -> CacheKind:
        return CacheKind.PAGES if self.window is None else CacheKind.WINDOW

    def tokens_seen(self, context_length: int) -> int:
        return min(context_length, self.window or context_length)

    def cache_buffers(self, capacity: Capacity) -> CacheBuffer:
        heads = self.qkv.heads
        declare = paged_buffer if self.window is None else window_buffer
        buffer = declare(self.scope, capacity, heads.kv_axis(1), heads.key_width + heads.value_width)
        return in_cache_dtype(buffer, self.scope.target)

    def plan(self, batch: Batch) -> AttentionPlan:
        target = self.scope.target
        heads = self.qkv.heads
        local_kv_heads = max(heads.kv_count // target.mesh.tp, 1)
        group_size = heads.count // target.mesh.tp // local_kv_heads  # the query heads that share a KV head
        version = attention_version(batch, target)

        rotation = None if self.rope is None else self.rope.rotation(batch.positions)
        kernel_plan = plan_attention(batch.sequences, local_kv_heads, group_size, window=self.window, version=version)
        k_scales = self.k_scale.of_all_layers(batch)
        v_scales = k_scales if self.v_scale.weight is None else self.v_scale.of_all_layers(batch)
        return AttentionPlan(rotation, kernel_plan, k_scales, v_scales)

    def __call__(self, x: Array, cache: Array, plan: AttentionPlan, context: LayerContext) -> MixerOutput[Array]:
        batch = context.batch if self.window is None else context.batch.in_window()
        q, k, v, gate = self.qkv(x, context)
        if self.rope is not None and plan.rotation is not None:
            q = self.rope.rotate(q, plan.rotation)
            k = self.rope.rotate(k, plan.rotation)

        tokens, kv_heads, key_width = k.shape
        q = self.scale * q.reshape(tokens, kv_heads, -1, key_width)
        version = attention_version(batch, self.scope.target)
        # A checkpoint with scales is rounded as its makers tested it. Devices that share a KV head have different
        # queries, but must have the same keys, since the host cache keeps one copy for them all.
        shares_kv_heads = self.qkv.heads.kv_count < self.scope.target.mesh.tp
        if cache.dtype == FP8 and plan.k_scales is None and not shares_kv_heads:
            k = round_keys(k, q, version=version)
        k = divided(k, plan.k_scales, context.layer)
        v = divided(v, plan.v_scales, context.layer)
        entries = jnp.concatenate([k, v], axis=-1)  # [tokens, kv_heads, key width + value width]
        cache = write_entries(cache, context.layer, batch.places, entries)

        attended = paged_attention(
            multiplied(q, plan.k_scales, context.layer),
            cache,
            context.layer,
            batch.sequences,
            EntryLayout(value_start=key_width, value_width=v.shape[-1]),
            plan.kernel_plan,
            window=self.window,
            sinks=None if self.sinks is None else self.sinks[...],
            value_scales=plan.v_scales,
            version=version,
        )
        attended = attended.reshape(tokens, -1)  # [tokens, heads * value width]
        if gate is not None:
            attended *= jax.nn.sigmoid(gate.reshape(tokens, -1))
        return MixerOutput(self.o_proj(attended, context), cache)


def sliding_layers(config: Config, default: Iterable[int]) -> list[int]:
    """The layers that have a window, by `layer_types` if the config has it."""
    if not config.has("layer_types"):
        return list(default)
    layer_types = config.per_layer("layer_types", among=(FULL, SLIDING))
    return [layer for layer in config.layers if layer_types[layer] == SLIDING]
