"""GLM's indexer, which keeps one key for each pool of consecutive tokens and scores the pools for a query."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.attention import write_entries
from moemesh.kernels.residual import rms_normalize
from moemesh.kernels.sparse_attention import Index
from moemesh.kernels.window import recent_rows
from moemesh.model.batch import LayerContext
from moemesh.model.cache import PAGE_SIZE, CacheBuffer, CacheKind, Capacity, paged_buffer, state_buffer
from moemesh.model.config import Config
from moemesh.model.layers import Linear, project
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import Axis

NORM_EPSILON = 1e-6


class IndexerCache[T](NamedTuple):
    pooled_keys: T  # [layers, pages, pools in a page, 1, width]: the keys of whole pools
    recent: T  # [layers, request_slots, pool - 1, 2 * width]: the latest keys and gates, for the unfinished pool


class Indexer(nnx.Module):
    """Every device of a tensor group runs all of it, so all choose the same pools."""

    cache_kind = CacheKind.PAGES | CacheKind.STATE

    def __init__(self, scope: Scope, config: Config) -> None:
        hidden = Axis("hidden", config.integer("hidden_size"))
        width = Axis("key", config.integer("index_head_dim"))
        heads = config.integer("index_n_heads")
        query_latent = Axis("query_latent", config.integer("q_lora_rank"))
        pool_size = config.integer("index_kpool", default=16)
        top_tokens = config.integer("index_topk")
        config.require(index_kpool_always_select_tail=True, index_kpool_compress=True)
        if PAGE_SIZE % pool_size or top_tokens % pool_size:
            raise config.error(f"index_kpool={pool_size} must divide both {PAGE_SIZE} and index_topk={top_tokens}")

        self.wq_b = Linear(scope / "wq_b", Axis("index_queries", heads * width.size), query_latent)
        self.wk = Linear(scope / "wk", width, hidden)
        self.k_gain = scope.weight("k_norm.weight", width, dtype=jnp.float32, fill=1.0)
        self.k_bias = scope.weight("k_norm.bias", width, dtype=jnp.float32)
        self.weights_proj = Linear(scope / "weights_proj", Axis("index_heads", heads), hidden, quantize=False)
        self.pool_gate = Linear(scope, width, hidden, name="index_kpool_compress_gate", quantize=False)
        self.pool_bias = scope.weight("index_kpool_compress_ape", Axis("pool", pool_size), width, dtype=jnp.float32)

        self.scope = scope
        self.width = width.size
        self.pool = pool_size  # tokens in a pool
        self.budget = top_tokens // pool_size  # whole pools that a query may see

    def cache_buffers(self, capacity: Capacity) -> IndexerCache[CacheBuffer]:
        in_pools = replace(capacity, page_size=capacity.page_size // self.pool)
        pooled_keys = paged_buffer(self.scope, in_pools, Axis("one", 1), self.width)
        recent_tokens = Axis("recent", max(self.pool - 1, 1))
        recent = state_buffer(self.scope, capacity, recent_tokens, Axis("key_and_gate", 2 * self.width))
        return IndexerCache(pooled_keys, recent)

    def __call__(
        self, x: Array, query_latent: Array, cache: IndexerCache[Array], context: LayerContext
    ) -> tuple[Index, IndexerCache[Array]]:
        """Adds x [tokens, hidden] to the pools, and returns what `sparse_attention` needs to score them."""
        key, gate, head_weights = project(x, context, self.wk, self.pool_gate, self.weights_proj)

        # The keys go through a LayerNorm.
        centered = key - key.mean(-1, keepdims=True)  # [tokens, width]
        key = rms_normalize(centered, NORM_EPSILON)
        key = key * self.k_gain[context.layer] + self.k_bias[context.layer]
        cache = self._add_to_pools(key, gate, cache, context)

        # The reference also scales the scores, which does not change their order.
        queries = self.wq_b(query_latent, context).reshape(len(x), -1, self.width)  # [tokens, heads, width]
        return Index(queries, head_weights, cache.pooled_keys), cache

    def _add_to_pools(
        self, key: Array, gate: Array, cache: IndexerCache[Array], context: LayerContext
    ) -> IndexerCache[Array]:
        """Each token pools the window that ends with it. Only the tokens that complete a pool store the result."""
        batch = context.batch
        key_and_gate = jnp.concatenate([key, gate], -1)  # [tokens, 2 * width]
        shifted, recent = recent_rows(key_and_gate, cache.recent, context.layer, batch.sequences)
        window = jnp.stack(shifted[-self.pool :], axis=1)  # [tokens, pool, 2 * width]
        keys, gates = jnp.split(window, 2, axis=-1)  # each [tokens, pool, width]
        shares = jax.nn.softmax(gates + self.pool_bias[context.layer], axis=1)  # [tokens, pool, width]
        pooled = (shares * keys).sum(1, keepdims=True)  # [tokens, 1, width]

        completes_pool = batch.positions % self.pool == self.pool - 1  # [tokens]
        places = jnp.where(completes_pool, batch.places // self.pool, -1)  # [tokens]
        pooled_keys = write_entries(cache.pooled_keys, context.layer, places, pooled)
        return IndexerCache(pooled_keys, recent)
