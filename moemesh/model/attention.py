"""Grouped-query attention with rotary embeddings."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.attention import EntryLayout, paged_attention, plan_attention, write_entries
from moemesh.model.batch import Batch, Capacity, Site
from moemesh.model.config import Config
from moemesh.model.layers import Linear, RMSNorm, project
from moemesh.model.rope import Rope, Rotation
from moemesh.model.weights import Buffer, Scope
from moemesh.sharding.mesh import Axis


class Attention(nnx.Module):
    def __init__(
        self,
        scope: Scope,
        config: Config,
        *,
        qk_norm: bool = False,
        output_bias: bool = True,  # whether `attention_bias` covers the output too
        partial_rope: bool = False,
        scale: float | None = None,
    ) -> None:
        hidden = Axis("hidden", config.integer("hidden_size"))
        heads = config.integer("num_attention_heads")
        kv_heads = config.integer("num_key_value_heads", default=heads)
        width = config.integer("head_dim", default=hidden.size // heads)
        if heads % kv_heads:
            raise config.error(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
        scope.target.mesh.check_heads(heads, kv_heads)
        query_axis = Axis("heads", heads * width, width)
        kv_axis = Axis("kv_heads", kv_heads * width, width)
        bias = config.flag("attention_bias", default=False)
        epsilon = config.positive("rms_norm_eps")

        self.q_proj = Linear(scope / "q_proj", query_axis, hidden, bias=bias)
        self.k_proj = Linear(scope / "k_proj", kv_axis, hidden, bias=bias)
        self.v_proj = Linear(scope / "v_proj", kv_axis, hidden, bias=bias)
        self.o_proj = Linear(scope / "o_proj", hidden, query_axis, bias=bias and output_bias)
        self.q_norm = RMSNorm(scope / "q_norm", width, epsilon) if qk_norm else nnx.data(None)
        self.k_norm = RMSNorm(scope / "k_norm", width, epsilon) if qk_norm else nnx.data(None)
        self.rope = Rope.read(config, width, is_partial=partial_rope)
        self.scale = width**-0.5 if scale is None else scale
        self.scope = scope
        self.heads = heads
        self.kv_heads = kv_heads
        self.width = width

    def cache_buffers(self, capacity: Capacity) -> Buffer:
        return paged_buffer(self.scope, capacity, Axis("kv_heads", self.kv_heads), 2 * self.width)

    def plan(self, batch: Batch) -> tuple[Rotation, Any]:
        """What all layers share: the rotation of each token, and the kernel's plan."""
        kv_heads = max(self.kv_heads // self.scope.target.mesh.tp, 1)
        heads = self.heads // self.scope.target.mesh.tp // kv_heads
        version = Site(batch).version(self.scope.target.kernels.attention)
        rotation = self.rope.rotation(batch.positions)
        return rotation, plan_attention(batch.sequences, kv_heads, heads, version=version)

    def __call__(self, x: Array, cache: Array, site: Site) -> tuple[Array, Array]:
        tokens = len(x)
        batch = site.batch
        rotation, plan = site.plan
        projected = project(x, site, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (y.reshape(tokens, -1, self.width) for y in projected)  # [tokens, heads, width]
        if self.q_norm is not None and self.k_norm is not None:
            q = self.q_norm(q, site)
            k = self.k_norm(k, site)
        q = self.rope.rotate(q, rotation)
        k = self.rope.rotate(k, rotation)
        cache = write_entries(cache, site.layer, batch.places, jnp.concatenate([k, v], axis=-1))
        q = self.scale * q.reshape(tokens, k.shape[1], -1, self.width)  # [tokens, kv_heads, heads each, width]
        layout = EntryLayout(self.width, self.width)
        version = site.version(self.scope.target.kernels.attention)
        attended = paged_attention(q, cache, site.layer, batch.sequences, layout, plan, version=version)
        return self.o_proj(attended.reshape(tokens, -1), site), cache


def paged_buffer(scope: Scope, capacity: Capacity, heads: Axis, width: int) -> Buffer:
    """[layers, pages, page_size, heads, width]"""
    pages = Axis("pages", capacity.pages * scope.target.mesh.rows)
    return scope.buffer(pages, Axis("page_size", capacity.page_size), heads, Axis("entry", width))
