"""How a draft head joins the model's state at one token with the embedding of the next."""

from abc import ABC, abstractmethod

import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.model.batch import LayerContext
from moemesh.model.config import Config
from moemesh.model.layers import Linear, RMSNorm
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import Axis
from moemesh.sharding.tensor_group import join_shares
from moemesh.type_aliases import PyTree


class Joint(nnx.Module, ABC):
    """Normalises both inputs, and projects them to the input of the head's layer."""

    state_width: int

    def __init__(self, enorm: Scope, hnorm: Scope, config: Config, *, zero_centered: bool = False) -> None:
        self.hidden_size = config.integer("hidden_size")
        epsilon = config.positive("rms_norm_eps")
        self.enorm = RMSNorm(enorm, self.hidden_size, epsilon, zero_centered=zero_centered)
        self.hnorm = RMSNorm(hnorm, self.hidden_size, epsilon, zero_centered=zero_centered)
        self.wire_dtype = jnp.dtype(enorm.target.dtype)

    @abstractmethod
    def state_of(self, hidden: Array, stream: PyTree) -> Array:
        """What it takes [tokens, state_width], from a stream after the last layer and after the final norm."""

    @abstractmethod
    def __call__(self, embeddings: Array, state: Array, context: LayerContext) -> Array:
        """Joins [tokens, hidden] and [tokens, state_width]."""

    def _project(self, linear: Linear, x: Array, context: LayerContext) -> Array:
        """Each device of a tensor group computes some of the columns."""
        return join_shares(linear(x, context), self.hidden_size, self.wire_dtype, axis=1)


class Concatenation(Joint):
    """DeepSeek-V3's joint: one matrix over both, with the embedding first. `names` are within `scope`."""

    def __init__(
        self,
        scope: Scope,
        config: Config,
        names: tuple[str, str, str] = ("enorm", "hnorm", "eh_proj"),
        *,
        zero_centered: bool = False,
    ) -> None:
        enorm, hnorm, projection = (scope / name for name in names)
        super().__init__(enorm, hnorm, config, zero_centered=zero_centered)
        hidden = self.hidden_size
        self.eh_proj = Linear(projection, Axis("gathered", hidden), Axis("whole", 2 * hidden), quantize=False)
        self.state_width = hidden

    def state_of(self, hidden: Array, stream: PyTree) -> Array:
        return hidden

    def __call__(self, embeddings: Array, state: Array, context: LayerContext) -> Array:
        both = jnp.concatenate([self.enorm(embeddings, context), self.hnorm(state, context)], axis=1)
        return self._project(self.eh_proj, both, context)  # [tokens, hidden]


class StreamSum(Joint):
    """DeepSeek-V4's joint. It takes every stream before the final read, and adds the embedding's projection to each."""

    def __init__(self, scope: Scope, config: Config, streams: int) -> None:
        super().__init__(scope / "enorm", scope / "hnorm", config)
        axes = Axis("gathered", self.hidden_size), Axis("whole", self.hidden_size)
        self.e_proj = Linear(scope / "e_proj", *axes)
        self.h_proj = Linear(scope / "h_proj", *axes)
        self.streams = streams
        self.state_width = streams * self.hidden_size

    def state_of(self, hidden: Array, stream: PyTree) -> Array:
        return stream.reshape(len(stream), self.state_width)

    def __call__(self, embeddings: Array, state: Array, context: LayerContext) -> Array:
        embedded = self._project(self.e_proj, self.enorm(embeddings, context), context)  # [tokens, hidden]
        rows = self.hnorm(state.reshape(-1, self.hidden_size), context)  # [tokens * streams, hidden]
        of_rows = LayerContext(context.batch._replace(size=context.batch.size * self.streams))
        projected = self._project(self.h_proj, rows, of_rows)
        return projected.reshape(-1, self.streams, self.hidden_size) + embedded[:, None]  # [tokens, streams, hidden]
