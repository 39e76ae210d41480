"""What the recurrent layers share. A sequence's state has one size, however long the sequence is."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.convolution import Filters, Part, convolve
from moemesh.kernels.delta_rule import DeltaInputs, delta_rule
from moemesh.kernels.hopper import WGMMA_ROWS
from moemesh.model.batch import Batch, LayerContext
from moemesh.model.blocks import Mixer
from moemesh.model.cache import ONE, CacheBuffer, CacheKind, Capacity, rule_buffer, state_buffer
from moemesh.model.fused_axis import FusedAxis
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import Axis

MAX_TAPS = 64
WHOLE_TILES = 2 * WGMMA_ROWS  # rows; a projection is stored padded to these, so that a GPU need not pad a copy


class RecurrentCache[T](NamedTuple):
    """A mixer only hands these to kernels, since in a step with guesses each is `Logged`."""

    states: T  # float32 [layers, request_slots, heads, key width, value width]
    conv_inputs: T  # [layers, request_slots, taps - 1, ...]: the latest queries, keys and values, before convolution


class RecurrentMixer(Mixer[RecurrentCache[Array], None]):
    """A mixer that keeps a state for each sequence, and nothing for each token."""

    @property
    def cache_kind(self) -> CacheKind:
        return CacheKind.STATE

    def plan(self, batch: Batch) -> None:
        """Its layers have nothing to share."""


@dataclass(frozen=True)
class HeadGroups:
    """The sizes of a layer's heads, over all devices. The consecutive heads of a group share a query and a key."""

    heads: int
    groups: int
    key_width: int
    value_width: int

    @property
    def group_size(self) -> int:
        return self.heads // self.groups

    @property
    def group_width(self) -> int:
        """The values of a group's heads, side by side."""
        return self.group_size * self.value_width

    @property
    def head_axis(self) -> Axis:
        return Axis("heads", self.heads)

    @property
    def key_axis(self) -> Axis:
        """With fewer groups than devices, each device has a copy of the one that its heads use."""
        return Axis("kv_heads", self.groups * self.key_width, self.key_width)

    @property
    def value_axis(self) -> Axis:
        return Axis("heads", self.heads * self.value_width, self.value_width)


class GroupedRecurrence(RecurrentMixer):
    """The frame of Gated DeltaNet and Mamba-2: one convolution, and then a rule with one decay for each head.

    Args:
        channels: of the convolution.
    """

    corrects: bool  # as for `delta_rule`

    def __init__(self, scope: Scope, sizes: HeadGroups, channels: FusedAxis, taps: int, *, has_bias: bool) -> None:
        self.taps = scope.weight("conv1d.weight", channels, Axis("one", 1), Axis("taps", taps), dtype=jnp.float32)
        self.conv_bias = nnx.data(scope.weight("conv1d.bias", channels, dtype=jnp.float32) if has_bias else None)
        self.dt_bias = scope.weight("dt_bias", sizes.head_axis, dtype=jnp.float32)
        self.log_rate = scope.weight("A_log", sizes.head_axis, dtype=jnp.float32)
        self.scope = scope
        self.sizes = sizes
        self.channels = channels
        self.kept_rows = taps - 1

    def cache_buffers(self, capacity: Capacity) -> RecurrentCache[CacheBuffer]:
        key = Axis("key", self.sizes.key_width)
        value = Axis("value", self.sizes.value_width)
        groups = Axis("kv_heads", self.sizes.groups)
        states = rule_buffer(
            self.scope, capacity, self.sizes.head_axis, key, value, groups=groups, decay=ONE, corrects=self.corrects
        )
        conv_inputs = state_buffer(self.scope, capacity, Axis("recent", self.kept_rows), self.channels)
        return RecurrentCache(states, conv_inputs)

    def convolve(
        self, x: Array, parts: tuple[Part, ...], conv_inputs: Array, context: LayerContext
    ) -> tuple[list[Array], Array]:
        """From x [tokens, channels] to [tokens, groups, width] for each part, and the new `conv_inputs`."""
        filters = Filters(self.taps[...], None if self.conv_bias is None else self.conv_bias[...])
        version = context.batch.kernel_version(self.scope.target.kernels.delta_rule)
        return convolve(x, filters, conv_inputs, context.layer, context.batch.sequences, parts=parts, version=version)

    def step_and_log_decay(self, dt: Array, context: LayerContext) -> tuple[Array, Array]:
        """From a projection [tokens, heads] to each head's step in time, and its decay over it: [tokens, heads, 1]."""
        step = jax.nn.softplus(dt + self.dt_bias[context.layer])
        log_decay = -jnp.exp(self.log_rate[context.layer]) * step
        return step[:, :, None], log_decay[:, :, None]

    def run_rule(self, inputs: DeltaInputs, states: Array, context: LayerContext) -> tuple[Array, Array]:
        """The outputs [tokens, heads, value width], and the new states."""
        version = context.batch.kernel_version(self.scope.target.kernels.delta_rule)
        sequences = context.batch.sequences
        return delta_rule(inputs, states, context.layer, sequences, corrects=self.corrects, version=version)
