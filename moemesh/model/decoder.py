"""The decoder-only language model that every family fills with its own layers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.model.batch import Batch, Capacity, Site
from moemesh.model.config import MAX_LAYERS, Config
from moemesh.model.layer_loop import for_each_layer
from moemesh.model.layers import RMSNorm, Vocabulary
from moemesh.model.moe import SparseMoE
from moemesh.model.residual import FEED_FORWARD, MIXER, Residual
from moemesh.model.weights import Scope

type Cache = list[Any]  # a tree of arrays for each kind of mixer

_VISION = ("vision_tower", "mm_projector", "visual")


class Decoder(nnx.Module):
    """Each layer runs one of `mixers` (attention, say) and then one of `feed_forwards`.

    Each of those modules serves the layers of its `scope`; one with no layers is left out.
    """

    def __init__(
        self,
        body: Scope,
        config: Config,
        mixers: Sequence[Any],
        feed_forwards: Sequence[Any],
        *,
        residual: Residual | None = None,
        head: str | tuple[str, ...] = "lm_head",
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        hidden, vocab = config.integer("hidden_size"), config.integer("vocab_size")
        epsilon, is_tied = config.positive("rms_norm_eps"), config.flag("tie_word_embeddings", default=False)
        layers, head_sources = body.in_layers(config.layers), (Scope(body.target) / head).sources("weight")
        # Of two tied tensors, a checkpoint may keep either or both.
        tied = head_sources if is_tied else []
        self.embed_tokens = Vocabulary(body, body.sources("embed_tokens.weight") + tied, vocab, hidden)
        self.residual = residual or Residual()
        self.input_layernorm = RMSNorm(layers / "input_layernorm", hidden, epsilon)
        self.mixers = nnx.List([module for module in mixers if module.scope.layers])
        self.post_attention_layernorm = RMSNorm(layers / "post_attention_layernorm", hidden, epsilon)
        self.feed_forwards = nnx.List([module for module in feed_forwards if module.scope.layers])
        self.norm = RMSNorm(body / "norm", hidden, epsilon)
        self.lm_head = nnx.data(None if is_tied else Vocabulary(body, head_sources, vocab, hidden))
        self.skipped = (*_skipped(layers, config), *(source.name for source in tied))
        self.embedding_scale, self.logit_scale = embedding_scale, logit_scale
        self.target, self.depth, self.vocab_size, self.hidden_size = body.target, len(config.layers), vocab, hidden
        self.max_context = max([config.max_positions, *(mixer.rope.reach for mixer in self.mixers if mixer.rope)])

    @property
    def moe_shape(self) -> tuple[int, int]:
        """The number of MoE layers, and of experts in each."""
        moe = next((module for module in self.feed_forwards if isinstance(module, SparseMoE)), None)
        return (len(moe.scope.layers), moe.router.experts) if moe else (0, 0)

    def cache_buffers(self, capacity: Capacity) -> Cache:
        return [mixer.cache_buffers(capacity) for mixer in self.mixers]

    def __call__(self, batch: Batch, cache: Cache) -> tuple[Array, Cache]:
        """The final hidden states [tokens, hidden], and the cache with this batch added."""
        mixer_kinds, mixer_entries = _find_layers(self.mixers, self.depth)
        feed_forward_kinds, feed_forward_entries = _find_layers(self.feed_forwards, self.depth)

        def run_layer(kind: tuple[int, int], layer: Array, carry: tuple[Array, Cache]) -> tuple[Array, Cache]:
            (mixer, feed_forward), state, cache, site = kind, carry[0], list(carry[1]), Site(batch, layer)
            with jax.named_scope("mixer"):
                x, write = self.residual.read(state, MIXER, site)
                x = self.input_layernorm(x, site)
                y, cache[mixer] = self.mixers[mixer](x, cache[mixer], Site(batch, mixer_entries[layer]))
                state = write(y)
            with jax.named_scope("feed_forward"):
                x, write = self.residual.read(state, FEED_FORWARD, site)
                x = self.post_attention_layernorm(x, site)
                return write(self.feed_forwards[feed_forward](x, Site(batch, feed_forward_entries[layer]))), cache

        state = self.residual.start(self.embedding_scale * self.embed_tokens.embed(batch.token_ids))
        kinds = list(zip(mixer_kinds, feed_forward_kinds, strict=True))
        state, cache = for_each_layer(kinds, run_layer, (state, cache))
        return self.norm(self.residual.finish(state, Site(batch)), Site(batch)), cache

    def logits(self, hidden: Array, rows: Array) -> Array:
        """float32 [len(hidden), vocab]; zeros past the first `rows`."""
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return head.score(hidden, rows) * self.logit_scale


def _skipped(layers: Scope, config: Config) -> list[str]:
    """The patterns of the checkpoint tensors that a text model does not need."""
    depth, quantization = len(config.layers), layers.target.quantization
    predictors = config.integer("num_nextn_predict_layers", "num_mtp_layers", default=0, low=0, high=MAX_LAYERS)
    return [
        "*.rotary_emb.inv_freq",
        *(f"{prefix}{part}.*" for part in _VISION for prefix in ("", "model.")),
        *(f"{path.format(layer=depth + extra)}.*" for path in layers.paths for extra in range(predictors)),
        *(quantization.skipped if quantization else ()),
    ]


def _find_layers(modules: Sequence[Any], depth: int) -> tuple[list[int], Array]:
    """For each layer, the module that serves it and the layer's entry in that module's stacks."""
    found = {
        layer: (kind, entry) for kind, module in enumerate(modules) for entry, layer in enumerate(module.scope.layers)
    }
    return [found[layer][0] for layer in range(depth)], jnp.array([found[layer][1] for layer in range(depth)])
