"""The decoder-only language model that every family fills with its own layers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.model.batch import Batch, Capacity, Site
from moemesh.model.config import Config
from moemesh.model.layer_loop import for_each_layer
from moemesh.model.layers import RMSNorm, Vocabulary
from moemesh.model.moe import SparseMoE
from moemesh.model.weights import Scope, Source

type Cache = list[Any]  # a tree of arrays for each kind of mixer


class Decoder(nnx.Module):
    """Each layer runs one of `mixers` (attention, say) and then one of `feed_forwards`.

    Each of those modules serves the layers of its `scope`; one with no layers is left out. `skipped` holds
    the patterns of the checkpoint tensors that are not needed.
    """

    def __init__(
        self,
        root: Scope,
        config: Config,
        mixers: Sequence[Any],
        feed_forwards: Sequence[Any],
        *,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        hidden, vocab = config.integer("hidden_size"), config.integer("vocab_size")
        epsilon, is_tied = config.positive("rms_norm_eps"), config.flag("tie_word_embeddings", default=False)
        body, head = root / "model", root / "lm_head"
        layers = body.in_layers(config.layers)
        # Of two tied tensors, a checkpoint may keep either or both.
        tied = [Source(head.name("weight"))] if is_tied else []
        self.embed_tokens = Vocabulary(body / "embed_tokens", vocab, hidden, also=tied)
        self.input_layernorm = RMSNorm(layers / "input_layernorm", hidden, epsilon)
        self.mixers = nnx.List([module for module in mixers if module.scope.layers])
        self.post_attention_layernorm = RMSNorm(layers / "post_attention_layernorm", hidden, epsilon)
        self.feed_forwards = nnx.List([module for module in feed_forwards if module.scope.layers])
        self.norm = RMSNorm(body / "norm", hidden, epsilon)
        self.lm_head = nnx.data(None) if is_tied else Vocabulary(head, vocab, hidden)
        self.skipped = ("*.rotary_emb.inv_freq", *(source.name for source in tied))
        self.scales = embedding_scale, residual_scale, logit_scale
        self.target, self.depth, self.vocab_size, self.hidden_size = (
            root.target,
            len(config.layers),
            vocab,
            hidden,
        )
        self.max_context = max(config.max_positions, *(mixer.rope.reach for mixer in self.mixers))

    @property
    def moe_shape(self) -> tuple[int, int]:
        """The number of MoE layers, and of experts in each."""
        moe = next((module for module in self.feed_forwards if isinstance(module, SparseMoE)), None)
        return (len(moe.scope.layers), moe.router.experts) if moe else (0, 0)

    def cache_buffers(self, capacity: Capacity) -> Cache:
        return [mixer.cache_buffers(capacity) for mixer in self.mixers]

    def __call__(self, batch: Batch, cache: Cache) -> tuple[Array, Cache]:
        """The final hidden states [tokens, hidden], and the cache with this batch added."""
        embedding_scale, residual_scale, _ = self.scales
        mixer_kinds, mixer_entries = _find_layers(self.mixers, self.depth)
        feed_forward_kinds, feed_forward_entries = _find_layers(self.feed_forwards, self.depth)

        def run_layer(kind: tuple[int, int], layer: Array, state: tuple[Array, Cache]) -> tuple[Array, Cache]:
            (mixer, feed_forward), x, cache = kind, state[0], list(state[1])
            site = Site(batch, layer)
            with jax.named_scope("mixer"):
                normed = self.input_layernorm(x, site)
                y, cache[mixer] = self.mixers[mixer](normed, cache[mixer], Site(batch, mixer_entries[layer]))
                x += residual_scale * y
            with jax.named_scope("feed_forward"):
                normed = self.post_attention_layernorm(x, site)
                y = self.feed_forwards[feed_forward](normed, Site(batch, feed_forward_entries[layer]))
                return x + residual_scale * y, cache

        x = embedding_scale * self.embed_tokens.embed(batch.token_ids)
        x, cache = for_each_layer(list(zip(mixer_kinds, feed_forward_kinds, strict=True)), run_layer, (x, cache))
        return self.norm(x, Site(batch)), cache

    def logits(self, hidden: Array, rows: Array) -> Array:
        """float32 [len(hidden), vocab]; zeros past the first `rows`."""
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return head.score(hidden, rows) * self.scales[2]


def _find_layers(modules: Sequence[Any], depth: int) -> tuple[list[int], Array]:
    """For each layer, the module that serves it and the layer's entry in that module's stacks."""
    found = {
        layer: (kind, entry) for kind, module in enumerate(modules) for entry, layer in enumerate(module.scope.layers)
    }
    return [found[layer][0] for layer in range(depth)], jnp.array([found[layer][1] for layer in range(depth)])
