"""Indexers, which choose the earlier tokens that a query sees: one by one, or in pools of consecutive tokens."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.attention import write_entries
from moemesh.kernels.residual import rms_normalize
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.sparse_attention import Choice, Index, ScoringPlan, choose_pools, most_pools, plan_scoring
from moemesh.kernels.window import recent_rows
from moemesh.model.batch import Batch, LayerContext
from moemesh.model.cache import PAGE_SIZE, CacheBuffer, CacheKind, Capacity, paged_buffer, state_buffer
from moemesh.model.config import MAX_LAYERS, Config
from moemesh.model.layers import Linear, project
from moemesh.model.rope import Rope
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import Axis
from moemesh.type_aliases import PyTree

NORM_EPSILON = 1e-6
INDEXER_TYPES = {"F": "full", "S": "shared"}  # by their letters in `index_topk_pattern`


class Indexer[Cache](nnx.Module, ABC):
    """Keeps a key for each pool of `pool_size` tokens. Every device of a tensor group runs all of it, and so agrees.

    The reference also scales the scores, which does not change their order.
    """

    cache_kind: CacheKind

    def __init__(self, scope: Scope, config: Config, pool_size: int, epsilon: float) -> None:
        hidden = Axis("hidden", config.integer("hidden_size"))
        width = Axis("key", config.integer("index_head_dim"))
        heads = config.integer("index_n_heads")
        query_latent = Axis("query_latent", config.integer("q_lora_rank"))

        self.wq_b = Linear(scope / "wq_b", Axis("index_queries", heads * width.size), query_latent)
        self.wk = Linear(scope / "wk", width, hidden)
        self.k_gain = scope.weight("k_norm.weight", width, dtype=jnp.float32, fill=1.0)
        self.k_bias = scope.weight("k_norm.bias", width, dtype=jnp.float32)
        self.weights_proj = Linear(scope / "weights_proj", Axis("index_heads", heads), hidden, quantize=False)

        self.scope = scope
        self.heads = heads
        self.width = width.size
        self.epsilon = epsilon
        self.pool_size = pool_size
        self.budget = config.integer("index_topk") // pool_size  # whole pools that a query may see

    @abstractmethod
    def cache_buffers(self, capacity: Capacity) -> PyTree:
        """Declares its cache: a `Cache` with a `CacheBuffer` in place of each array."""

    def plan(self, batch: Batch) -> ScoringPlan | None:
        version = self._version(batch)
        return plan_scoring(batch.sequences, self.heads, PAGE_SIZE, self.pool_size, self.budget, version=version)

    def empty_choice(self, batch: Batch) -> Choice:
        """One of no entries, in the shape of its choices for this batch."""
        tokens = len(batch.token_ids)
        pools_in_context = batch.sequences.page_table.shape[1] * PAGE_SIZE // self.pool_size
        pools = most_pools(self.pool_size, self.budget, pools_in_context)
        return Choice(jnp.zeros((tokens, pools), jnp.int32), jnp.zeros(tokens, jnp.int32))

    def __call__(
        self, x: Array, query_latent: Array, cache: Cache, plan: ScoringPlan | None, context: LayerContext
    ) -> tuple[Choice, Cache]:
        """Adds the keys of x [tokens, hidden] to the cache, and chooses what each token sees."""
        index, cache = self._index(x, query_latent, cache, context)
        sequences = context.batch.sequences
        version = self._version(context.batch)
        return choose_pools(index, context.layer, sequences, self.pool_size, self.budget, plan, version=version), cache

    @abstractmethod
    def _index(self, x: Array, query_latent: Array, cache: Cache, context: LayerContext) -> tuple[Index, Cache]:
        """Stores the tokens' keys, and makes their queries."""

    def _version(self, batch: Batch) -> KernelVersion:
        return batch.kernel_version(self.scope.target.kernels.sparse_attention)

    def _keys_buffer(self, capacity: Capacity) -> CacheBuffer:
        in_pools = replace(capacity, page_size=capacity.page_size // self.pool_size)
        return paged_buffer(self.scope, in_pools, Axis("one", 1), self.width)

    def _layer_norm(self, key: Array, context: LayerContext) -> Array:
        centered = key - key.mean(-1, keepdims=True)  # [tokens, width]
        return rms_normalize(centered, self.epsilon) * self.k_gain[context.layer] + self.k_bias[context.layer]

    def _queries(self, query_latent: Array, context: LayerContext) -> Array:
        """[tokens, heads, width]"""
        return self.wq_b(query_latent, context).reshape(len(query_latent), -1, self.width)


class TokenIndexer(Indexer[Array]):
    """DeepSeek's, with a key for each token. Queries and keys are rotated in part, at the attention's frequencies.

    Args:
        interleaved, trailing: as for `Rope`.
        epsilon: that of the keys' norm.
    """

    cache_kind = CacheKind.PAGES

    def __init__(
        self, scope: Scope, config: Config, *, interleaved: bool, trailing: bool = False, epsilon: float = NORM_EPSILON
    ) -> None:
        super().__init__(scope, config, 1, epsilon)
        config.require(indexer_rope_interleave=interleaved)
        rope_dim = config.integer("qk_rope_head_dim")
        if rope_dim > self.width:
            raise config.error(f"index_head_dim={self.width} must be at least qk_rope_head_dim={rope_dim}")
        self.rope = replace(Rope.read(config, rope_dim, interleaved), trailing=trailing)

    def cache_buffers(self, capacity: Capacity) -> CacheBuffer:
        return self._keys_buffer(capacity)

    def _index(self, x: Array, query_latent: Array, cache: Array, context: LayerContext) -> tuple[Index, Array]:
        batch = context.batch
        key, head_weights = project(x, context, self.wk, self.weights_proj)
        key = self._layer_norm(key, context)[:, None]  # [tokens, 1, width]
        keys = write_entries(cache, context.layer, batch.places, self.rope(key, batch.positions))
        queries = self.rope(self._queries(query_latent, context), batch.positions)
        return Index(queries, head_weights, keys), keys


class PoolCache[T](NamedTuple):
    pooled_keys: T  # [layers, pages, pools in a page, 1, width]: the keys of whole pools
    recent: T  # [layers, request_slots, pool_size - 1, 2 * width]: the latest keys and gates, for the unfinished pool


class PooledIndexer(Indexer[PoolCache[Array]]):
    """GLM-5.3-Flash's, whose key for a pool is a gated mean of its tokens' keys."""

    cache_kind = CacheKind.PAGES | CacheKind.STATE

    def __init__(self, scope: Scope, config: Config) -> None:
        pool_size = config.integer("index_kpool", default=16)
        top_tokens = config.integer("index_topk")
        config.require(index_kpool_always_select_tail=True, index_kpool_compress=True)
        if PAGE_SIZE % pool_size or top_tokens % pool_size:
            raise config.error(f"index_kpool={pool_size} must divide both {PAGE_SIZE} and index_topk={top_tokens}")
        super().__init__(scope, config, pool_size, NORM_EPSILON)

        hidden = Axis("hidden", config.integer("hidden_size"))
        width = Axis("key", self.width)
        self.pool_gate = Linear(scope, width, hidden, name="index_kpool_compress_gate", quantize=False)
        self.pool_bias = scope.weight("index_kpool_compress_ape", Axis("pool", pool_size), width, dtype=jnp.float32)

    def cache_buffers(self, capacity: Capacity) -> PoolCache[CacheBuffer]:
        recent_tokens = Axis("recent", max(self.pool_size - 1, 1))
        recent = state_buffer(self.scope, capacity, recent_tokens, Axis("key_and_gate", 2 * self.width))
        return PoolCache(self._keys_buffer(capacity), recent)

    def _index(
        self, x: Array, query_latent: Array, cache: PoolCache[Array], context: LayerContext
    ) -> tuple[Index, PoolCache[Array]]:
        key, gate, head_weights = project(x, context, self.wk, self.pool_gate, self.weights_proj)
        cache = self._add_to_pools(self._layer_norm(key, context), gate, cache, context)
        return Index(self._queries(query_latent, context), head_weights, cache.pooled_keys), cache

    def _add_to_pools(
        self, key: Array, gate: Array, cache: PoolCache[Array], context: LayerContext
    ) -> PoolCache[Array]:
        """Each token pools the window that ends with it. Only the tokens that complete a pool store the result."""
        batch = context.batch
        key_and_gate = jnp.concatenate([key, gate], -1)  # [tokens, 2 * width]
        window, recent = self._windows(key_and_gate, cache.recent, context)
        keys, gates = jnp.split(window, 2, axis=-1)  # each [tokens, pool, width]
        shares = jax.nn.softmax(gates + self.pool_bias[context.layer], axis=1)  # [tokens, pool, width]
        pooled = (shares * keys).sum(1, keepdims=True)  # [tokens, 1, width]

        completes_pool = batch.positions % self.pool_size == self.pool_size - 1  # [tokens]
        places = jnp.where(completes_pool, batch.places // self.pool_size, -1)  # [tokens]
        pooled_keys = write_entries(cache.pooled_keys, context.layer, places, pooled)
        return PoolCache(pooled_keys, recent)

    def _windows(self, rows: Array, recent: Array, context: LayerContext) -> tuple[Array, Array]:
        """[tokens, pool, 2 * width]: the rows that end with each token's; and `recent` with the batch added."""
        shifted, recent = recent_rows(rows, recent, context.layer, context.batch.sequences)
        return jnp.stack(shifted[-self.pool_size :], axis=1), recent


class RewindablePooledIndexer(PooledIndexer):
    """For a draft head, which runs positions again. It keeps every token's key and gate in pages, and no state."""

    cache_kind = CacheKind.PAGES

    def cache_buffers(self, capacity: Capacity) -> PoolCache[CacheBuffer]:
        rows = paged_buffer(self.scope, capacity, Axis("one", 1), 2 * self.width)
        return PoolCache(self._keys_buffer(capacity), rows)

    def _windows(self, rows: Array, recent: Array, context: LayerContext) -> tuple[Array, Array]:
        """Only those of the tokens that complete a pool are right. A pool lies within one page."""
        places = context.batch.places
        recent = write_entries(recent, context.layer, places, rows[:, None])
        window = jnp.maximum(places[:, None] + jnp.arange(1 - self.pool_size, 1), 0)  # [tokens, pool]
        pages, offsets = jnp.divmod(window, recent.shape[2])
        return recent[context.layer, pages, offsets, 0].astype(jnp.float32), recent


def with_own_indexer(scope: Scope, config: Config) -> Scope:
    """Narrows the scope of sparse attention to its `full` layers. A `shared` one reuses the choice before it."""
    kinds = _indexer_types(config)
    for layer in scope.layers:
        if kinds[layer] == "shared" and layer - 1 not in scope.layers:
            raise config.error(f"indexer_types has 'shared' for layer {layer}, which follows no sparse attention")
    return replace(scope, layers=tuple(layer for layer in scope.layers if kinds[layer] == "full"))


def _indexer_types(config: Config) -> list[str]:
    """A config lists them, spells them as letters, or gives the period of the full layers."""
    among = INDEXER_TYPES.values()
    period = max(config.integer("index_topk_freq", default=1, low=0), 1)
    offset = config.integer("index_skip_topk_offset", default=2, low=0, high=MAX_LAYERS)
    periodic = ["shared" if max(layer - offset + 1, 0) % period else "full" for layer in config.layers]

    if config.has("indexer_types"):
        listed = config.strings("indexer_types")
        if config.has("index_topk_freq") and listed == periodic[: len(listed)]:
            return periodic  # which completes a list that stops short, as in one config of GLM-5.3
        return config.per_layer("indexer_types", among=among)

    if config.has("index_topk_pattern"):
        pattern = config.fields["index_topk_pattern"]
        if isinstance(pattern, str):
            config = config.overriding(index_topk_pattern=[INDEXER_TYPES.get(letter, letter) for letter in pattern])
        return config.per_layer("index_topk_pattern", among=among)
    return periodic
