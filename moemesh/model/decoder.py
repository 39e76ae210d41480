"""The decoder-only language model that every family fills with its own layers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from moemesh.kernels.layer_loop import for_each_layer, set_entry
from moemesh.kernels.residual import Norm
from moemesh.kernels.selection import MOSAIC_VERSIONS
from moemesh.model.batch import PAGE_SIZE, Batch, Capacity, Site
from moemesh.model.config import MAX_LAYERS, Config
from moemesh.model.layers import RMSNorm, Vocabulary
from moemesh.model.moe import SparseMoE
from moemesh.model.residual import FEED_FORWARD, MIXER, Residual, ResidualStream
from moemesh.model.weights import Scope
from moemesh.sharding.exchange import own_share

type Cache = list[Any]  # a tree of arrays for each kind of mixer
type Carry = tuple[Any, Cache, Any]  # the residual stream's state, the cache, and the slots if there are experts

# The names of the tensors that only images need start so.
VISION_PREFIXES = tuple(
    f"{body}{part}." for part in ("vision_tower", "mm_projector", "visual") for body in ("", "model.")
)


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
        residual: ResidualStream[Any] | None = None,
        head: str | tuple[str, ...] = "lm_head",
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        hidden = config.integer("hidden_size")
        vocab = config.integer("vocab_size")
        epsilon = config.positive("rms_norm_eps")
        is_tied = config.flag("tie_word_embeddings", default=False)
        layers = body.in_layers(config.layers)
        embedding_sources = body.sources("embed_tokens.weight")
        head_sources = (Scope(body.target) / head).sources("weight")
        self.embedding_names = tuple(source.name for source in embedding_sources)
        self.head_names = tuple(source.name for source in head_sources)
        # Of two tied tensors, a checkpoint may keep either or both.
        tied = head_sources if is_tied else []
        self.embed_tokens = Vocabulary(body, embedding_sources + tied, vocab, hidden)
        self.residual = residual or Residual()
        self.input_layernorm = RMSNorm(layers / "input_layernorm", hidden, epsilon)
        self.mixers = nnx.List([module for module in mixers if module.scope.layers])
        self.post_attention_layernorm = RMSNorm(layers / "post_attention_layernorm", hidden, epsilon)
        self.feed_forwards = nnx.List([module for module in feed_forwards if module.scope.layers])
        self.norm = RMSNorm(body / "norm", hidden, epsilon)
        self.lm_head = nnx.data(None if is_tied else Vocabulary(body, head_sources, vocab, hidden))
        self.skipped = (*_skipped(layers, config), *(source.name for source in tied))
        self.embedding_scale = embedding_scale
        self.logit_scale = logit_scale
        self.target = body.target
        self.depth = len(config.layers)
        self.vocab_size = vocab
        self.hidden_size = hidden
        self.max_context = max([config.max_positions, *(mixer.rope.reach for mixer in self.mixers if mixer.rope)])
        config.require(is_causal=True, per_layer_config={})  # transformers heeds these in every family

    @property
    def moe(self) -> SparseMoE | None:
        return next((module for module in self.feed_forwards if isinstance(module, SparseMoE)), None)

    @property
    def moe_layers(self) -> tuple[int, ...]:
        return self.moe.scope.layers if self.moe else ()

    @property
    def moe_shape(self) -> tuple[int, int]:
        """The number of MoE layers, and of experts in each."""
        return len(self.moe_layers), self.moe.router.experts if self.moe else 0

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer keeps a state for each sequence, which unlike pages cannot be rewound."""
        return any(
            buffer.is_per_request for buffer in jax.tree.leaves(self.cache_buffers(Capacity(1, PAGE_SIZE, 1, 1)))
        )

    def cache_buffers(self, capacity: Capacity) -> Cache:
        return [mixer.cache_buffers(capacity) for mixer in self.mixers]

    def __call__(self, batch: Batch, cache: Cache) -> tuple[Array, Cache, Array | None]:
        """Runs a batch.

        Returns:
            The final hidden states [tokens, hidden]; the cache with this batch added; and the slots that this
            device's share of the tokens went to, [moe_layers, tokens, top_k].
        """
        static_loops = self.target.kernels.static_loops
        version = Site(batch).version(self.target.kernels.residual)
        # Matmuls round their inputs. On a GPU the norm's kernel does it for them, unless a router takes float32.
        dtype = self.target.dtype if version in MOSAIC_VERSIONS else jnp.float32
        is_router_float32 = self.moe is not None and self.moe.router.gate.weight.dtype == jnp.float32
        mixer_norm = _norm(self.input_layernorm, dtype)
        feed_forward_norm = _norm(self.post_attention_layernorm, jnp.float32 if is_router_float32 else dtype)
        plans = [mixer.plan(batch) for mixer in self.mixers]

        def run_layer(kind: tuple[int, int], layer: Array, carry: Carry) -> Carry:
            mixer_kind, feed_forward_kind = kind
            state, cache, slots = carry
            site = Site(batch, layer)
            with jax.named_scope("mixer"):
                mixer = self.mixers[mixer_kind]
                mixer_site = Site(batch, _entry(mixer.scope.layers, layer), plans[mixer_kind])
                x, write = self.residual.read(state, MIXER, mixer_norm, site, version)
                cache = list(cache)
                y, cache[mixer_kind] = mixer(x, cache[mixer_kind], mixer_site)
                state = write(y)
            with jax.named_scope("feed_forward"):
                feed_forward = self.feed_forwards[feed_forward_kind]
                entry = _entry(feed_forward.scope.layers, layer)
                x, write = self.residual.read(state, FEED_FORWARD, feed_forward_norm, site, version)
                y = feed_forward(x, Site(batch, entry))
                if feed_forward is self.moe:
                    y, chosen = y
                    slots = set_entry(slots, entry, chosen, static_loops=static_loops)
                return write(y), cache, slots

        def run_to_differentiate(kind: tuple[int, int], layer: Array, state: Any) -> Any:
            """No later step will read the cache, so only each layer's input is kept for the backward pass."""
            return jax.checkpoint(lambda state: run_layer(kind, layer, (state, cache, slots))[0])(state)

        state = self.residual.start(self.embedding_scale * self.embed_tokens.embed(batch.token_ids), version)
        kinds = [(_kind(self.mixers, layer), _kind(self.feed_forwards, layer)) for layer in range(self.depth)]
        share = len(own_share(batch.token_ids))
        slots = jnp.zeros((self.moe_shape[0], share, self.moe.router.rule.top_k), jnp.int32) if self.moe else None
        if batch.is_training:
            state = for_each_layer(kinds, run_to_differentiate, state, is_differentiable=True)
        else:
            state, cache, slots = for_each_layer(kinds, run_layer, (state, cache, slots), static_loops=static_loops)
        return self.residual.finish(state, _norm(self.norm, jnp.float32), Site(batch), version), cache, slots

    def logits(self, hidden: Array, rows: Array) -> Array:
        """float32 [len(hidden), vocab]; zeros past the first `rows`."""
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return head.score(hidden, rows) * self.logit_scale


def _skipped(layers: Scope, config: Config) -> list[str]:
    """The patterns of the checkpoint tensors that a text model does not need."""
    depth = len(config.layers)
    quantization = layers.target.quantization
    predictors = config.integer("num_nextn_predict_layers", "num_mtp_layers", default=0, low=0, high=MAX_LAYERS)
    return [
        "*.rotary_emb.inv_freq",
        *(f"{prefix}*" for prefix in VISION_PREFIXES),
        *(f"{path.format(layer=depth + extra)}.*" for path in layers.paths for extra in range(predictors)),
        *(quantization.skipped if quantization else ()),
    ]


def _norm(module: RMSNorm, dtype: DTypeLike) -> Norm:
    return Norm(module.weight[...], module.epsilon, dtype)


def _kind(modules: Sequence[Any], layer: int) -> int:
    """Which of the modules serves a layer."""
    return next(kind for kind, module in enumerate(modules) if layer in module.scope.layers)


def _entry(layers: tuple[int, ...], layer: Array) -> Array:
    """A layer's place in the stacks of a module that serves `layers`, which are in order."""
    if layers == tuple(range(layers[0], layers[-1] + 1)):
        return layer - layers[0]
    return jnp.asarray(np.searchsorted(layers, np.arange(layers[-1] + 1)), jnp.int32)[layer]
