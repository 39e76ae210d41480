"""A draft head: from the model's state at token t, and token t + 1, it guesses token t + 2."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.model.batch import Batch, LayerContext
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder, LayeredModel, Name
from moemesh.model.heads.joints import Joint, StreamSum
from moemesh.model.layer_stack import Cache, LayerStack
from moemesh.model.layers import RMSNorm, Vocabulary
from moemesh.model.matrix_stack import tensor_names
from moemesh.model.streams.hyper_connections import HyperConnections
from moemesh.model.streams.residual import Residual, ResidualStream
from moemesh.model.sublayers import Sublayer
from moemesh.model.weights import Scope
from moemesh.type_aliases import PyTree

# Some checkpoints repeat the model's embedding and output head under the draft head's names.
_REPEATED = ("embed_tokens.*", "shared_head.head.*")


class HeadOutput(NamedTuple):
    hidden: Array  # float32 [tokens, hidden], after the head's final norm. The model's `logits` takes it
    state: Array  # float32 [tokens, state_width], with which the head guesses one token further
    cache: Cache  # with the batch added


class DraftHead(LayeredModel):
    """A joint, decoder layers with a cache of their own, and a final norm. The output head is the model's.

    Args:
        scope: that of all its tensors.
        final_norm: its name in `scope`.
        embedding: its name in `scope`, if the head does not use the model's.
        zero_centered: whether the final norm's gain is 1 + its weight.
        skipped: patterns, within `scope`, of tensors that it does not need.
        has_own_names: false if its tensors are named as the model's first layer is, so that no update can mean it.
    """

    def __init__(
        self,
        scope: Scope,
        config: Config,
        joint: Joint,
        layers: LayerStack,
        *,
        final_norm: Name,
        embedding: Name | None = None,
        zero_centered: bool = False,
        skipped: Sequence[str] = (),
        has_own_names: bool = True,
    ) -> None:
        self.hidden_size = config.integer("hidden_size")
        self.vocab_size = config.integer("vocab_size")
        epsilon = config.positive("rms_norm_eps")

        embed_tokens = None
        if embedding is not None:
            embed_tokens = Vocabulary(scope, (scope / embedding).sources("weight"), self.vocab_size, self.hidden_size)
        self.embed_tokens = nnx.data(embed_tokens)
        self.joint = joint
        self.layers = layers
        self.norm = RMSNorm(scope / final_norm, self.hidden_size, epsilon, zero_centered=zero_centered)

        self.target = scope.target
        self.has_own_names = has_own_names
        self.prefixes = tuple(f"{path}." for path in scope.paths)
        unread = () if scope.target.quantization is None else scope.target.quantization.skipped
        self.skipped = (*(scope / (*_REPEATED, *skipped)).paths, "*.rotary_emb.inv_freq", *unread)

    @property
    def state_width(self) -> int:
        return self.joint.state_width

    def owns(self, tensor: str) -> bool:
        """Whether a tensor of a checkpoint is under the head's names, whether or not the head reads it."""
        return tensor.startswith(self.prefixes)

    def is_among(self, tensors: Container[str]) -> bool:
        """Whether a checkpoint has the head. Its config does not say: many declare one that was never saved."""
        return any(name in tensors for name in tensor_names(self.joint.enorm.weight.origin.sources, layer=0))

    def state_of(self, hidden: Array, stream: PyTree) -> Array:
        """[tokens, state_width]: what the head takes from the results of the model's `forward_with_stream`."""
        return self.joint.state_of(hidden, stream)

    def forward(self, model: Decoder, batch: Batch, state: Array, cache: Cache) -> HeadOutput:
        """Runs a step. The entry at position t has the state at t, and in `batch.token_ids` the token at t + 1."""
        batch = batch._replace(adapters=None)
        table = model.embed_tokens if self.embed_tokens is None else self.embed_tokens
        carry = self.layers(self._start_stream(batch, table.embed(batch.token_ids), state), batch, cache)
        return self._finish_stream(carry.stream, batch, carry.cache)

    def forward_whole(self, batch: Batch, embeddings: Array, state: Array) -> HeadOutput:
        """The same for whole sequences, with gradients and no cache. It is given the tokens' embeddings."""
        stream, _ = self.layers.run_whole(self._start_stream(batch, embeddings, state), batch, traces=False)
        return self._finish_stream(stream, batch, cache=[])

    def _start_stream(self, batch: Batch, embeddings: Array, state: Array) -> PyTree:
        joined = self.joint(embeddings, state.astype(jnp.float32), LayerContext(batch))
        if joined.ndim == 3:  # [tokens, streams, hidden]: a joint for hyper-connections gives each stream its own
            return joined
        return self.layers.residual.start(joined, batch.kernel_version(self.target.kernels.residual))

    def _finish_stream(self, stream: PyTree, batch: Batch, cache: Cache) -> HeadOutput:
        version = batch.kernel_version(self.target.kernels.residual)
        hidden = self.layers.residual.finish(stream, self.norm.for_kernels(jnp.float32), LayerContext(batch), version)
        return HeadOutput(hidden, self.state_of(hidden, stream), cache)


def head_layers(
    body: Scope,
    config: Config,
    sublayers: Sequence[Sublayer],
    residual: ResidualStream[PyTree] | None = None,
    *,
    zero_centered: bool = False,
) -> LayerStack:
    """A head's layers, from the arguments that a `Decoder` takes for its own. `config` counts the head's."""
    residual = Residual() if residual is None else residual
    return LayerStack(body.in_layers(config.layers), config, sublayers, residual, zero_centered=zero_centered)


def check_fit(head: DraftHead, model: Decoder, config: Config) -> None:
    """Refuses a head that was made for another model. `config` is the head's."""
    for name in ("hidden_size", "vocab_size"):
        if getattr(head, name) != getattr(model, name):
            raise config.error(f"the head has {name}={getattr(head, name)}, but the model has {getattr(model, name)}")

    residual = model.layers.residual
    streams = residual.streams if isinstance(residual, HyperConnections) else 1
    if isinstance(head.joint, StreamSum) and head.joint.streams != streams:
        raise config.error(f"the head reads {head.joint.streams} residual streams, but the model has {streams}")
