"""GLM's indexer, which keeps one key for each pool of consecutive tokens and scores the pools for a query."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.attention import write_entries
from moemesh.kernels.residual import rms_normalize
from moemesh.kernels.sparse_attention import Index
from moemesh.kernels.window import recent_rows
from moemesh.model.attention import paged_buffer
from moemesh.model.batch import PAGE_SIZE, Capacity, Site
from moemesh.model.config import Config
from moemesh.model.layers import Linear, project
from moemesh.model.weights import Buffer, Scope
from moemesh.sharding.mesh import Axis

NORM_EPSILON = 1e-6


class Indexer(nnx.Module):
    """Every device of a tensor group runs all of it, so all choose the same pools."""

    def __init__(self, scope: Scope, config: Config) -> None:
        hidden = Axis("hidden", config.integer("hidden_size"))
        width = Axis("key", config.integer("index_head_dim"))
        heads = config.integer("index_n_heads")
        query_latent = Axis("query_latent", config.integer("q_lora_rank"))
        pool = config.integer("index_kpool", default=16)
        tokens = config.integer("index_topk")
        config.require(index_kpool_always_select_tail=True, index_kpool_compress=True)
        if PAGE_SIZE % pool or tokens % pool:
            raise config.error(f"index_kpool={pool} must divide both {PAGE_SIZE} and index_topk={tokens}")
        self.wq_b = Linear(scope / "wq_b", Axis("index_queries", heads * width.size), query_latent)
        self.wk = Linear(scope / "wk", width, hidden)
        self.k_gain = scope.weight("k_norm.weight", width, dtype=jnp.float32, fill=1.0)
        self.k_bias = scope.weight("k_norm.bias", width, dtype=jnp.float32)
        self.weights_proj = Linear(scope / "weights_proj", Axis("index_heads", heads), hidden, quantize=False)
        self.pool_gate = Linear(scope, width, hidden, name="index_kpool_compress_gate", quantize=False)
        self.pool_bias = scope.weight("index_kpool_compress_ape", Axis("pool", pool), width, dtype=jnp.float32)
        self.scope = scope
        self.width = width.size
        self.pool = pool
        self.budget = tokens // pool

    def cache_buffers(self, capacity: Capacity) -> tuple[Buffer, Buffer]:
        """The keys of whole pools, in pages; and each sequence's latest keys and gates, for its unfinished pool."""
        pooled = replace(capacity, page_size=capacity.page_size // self.pool)
        latest = Axis("recent", max(self.pool - 1, 1)), Axis("key_and_gate", 2 * self.width)
        return paged_buffer(self.scope, pooled, Axis("one", 1), self.width), self.scope.state_buffer(capacity, *latest)

    def __call__(
        self, x: Array, query_latent: Array, cache: tuple[Array, Array], site: Site
    ) -> tuple[Index, tuple[Array, Array]]:
        pooled_keys, histories = cache
        batch = site.batch
        key, gate, weights = project(x, site, self.wk, self.pool_gate, self.weights_proj)
        key = rms_normalize(key - key.mean(-1, keepdims=True), NORM_EPSILON)
        key = key * self.k_gain[site.layer] + self.k_bias[site.layer]

        # Each token pools the window that ends with it; only those that complete a pool are stored.
        window, histories = recent_rows(jnp.concatenate([key, gate], -1), histories, site.layer, batch.sequences)
        keys, gates = jnp.split(jnp.stack(window[-self.pool :], axis=1), 2, axis=-1)  # each [tokens, pool, width]
        pooled = (jax.nn.softmax(gates + self.pool_bias[site.layer], axis=1) * keys).sum(1, keepdims=True)
        places = jnp.where(batch.positions % self.pool == self.pool - 1, batch.places // self.pool, -1)
        pooled_keys = write_entries(pooled_keys, site.layer, places, pooled)

        # The reference also scales the scores, which does not change their order.
        queries = self.wq_b(query_latent, site).reshape(len(x), -1, self.width)
        return Index(queries, weights, pooled_keys), (pooled_keys, histories)
