"""The decoder-only language model that every family fills with its own blocks."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.model.batch import Batch, LayerContext
from moemesh.model.blocks import AnyMixer, FeedForward
from moemesh.model.cache import CacheKind, Capacity
from moemesh.model.config import MAX_LAYERS, Config
from moemesh.model.feed_forwards.moe import SparseMoE
from moemesh.model.layer_stack import Cache, LayerStack
from moemesh.model.layers import RMSNorm, Vocabulary
from moemesh.model.streams.residual import Residual, ResidualStream
from moemesh.model.sublayers import Sublayer
from moemesh.model.trace import Trace
from moemesh.model.weights import Scope, Target
from moemesh.type_aliases import PyTree

type Name = str | tuple[str, ...]  # one spelling, or several

# The names of the tensors that only images need start so.
VISION_PREFIXES = (
    "vision_tower.",
    "model.vision_tower.",
    "mm_projector.",
    "model.mm_projector.",
    "visual.",
    "model.visual.",
    "model.embed_vision.",
)


class DecoderOutput(NamedTuple):
    hidden: Array  # float32 [tokens, hidden], after the final norm
    cache: Cache  # with the batch added
    slots: Array | None  # int32 [moe_layers, this device's share of the tokens, top_k]; None without experts


class LayeredModel(nnx.Module):
    """What a decoder and a draft head have in common, which is all that loading and sizing need to know."""

    target: Target
    layers: LayerStack
    embed_tokens: Vocabulary | None
    skipped: tuple[str, ...]  # patterns of the tensors that loading may pass over

    @property
    def mixers(self) -> Sequence[AnyMixer]:
        return self.layers.mixers

    @property
    def feed_forwards(self) -> Sequence[FeedForward]:
        return self.layers.feed_forwards

    @property
    def moe(self) -> SparseMoE | None:
        """The block of all the MoE layers, if there are any."""
        return self.layers.moe

    @property
    def moe_layers(self) -> tuple[int, ...]:
        """The indices of the MoE layers among all layers."""
        return self.moe.scope.layers if self.moe else ()

    @property
    def moe_shape(self) -> tuple[int, int]:
        """The number of MoE layers, and of experts in each."""
        experts = self.moe.router.experts if self.moe else 0
        return len(self.moe_layers), experts

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer keeps a state for each sequence, which unlike pages cannot be rewound."""
        return any(CacheKind.STATE in mixer.cache_kind for mixer in self.mixers)

    @property
    def window(self) -> int | None:
        """The longest window of any layer, in tokens. None if no layer has one."""
        return max((mixer.window for mixer in self.mixers if mixer.window is not None), default=None)

    @property
    def has_indexer(self) -> bool:
        """Whether any layer chooses, by scores, which of the earlier tokens a token sees."""
        return any(mixer.has_indexer for mixer in self.mixers)

    def cache_buffers(self, capacity: Capacity) -> Cache:
        """Declares the cache, with a `CacheBuffer` in place of each array."""
        return [mixer.cache_buffers(capacity) for mixer in self.mixers]


class Decoder(LayeredModel):
    """An embedding, layers that each run `sublayers`, a final norm and an output head.

    Args:
        body: the scope of the embedding, the layers and the final norm.
        residual: how the blocks' outputs are joined; by default they are added up.
        embedding, final_norm: their names in `body`.
        head: its name, which is outside `body`.
        zero_centered: whether the gains of the sublayers' norms and of the final one are 1 + their weights.
        logit_cap: logits are bent by a tanh, so that they stay below this.
        skipped: patterns of further tensors that the text model does not need, such as those of a draft head.
    """

    embed_tokens: Vocabulary

    def __init__(
        self,
        body: Scope,
        config: Config,
        sublayers: Sequence[Sublayer],
        *,
        residual: ResidualStream[PyTree] | None = None,
        embedding: Name = "embed_tokens",
        final_norm: Name = "norm",
        head: Name = "lm_head",
        zero_centered: bool = False,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
        skipped: Sequence[str] = (),
    ) -> None:
        hidden = config.integer("hidden_size")
        vocab = config.integer("vocab_size")
        epsilon = config.positive("rms_norm_eps")
        is_tied = config.flag("tie_word_embeddings", default=False)
        layers = body.in_layers(config.layers)

        embedding_sources = (body / embedding).sources("weight")
        head_sources = (Scope(body.target) / head).sources("weight")
        tied_sources = head_sources if is_tied else []  # of two tied tensors, a checkpoint may keep either or both
        self.embed_tokens = Vocabulary(body, embedding_sources + tied_sources, vocab, hidden)
        residual = Residual() if residual is None else residual
        self.layers = LayerStack(layers, config, sublayers, residual, zero_centered=zero_centered)
        self.norm = RMSNorm(body / final_norm, hidden, epsilon, zero_centered=zero_centered)
        self.lm_head = nnx.data(None if is_tied else Vocabulary(body, head_sources, vocab, hidden, is_only_head=True))

        self.embedding_names = tuple(source.name for source in embedding_sources)
        self.head_names = tuple(source.name for source in head_sources)
        tied_names = self.head_names if is_tied else ()
        unneeded = _unneeded_tensors(layers, config)
        self.skipped = (*unneeded, *skipped, *tied_names)

        self.embedding_scale = embedding_scale
        self.logit_scale = logit_scale
        self.logit_cap = logit_cap
        self.target = body.target
        self.depth = len(config.layers)
        self.vocab_size = vocab
        self.hidden_size = hidden
        rope_reaches = [mixer.rope.reach for mixer in self.mixers if mixer.rope is not None]
        self.max_context = max([config.max_positions, *rope_reaches])
        config.require(is_causal=True, per_layer_config={})  # transformers heeds these in every family

    def forward(self, batch: Batch, cache: Cache) -> DecoderOutput:
        """Runs a step's batch through the embedding, all the layers and the final norm."""
        output, _ = self.forward_with_stream(batch, cache)
        return output

    def forward_with_stream(self, batch: Batch, cache: Cache) -> tuple[DecoderOutput, PyTree]:
        """Also gives the residual stream after the last layer, for `DraftHead.state_of`."""
        carry = self.layers(self._start_stream(batch), batch, cache)
        return DecoderOutput(self._finish_stream(carry.stream, batch), carry.cache, carry.slots), carry.stream

    def forward_whole(self, batch: Batch, *, traces: bool) -> tuple[Array, Trace | None]:
        """The same for whole sequences, with gradients and no cache. Gives the final hidden states, and any trace."""
        stream, trace = self.layers.run_whole(self._start_stream(batch), batch, traces=traces)
        return self._finish_stream(stream, batch), trace

    def logits(self, hidden: Array, rows: Array, *, is_training: bool = False) -> Array:
        """Applies the output head to the first `rows` of `hidden`: float32 [len(hidden), vocab], zeros past those."""
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        logits = head.score(hidden, rows, is_training=is_training) * self.logit_scale
        if self.logit_cap is None:
            return logits
        return self.logit_cap * jnp.tanh(logits / self.logit_cap)

    def _start_stream(self, batch: Batch) -> PyTree:
        embeddings = self.embedding_scale * self.embed_tokens.embed(batch.token_ids)  # [tokens, hidden]
        return self.layers.residual.start(embeddings, batch.kernel_version(self.target.kernels.residual))

    def _finish_stream(self, stream: PyTree, batch: Batch) -> Array:
        version = batch.kernel_version(self.target.kernels.residual)
        return self.layers.residual.finish(stream, self.norm.for_kernels(jnp.float32), LayerContext(batch), version)


def _unneeded_tensors(layers: Scope, config: Config) -> list[str]:
    """The patterns of the checkpoint tensors that a text model does not need."""
    patterns = ["*.rotary_emb.inv_freq"]
    patterns += [f"{prefix}*" for prefix in VISION_PREFIXES]

    # The layers for multi-token prediction are numbered on from the model's own.
    depth = len(config.layers)
    mtp_layers = config.integer("num_nextn_predict_layers", "num_mtp_layers", default=0, low=0, high=MAX_LAYERS)
    for path in layers.paths:
        for layer in range(depth, depth + mtp_layers):
            patterns.append(f"{path.format(layer=layer)}.*")

    if layers.target.quantization is not None:
        patterns += layers.target.quantization.skipped
    return patterns
