"""Multi-head latent attention (MLA). All heads share one short vector for each token, and only that is cached.

It runs in absorbed form: the matrix that would expand the latent into keys is applied to the queries, and
the one for values to the attended latent.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.attention import EntryLayout, SpanPlan, paged_attention, plan_attention, write_entries
from moemesh.kernels.packed import take_rows
from moemesh.kernels.precision import einsum
from moemesh.model.batch import Batch, LayerContext
from moemesh.model.blocks import Mixer, MixerOutput
from moemesh.model.cache import CacheBuffer, CacheKind, Capacity, paged_buffer
from moemesh.model.config import Config
from moemesh.model.layers import Linear, RMSNorm, project
from moemesh.model.mixers.cache_format import (
    KEY_SCALES,
    SHARED_SCALES,
    CacheScale,
    attention_version,
    divided,
    in_cache_dtype,
    multiplied,
)
from moemesh.model.rope import Rope, latent_softmax_gain
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import Axis


class LatentInputs(NamedTuple):
    """What a layer's input gives for attention, once its entries are in the cache."""

    queries: Array  # [tokens, heads, rank + rope_dim], scaled
    pages: Array  # [layers, pages, page_size, 1, rank + rope_dim]: each token's latent, and then its rotary key
    query_latent: Array | None  # [tokens, q_lora_rank], if the queries are made from one
    output_gate: Array | None  # [tokens, heads * value_dim]


class _Projections(NamedTuple):
    queries: Array  # [tokens, heads * (nope_dim + rope_dim)]
    query_latent: Array | None
    entries: Array  # [tokens, rank + rope_dim], before the norm and the rotation
    output_gate: Array | None


class LatentMixer[Cache, Plan](Mixer[Cache, Plan]):
    """All of latent attention but the softmax, which a subclass takes between `prepare` and `finish`.

    A key has `nope_dim` channels that are each head's own, and `rope_dim` that all heads share.

    Args:
        rotary: whether the shared channels are rotated.
        epsilon: that of the two inner norms, which in most families do not follow the config.
        gate: the spellings of a matrix whose sigmoid gates the heads' outputs. Kimi's config asks for its own.
        query_scale: multiplies the queries.
        latent_scale: multiplies the latent, after its norm.
    """

    q_norm: RMSNorm | None
    q_b_proj: Linear | None

    def __init__(
        self,
        scope: Scope,
        config: Config,
        *,
        rotary: bool,
        epsilon: float = 1e-6,
        gate: tuple[str, ...] = (),
        query_scale: float = 1.0,
        latent_scale: float = 1.0,
    ) -> None:
        hidden = Axis("hidden", config.integer("hidden_size"))
        heads = config.integer("num_attention_heads")
        nope_dim = config.integer("qk_nope_head_dim")
        rope_dim = config.integer("qk_rope_head_dim", low=0)
        rank = config.integer("kv_lora_rank")
        value_dim = config.integer("v_head_dim")
        bias = config.flag("attention_bias", default=False)
        config.require(num_key_value_heads=heads)
        scope.target.mesh.check_heads(heads)

        def per_head(width: int) -> Axis:
            return Axis("heads", heads * width, width)

        if config.has("q_lora_rank"):
            query_latent = Axis("query_latent", config.integer("q_lora_rank"))
            self.q_proj = Linear(scope / "q_a_proj", query_latent, hidden, bias=bias)
            self.q_norm = RMSNorm(scope / "q_a_layernorm", query_latent.size, epsilon)
            self.q_b_proj = Linear(scope / "q_b_proj", per_head(nope_dim + rope_dim), query_latent)
        else:
            self.q_proj = Linear(scope / "q_proj", per_head(nope_dim + rope_dim), hidden)
            self.q_norm = nnx.data(None)
            self.q_b_proj = nnx.data(None)

        self.kv_a_proj = Linear(scope / "kv_a_proj_with_mqa", Axis("entry", rank + rope_dim), hidden, bias=bias)
        self.kv_norm = RMSNorm(scope / "kv_a_layernorm", rank, epsilon)
        self.kv_b_proj = Linear(scope / "kv_b_proj", per_head(nope_dim + value_dim), Axis("latent", rank))
        if config.flag("mla_use_output_gate", default=False):
            gate = (*gate, "g_proj")
        self.g_proj = Linear(scope / gate, per_head(value_dim), hidden) if gate else nnx.data(None)
        self.o_proj = Linear(scope / "o_proj", hidden, per_head(value_dim), bias=bias)
        self.k_scale = CacheScale(scope, (*KEY_SCALES, *SHARED_SCALES))  # of the whole entry, which is the key

        self.rope = None
        self.scale = query_scale * (nope_dim + rope_dim) ** -0.5
        self.latent_scale = latent_scale
        if rotary:
            self.rope = Rope.read(config, rope_dim, interleaved=config.flag("rope_interleave", default=True))
            self.scale *= latent_softmax_gain(config)
        self.scope = scope
        self.heads = heads
        self.own = nope_dim
        self.shared = rope_dim
        self.rank = rank

    def pages_buffer(self, capacity: Capacity) -> CacheBuffer:
        buffer = paged_buffer(self.scope, capacity, Axis("one", 1), self.rank + self.shared)
        return in_cache_dtype(buffer, self.scope.target)

    def prepare(self, x: Array, pages: Array, context: LayerContext) -> LatentInputs:
        """Stores the entries of x [tokens, hidden] in the pages, and makes its queries."""
        batch = context.batch
        projected = self._project(x, context)

        q = projected.queries.reshape(len(x), -1, self.own + self.shared)  # [tokens, heads, nope_dim + rope_dim]
        q_nope, q_rope = jnp.split(q, [self.own], axis=-1)
        latent, k_rope = jnp.split(projected.entries[:, None], [self.rank], axis=-1)  # [tokens, 1, rank or rope_dim]
        if self.rope is not None:
            q_rope = self.rope(q_rope, batch.positions)
            k_rope = self.rope(k_rope, batch.positions)

        latent = self.latent_scale * self.kv_norm(latent, context)
        entries = jnp.concatenate([latent, k_rope], axis=-1)  # [tokens, 1, rank + rope_dim]
        scales = self.k_scale.of_all_layers(batch)
        pages = write_entries(pages, context.layer, batch.places, divided(entries, scales, context.layer))

        q_latent = self._queries_to_latent(q_nope, context)  # [tokens, heads, rank]
        q = jnp.concatenate([q_latent, q_rope], axis=-1)  # [tokens, heads, rank + rope_dim]
        q = multiplied(self.scale * q, scales, context.layer)
        return LatentInputs(q, pages, projected.query_latent, projected.output_gate)

    def finish(self, attended: Array, inputs: LatentInputs, context: LayerContext) -> Array:
        """The layer's output [tokens, hidden], from each head's mean of the latents, [tokens, heads, rank]."""
        values = self._latent_to_values(attended, context)  # [tokens, heads, value_dim]
        values = values.reshape(len(attended), -1)  # [tokens, heads * value_dim]
        if inputs.output_gate is not None:
            values *= jax.nn.sigmoid(inputs.output_gate)
        return self.o_proj(values, context)

    def _project(self, x: Array, context: LayerContext) -> _Projections:
        if self.g_proj is None:
            queries, entries = project(x, context, self.q_proj, self.kv_a_proj)
            output_gate = None
        else:
            queries, entries, output_gate = project(x, context, self.q_proj, self.kv_a_proj, self.g_proj)

        query_latent = None
        if self.q_norm is not None and self.q_b_proj is not None:
            query_latent = self.q_norm(queries, context)
            queries = self.q_b_proj(query_latent, context)
        return _Projections(queries, query_latent, entries, output_gate)

    def _queries_to_latent(self, q: Array, context: LayerContext) -> Array:
        """Takes q [tokens, heads, nope_dim] backwards through the key part of `kv_b_proj`: [tokens, heads, rank]."""
        dtype = self.scope.target.dtype

        def through_keys(matrix: Array) -> Array:
            to_key, _ = self._split_by_head(matrix, heads=q.shape[1])
            # Heads come first because JAX 0.11.2 cannot run "->thr" in bfloat16 on a CPU.
            return einsum("thd,hdr->htr", q, to_key, dtype).swapaxes(0, 1)

        q_latent = through_keys(self._kv_b_matrix(context))
        adapters = context.batch.adapters
        if adapters is None or not self.kv_b_proj.is_adapted_by(adapters):
            return q_latent

        a, b = adapters.factors[self.kv_b_proj.name].of_layer(context.layer)
        low_rank = adapters.keep_own_range(through_keys(b))  # [tokens, heads, LoRA rank]
        return q_latent + einsum("thk,kr->thr", low_rank, a, dtype)

    def _latent_to_values(self, latent: Array, context: LayerContext) -> Array:
        """Takes `latent` [tokens, heads, rank] through the value part of `kv_b_proj`: [tokens, heads, value_dim]."""
        dtype = self.scope.target.dtype

        def through_values(y: Array, matrix: Array) -> Array:
            _, to_value = self._split_by_head(matrix, heads=latent.shape[1])
            return einsum("thr,hvr->thv", y, to_value, dtype)

        values = through_values(latent, self._kv_b_matrix(context))
        adapters = context.batch.adapters
        if adapters is None or not self.kv_b_proj.is_adapted_by(adapters):
            return values

        a, b = adapters.factors[self.kv_b_proj.name].of_layer(context.layer)
        low_rank = einsum("thr,kr->thk", latent, a, dtype)  # [tokens, heads, LoRA rank]
        low_rank = adapters.keep_own_range(low_rank)
        return values + through_values(low_rank, b)

    def _kv_b_matrix(self, context: LayerContext) -> Array:
        """One layer of `kv_b_proj`, decoded if it is quantised: [heads * (nope_dim + value_dim), rank]."""
        stack, layer = self.kv_b_proj.at(context)
        return take_rows(stack, layer, 0, stack.shape[1])

    def _split_by_head(self, matrix: Array, heads: int) -> list[Array]:
        """Cuts `kv_b_proj`, or its LoRA factor b, into [heads, nope_dim, columns] and [heads, value_dim, columns]."""
        by_head = matrix.reshape(heads, -1, matrix.shape[1])
        return jnp.split(by_head, [self.own], axis=1)


class LatentPlan(NamedTuple):
    kernel_plan: SpanPlan | None  # only the GPU's kernel needs one
    scales: Array | None  # of the cache: [layers, 1]


class LatentAttention(LatentMixer[Array, LatentPlan]):
    """Latent attention in which a token sees all the earlier ones."""

    cache_kind = CacheKind.PAGES

    def cache_buffers(self, capacity: Capacity) -> CacheBuffer:
        return self.pages_buffer(capacity)

    def plan(self, batch: Batch) -> LatentPlan:
        target = self.scope.target
        version = attention_version(batch, target)
        kernel_plan = plan_attention(batch.sequences, 1, self.heads // target.mesh.tp, version=version)
        return LatentPlan(kernel_plan, self.k_scale.of_all_layers(batch))

    def __call__(self, x: Array, cache: Array, plan: LatentPlan, context: LayerContext) -> MixerOutput[Array]:
        batch = context.batch
        inputs = self.prepare(x, cache, context)
        queries = inputs.queries[:, None]  # as for one KV head
        layout = EntryLayout(value_start=0, value_width=self.rank)  # the latent is the value too
        version = attention_version(batch, self.scope.target)
        attended = paged_attention(
            queries,
            inputs.pages,
            context.layer,
            batch.sequences,
            layout,
            plan.kernel_plan,
            value_scales=plan.scales,
            version=version,
        )
        return MixerOutput(self.finish(attended[:, 0], inputs, context), inputs.pages)
