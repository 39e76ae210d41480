"""Multi-head latent attention (MLA). All heads share one short vector for each token, and only that is cached.

It runs in absorbed form: the matrix that would expand the latent into keys is applied to the queries, and
the one for values to the attended latent.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.attention import EntryLayout, paged_attention, plan_attention, write_entries
from moemesh.kernels.packed import take_rows
from moemesh.kernels.precision import einsum
from moemesh.kernels.sparse_attention import sparse_attention
from moemesh.model.attention import paged_buffer
from moemesh.model.batch import Batch, Capacity, Site
from moemesh.model.config import Config
from moemesh.model.indexer import Indexer
from moemesh.model.layers import Linear, RMSNorm, project
from moemesh.model.rope import Rope, latent_softmax_gain
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import Axis


class LatentAttention(nnx.Module):
    """`epsilon` is that of the two inner norms, which in most families do not follow the config."""

    def __init__(
        self, scope: Scope, config: Config, *, rotary: bool, epsilon: float = 1e-6, indexer: Indexer | None = None
    ) -> None:
        hidden = Axis("hidden", config.integer("hidden_size"))
        heads = config.integer("num_attention_heads")
        own = config.integer("qk_nope_head_dim")
        shared = config.integer("qk_rope_head_dim", low=0)
        rank = config.integer("kv_lora_rank")
        value = config.integer("v_head_dim")
        bias = config.flag("attention_bias", default=False)
        config.require(num_key_value_heads=heads)
        scope.target.mesh.check_heads(heads)

        def per_head(width: int) -> Axis:
            return Axis("heads", heads * width, width)

        self.q_norm: RMSNorm | None
        self.q_b_proj: Linear | None
        if config.has("q_lora_rank"):
            narrow = Axis("query_latent", config.integer("q_lora_rank"))
            self.q_proj = Linear(scope / "q_a_proj", narrow, hidden, bias=bias)
            self.q_norm = RMSNorm(scope / "q_a_layernorm", narrow.size, epsilon)
            self.q_b_proj = Linear(scope / "q_b_proj", per_head(own + shared), narrow)
        else:
            self.q_proj = Linear(scope / "q_proj", per_head(own + shared), hidden)
            self.q_norm = self.q_b_proj = nnx.data(None)
        self.kv_a_proj = Linear(scope / "kv_a_proj_with_mqa", Axis("entry", rank + shared), hidden, bias=bias)
        self.kv_norm = RMSNorm(scope / "kv_a_layernorm", rank, epsilon)
        self.kv_b_proj = Linear(scope / "kv_b_proj", per_head(own + value), Axis("latent", rank))
        has_gate = config.flag("mla_use_output_gate", default=False)
        self.g_proj = Linear(scope / "g_proj", per_head(value), hidden) if has_gate else nnx.data(None)
        self.o_proj = Linear(scope / "o_proj", hidden, per_head(value), bias=bias)
        self.indexer = nnx.data(indexer)
        self.rope = Rope.read(config, shared, config.flag("rope_interleave", default=True)) if rotary else None
        self.scale = (own + shared) ** -0.5 * (latent_softmax_gain(config) if rotary else 1)
        self.heads = heads
        self.scope = scope
        self.own = own
        self.shared = shared
        self.rank = rank

    def cache_buffers(self, capacity: Capacity) -> tuple[Any, Any]:
        pages = paged_buffer(self.scope, capacity, Axis("one", 1), self.rank + self.shared)
        return pages, self.indexer.cache_buffers(capacity) if self.indexer else None

    def plan(self, batch: Batch) -> Any:
        if self.indexer is not None:
            return None
        target = self.scope.target
        version = Site(batch).version(target.kernels.attention)
        return plan_attention(batch.sequences, 1, self.heads // target.mesh.tp, version=version)

    def __call__(self, x: Array, cache: tuple[Array, Any], site: Site) -> tuple[Array, tuple[Array, Any]]:
        pages, index_cache = cache
        batch = site.batch
        target = self.scope.target
        gates = [] if self.g_proj is None else [self.g_proj]
        q, entry, *gate = project(x, site, self.q_proj, self.kv_a_proj, *gates)
        if self.q_norm is not None and self.q_b_proj is not None:
            query_latent = self.q_norm(q, site)
            q = self.q_b_proj(query_latent, site)
        q_own, q_shared = jnp.split(q.reshape(len(x), -1, self.own + self.shared), [self.own], axis=-1)
        latent, k_shared = jnp.split(entry[:, None], [self.rank], axis=-1)  # each [tokens, 1, width]
        if self.rope is not None:
            q_shared = self.rope(q_shared, batch.positions)
            k_shared = self.rope(k_shared, batch.positions)
        entry = jnp.concatenate([self.kv_norm(latent, site), k_shared], axis=-1)
        pages = write_entries(pages, site.layer, batch.places, entry)

        q = jnp.concatenate([self._absorb(q_own, site, into_queries=True), q_shared], axis=-1)
        arguments = self.scale * q[:, None], pages, site.layer, batch.sequences, EntryLayout(0, self.rank)
        if self.indexer is None:
            attended = paged_attention(*arguments, site.plan, version=site.version(target.kernels.attention))
        else:
            index, index_cache = self.indexer(x, query_latent, index_cache, site)
            attended = sparse_attention(
                *arguments, index, self.indexer.budget, version=site.version(target.kernels.sparse_attention)
            )
        y = self._absorb(attended[:, 0], site, into_queries=False).reshape(len(x), -1)
        if gate:
            y *= jax.nn.sigmoid(gate[0])
        return self.o_proj(y, site), (pages, index_cache)

    def _absorb(self, x: Array, site: Site, *, into_queries: bool) -> Array:
        """Takes x [tokens, heads, width] through the key part of `kv_b_proj` backwards, or through its value part."""
        stack = self.kv_b_proj.stack
        adapters = site.batch.adapters
        dtype = self.scope.target.dtype

        def by_head(y: Array, matrix: Array) -> Array:
            to_key, to_value = jnp.split(matrix.reshape(x.shape[1], -1, matrix.shape[1]), [self.own], axis=1)
            if into_queries:  # heads first: JAX 0.11.2 cannot run "->thr" in bfloat16 on a CPU
                return einsum("thd,hdr->htr", y, to_key, dtype).swapaxes(0, 1)
            return einsum("thr,hvr->thv", y, to_value, dtype)

        y = by_head(x, take_rows(stack, site.layer, 0, stack.shape[1]))
        if adapters is None or self.kv_b_proj.name not in adapters.factors:
            return y
        a, b = (factor[site.layer] for factor in adapters.factors[self.kv_b_proj.name][:2])
        if into_queries:
            return y + einsum("thk,kr->thr", adapters.own_part(by_head(x, b)), a, dtype)
        return y + by_head(adapters.own_part(einsum("thr,kr->thk", x, a, dtype)), b)
