"""Latent attention in which a token sees only the earlier tokens that an indexer chooses for it."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.sparse_attention import Choice, ScoringPlan, Source, attend_to_chosen
from moemesh.model.batch import Batch, LayerContext, VariesByLayer
from moemesh.model.blocks import MixerOutput
from moemesh.model.cache import CacheBuffer, CacheKind, Capacity
from moemesh.model.config import Config
from moemesh.model.mixers.cache_format import attention_version, multiplied
from moemesh.model.mixers.indexer import Indexer
from moemesh.model.mixers.latent_attention import LatentMixer
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import Axis
from moemesh.type_aliases import PyTree


class SparseCache[T](NamedTuple):
    pages: T  # the latents, of all the layers
    indexer: PyTree  # the indexer's own, of the layers that it serves


class SparseAttention(LatentMixer[SparseCache[Array], ScoringPlan | None], VariesByLayer):
    """A layer that the indexer does not serve reuses the choice of the layer before it, which is handed over.

    Args:
        rotary, epsilon, gate: as for `LatentMixer`.
        sinks: the spellings of a tensor with a score for each head, which joins the softmax and has no value.
    """

    def __init__(
        self,
        scope: Scope,
        config: Config,
        indexer: Indexer[PyTree],
        *,
        rotary: bool,
        epsilon: float = 1e-6,
        gate: tuple[str, ...] = (),
        sinks: tuple[str, ...] = (),
    ) -> None:
        super().__init__(scope, config, rotary=rotary, epsilon=epsilon, gate=gate)
        self.indexer = indexer
        self.shares_choices = indexer.scope.layers != scope.layers

        sink_weight = None
        if sinks:
            sources = [source for name in sinks for source in scope.sources(name)]
            sink_weight = scope.weight(sources, Axis("heads", self.heads), dtype=jnp.float32, published=jnp.float32)
        self.sinks = nnx.data(sink_weight)

    @property
    def cache_kind(self) -> CacheKind:
        return CacheKind.PAGES | self.indexer.cache_kind

    @property
    def has_indexer(self) -> bool:
        return True

    def tokens_seen(self, context_length: int) -> int:
        return min(context_length, self.indexer.budget * self.indexer.pool_size)

    def variant(self, model_layer: int) -> bool:
        """Whether the layer makes a choice of its own."""
        return model_layer in self.indexer.scope.layers

    def cache_buffers(self, capacity: Capacity) -> SparseCache[CacheBuffer]:
        return SparseCache(self.pages_buffer(capacity), self.indexer.cache_buffers(capacity))

    def plan(self, batch: Batch) -> ScoringPlan | None:
        return self.indexer.plan(batch)

    def first_handover(self, batch: Batch) -> Choice | None:
        return self.indexer.empty_choice(batch) if self.shares_choices else None

    def __call__(
        self, x: Array, cache: SparseCache[Array], plan: ScoringPlan | None, context: LayerContext
    ) -> MixerOutput[SparseCache[Array]]:
        inputs = self.prepare(x, cache.pages, context)

        choice = context.handover
        indexer_cache = cache.indexer
        if self.variant(context.first_of_kind):
            assert inputs.query_latent is not None
            indexer_context = context.within(self.indexer.scope.layers)
            choice, indexer_cache = self.indexer(x, inputs.query_latent, indexer_cache, plan, indexer_context)

        source = Source(inputs.pages, context.layer, choice, self.indexer.pool_size)
        sinks = None if self.sinks is None else self.sinks[context.layer]
        version = attention_version(context.batch, self.scope.target, is_sparse=True)
        attended = attend_to_chosen(inputs.queries, [source], self.rank, sinks, version=version)
        attended = multiplied(attended, self.k_scale.of_all_layers(context.batch), context.layer)

        hidden = self.finish(attended, inputs, context)
        return MixerOutput(hidden, SparseCache(inputs.pages, indexer_cache), choice if self.shares_choices else None)
