"""DeepSeek-V4's attention. One vector for each token is the key and the value of all heads.

One softmax covers a sink, the entries of a short window, and in most layers a compressed history of all earlier tokens.
Values carry the rotation of their keys, so the result is rotated back by the query's own position.
"""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.attention import write_entries
from moemesh.kernels.residual import rms_normalize
from moemesh.kernels.sparse_attention import Choice, Source, attend_to_chosen
from moemesh.model.batch import Batch, LayerContext
from moemesh.model.blocks import Mixer, MixerOutput
from moemesh.model.cache import PAGE_SIZE, CacheBuffer, CacheKind, Capacity, window_buffer
from moemesh.model.config import Config
from moemesh.model.grouped_linear import GroupedLinear
from moemesh.model.layers import Linear, RMSNorm, project
from moemesh.model.mixers.cache_format import attention_version, in_cache_dtype
from moemesh.model.mixers.compressed_history import ONE_HEAD, History, IndexedHistory, LayerInputs
from moemesh.model.rope import Rope, Rotation
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import Axis
from moemesh.type_aliases import PyTree


class CompressedCache[T](NamedTuple):
    recent: T  # [layers, window_pages, page_size, 1, head_dim]: each token's own entry
    history: PyTree  # as its `History` declares it; None without one


class CompressedPlan(NamedTuple):
    rotation: Rotation
    recent: Choice  # each token's window
    history: PyTree


class CompressedAttention(Mixer[CompressedCache[Array], CompressedPlan]):
    """Without a `history`, a token sees only its window."""

    rope: Rope

    def __init__(
        self, scope: Scope, config: Config, rope: Rope, history: History[PyTree, PyTree] | None = None
    ) -> None:
        hidden = Axis("hidden", config.integer("hidden_size"))
        query_latent = Axis("query_latent", config.integer("q_lora_rank"))
        heads = config.integer("num_attention_heads")
        groups = config.integer("o_groups")
        rank = config.integer("o_lora_rank")
        self.width = config.integer("head_dim")
        self.epsilon = config.positive("rms_norm_eps")
        config.require(num_key_value_heads=1, attention_bias=False)
        if heads % groups:
            raise config.error(f"{heads} attention heads do not make o_groups={groups} equal groups")

        # The second spellings are those of transformers' modules, which adapters use.
        self.wq_a = Linear(scope / ("wq_a", "q_a_proj"), query_latent, hidden)
        self.q_norm = RMSNorm(scope / "q_norm", query_latent.size, self.epsilon)
        self.wq_b = Linear(scope / ("wq_b", "q_b_proj"), Axis("heads", heads * self.width, self.width), query_latent)
        self.wkv = Linear(scope / ("wkv", "kv_proj"), Axis("entry", self.width), hidden)
        self.kv_norm = RMSNorm(scope / ("kv_norm", "norm"), self.width, self.epsilon)
        self.sinks = scope.weight("attn_sink", Axis("heads", heads), dtype=jnp.float32, published=jnp.float32)
        self.wo_a = GroupedLinear(scope / ("wo_a", "o_a_proj"), groups, rank, heads // groups * self.width)
        self.wo_b = Linear(scope / ("wo_b", "o_b_proj"), hidden, Axis("heads", groups * rank, rank))
        self.history = nnx.data(history)

        self.scope = scope
        self.rope = rope
        self.recent_tokens = config.integer("sliding_window")
        pooled_tokens = 0 if history is None else history.compressor.grouping.span
        self.window = max(self.recent_tokens, pooled_tokens)

    @property
    def cache_kind(self) -> CacheKind:
        if self.history is None:
            return CacheKind.WINDOW
        return CacheKind.WINDOW | CacheKind.PAGES

    @property
    def has_indexer(self) -> bool:
        return isinstance(self.history, IndexedHistory)

    def tokens_seen(self, context_length: int) -> int:
        if self.history is None:
            return min(context_length, self.recent_tokens)
        return self.history.tokens_seen(context_length)

    def cache_buffers(self, capacity: Capacity) -> CompressedCache[CacheBuffer]:
        recent = in_cache_dtype(window_buffer(self.scope, capacity, ONE_HEAD, self.width), self.scope.target)
        return CompressedCache(recent, None if self.history is None else self.history.cache_buffers(capacity))

    def plan(self, batch: Batch) -> CompressedPlan:
        recent = _choose_recent(batch.in_window(), self.recent_tokens)
        history = None if self.history is None else self.history.plan(batch)
        return CompressedPlan(self.rope.rotation(batch.positions), recent, history)

    def __call__(
        self, x: Array, cache: CompressedCache[Array], plan: CompressedPlan, context: LayerContext
    ) -> MixerOutput[CompressedCache[Array]]:
        batch = context.batch
        query_latent, entries = project(x, context, self.wq_a, self.wkv)
        query_latent = self.q_norm(query_latent, context)  # [tokens, q_lora_rank]
        q = self.wq_b(query_latent, context).reshape(len(x), -1, self.width)  # [tokens, heads, head_dim]
        q = self.rope.rotate(rms_normalize(q, self.epsilon), plan.rotation) * self.width**-0.5

        entries = self.rope.rotate(self.kv_norm(entries[:, None], context), plan.rotation)  # [tokens, 1, head_dim]
        recent = write_entries(cache.recent, context.layer, batch.in_window().places, entries)
        sources = [Source(recent, context.layer, plan.recent)]

        history_cache = None
        if self.history is not None:
            inputs = LayerInputs(x, query_latent, plan.rotation)
            earlier, history_cache = self.history(inputs, cache.history, plan.history, context)
            sources += earlier

        version = attention_version(batch, self.scope.target, is_sparse=True)
        attended = attend_to_chosen(q, sources, self.width, self.sinks[context.layer], version=version)
        attended = self.rope.rotate_back(attended, plan.rotation)  # [tokens, heads, head_dim]
        narrowed = self.wo_a(attended.reshape(len(x), -1), context)  # [tokens, groups * o_lora_rank]
        return MixerOutput(self.wo_b(narrowed, context), CompressedCache(recent, history_cache))


def _choose_recent(batch: Batch, window: int) -> Choice:
    """Chooses each token's last `window` entries, from its own backwards."""
    sequences = batch.sequences
    window = min(window, sequences.page_table.shape[1] * PAGE_SIZE)
    positions = jnp.maximum(batch.positions[:, None] - jnp.arange(window), 0)  # [tokens, window]
    column, offset = jnp.divmod(positions, PAGE_SIZE)
    places = sequences.page_table[sequences.sequence_ids[:, None], column] * PAGE_SIZE + offset
    seen = jnp.where(batch.places < 0, 0, jnp.minimum(batch.positions + 1, window))  # [tokens]
    return Choice(places, seen)
