"""Gated DeltaNet, the recurrent layer of Qwen3-Next and Qwen3.5."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.convolution import Part
from moemesh.kernels.delta_rule import DeltaInputs
from moemesh.model.batch import LayerContext
from moemesh.model.blocks import MixerOutput
from moemesh.model.config import Config
from moemesh.model.fused_axis import FusedAxis
from moemesh.model.layers import Linear, RMSNorm, project
from moemesh.model.mixers.recurrent import MAX_TAPS, WHOLE_TILES, GroupedRecurrence, HeadGroups, RecurrentCache
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import Axis


class _Projected(NamedTuple):
    qkv: Array  # [tokens, channels]: all of this device's queries, then its keys, then its values
    z: Array  # [tokens, heads, value width]: the gate of the output
    b: Array  # [tokens, heads]: how much of its correction a token writes
    a: Array  # [tokens, heads]: how much it forgets


class SeparateProjections(nnx.Module):
    """Qwen3.5's four matrices."""

    def __init__(self, scope: Scope, sizes: HeadGroups, hidden: Axis) -> None:
        each_head = FusedAxis.of([sizes.head_axis], WHOLE_TILES)
        self.qkv = Linear(scope / "in_proj_qkv", _channels(sizes), hidden)
        self.z = Linear(scope / "in_proj_z", sizes.value_axis, hidden)
        self.b = Linear(scope / "in_proj_b", each_head, hidden, quantize=False)
        self.a = Linear(scope / "in_proj_a", each_head, hidden, quantize=False)
        self.local_heads = sizes.heads // scope.target.mesh.tp

    def __call__(self, x: Array, context: LayerContext) -> _Projected:
        qkv, z, b, a = project(x, context, self.qkv, self.z, self.b, self.a)
        heads = self.local_heads
        return _Projected(qkv, z.reshape(len(x), heads, -1), b[:, :heads], a[:, :heads])


class InterleavedProjections(nnx.Module):
    """Qwen3-Next's two matrices. Their rows are [q, k, v, z] and [b, a] for each group in turn."""

    def __init__(self, scope: Scope, sizes: HeadGroups, hidden: Axis) -> None:
        group_rows = 2 * sizes.key_width + 2 * sizes.group_width
        ba_rows = FusedAxis.of([Axis("heads", 2 * sizes.heads, 2 * sizes.group_size)], WHOLE_TILES)
        self.qkvz = Linear(scope / "in_proj_qkvz", Axis("heads", sizes.groups * group_rows, group_rows), hidden)
        self.ba = Linear(scope / "in_proj_ba", ba_rows, hidden, quantize=False)
        self.sizes = sizes
        self.local_heads = sizes.heads // scope.target.mesh.tp

    def __call__(self, x: Array, context: LayerContext) -> _Projected:
        sizes = self.sizes
        tokens = len(x)
        heads = self.local_heads
        groups = heads // sizes.group_size
        qkvz, ba = project(x, context, self.qkvz, self.ba)

        edges = [sizes.key_width, 2 * sizes.key_width, 2 * sizes.key_width + sizes.group_width]
        q, k, v, z = jnp.split(qkvz.reshape(tokens, groups, -1), edges, axis=2)
        b, a = jnp.split(ba[:, : 2 * heads].reshape(tokens, groups, -1), 2, axis=2)
        qkv = jnp.concatenate([part.reshape(tokens, -1) for part in (q, k, v)], axis=1)
        return _Projected(qkv, z.reshape(tokens, heads, -1), b.reshape(tokens, heads), a.reshape(tokens, heads))


type Projections = SeparateProjections | InterleavedProjections


class GatedDeltaNet(GroupedRecurrence):
    """The delta rule, with one decay for each head. Checkpoints call a group a key head, and a head a value head."""

    corrects = True

    def __init__(self, scope: Scope, config: Config, projections: type[Projections]) -> None:
        sizes = _read_sizes(config)
        scope.target.mesh.check_heads(sizes.groups)
        config.choice("hidden_act", among=["silu", "swish"], default="silu")  # of the convolution
        config.choice("output_gate_type", among=["silu", "swish"], default="silu")
        taps = config.integer("linear_conv_kernel_dim", default=4, low=2, high=MAX_TAPS)
        super().__init__(scope, sizes, _channels(sizes), taps, has_bias=False)

        hidden = Axis("hidden", config.integer("hidden_size"))
        self.in_proj = projections(scope, sizes, hidden)
        self.norm = RMSNorm(scope / "norm", sizes.value_width, config.positive("rms_norm_eps"))
        self.out_proj = Linear(scope / "out_proj", hidden, sizes.value_axis)

    def __call__(
        self, x: Array, cache: RecurrentCache[Array], plan: None, context: LayerContext
    ) -> MixerOutput[RecurrentCache[Array]]:
        qkv, z, b, a = self.in_proj(x, context)

        width = self.sizes.key_width
        parts = (Part(width, length=width**-0.5), Part(width, length=1.0), Part(self.sizes.group_width))
        (q, k, v), conv_inputs = self.convolve(qkv, parts, cache.conv_inputs, context)
        _, log_decay = self.step_and_log_decay(a, context)
        inputs = DeltaInputs(q, k, v.reshape(z.shape), log_decay, beta=jax.nn.sigmoid(b)[:, :, None])
        y, states = self.run_rule(inputs, cache.states, context)

        y = self.norm(y, context) * jax.nn.silu(z)  # [tokens, heads, value width]
        return MixerOutput(self.out_proj(y.reshape(len(x), -1), context), RecurrentCache(states, conv_inputs))


def _read_sizes(config: Config) -> HeadGroups:
    heads = config.integer("linear_num_value_heads", default=32)
    groups = config.integer("linear_num_key_heads", default=16)
    if heads % groups:
        raise config.error(f"linear_num_value_heads={heads} is no multiple of linear_num_key_heads={groups}")
    key_width = config.integer("linear_key_head_dim", default=128)
    value_width = config.integer("linear_value_head_dim", default=128)
    return HeadGroups(heads, groups, key_width, value_width)


def _channels(sizes: HeadGroups) -> FusedAxis:
    return FusedAxis.of([sizes.key_axis, sizes.key_axis, sizes.value_axis])
