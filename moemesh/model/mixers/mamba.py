"""Mamba-2, the recurrent layer of Nemotron-H.

It is linear attention with one decay for each head: x is a token's value, B its key and C its query.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.convolution import Part
from moemesh.kernels.delta_rule import DeltaInputs
from moemesh.kernels.residual import rms_normalize
from moemesh.model.batch import LayerContext
from moemesh.model.blocks import MixerOutput
from moemesh.model.config import MAX_NUMBER, Config
from moemesh.model.fused_axis import FusedAxis
from moemesh.model.layers import Linear
from moemesh.model.mixers.recurrent import MAX_TAPS, WHOLE_TILES, GroupedRecurrence, HeadGroups, RecurrentCache
from moemesh.model.weights import Scope
from moemesh.sharding.mesh import TENSOR, Axis
from moemesh.sharding.tensor_group import join_shares


class Mamba(GroupedRecurrence):
    """The rows of `in_proj` are the output's gate z, then the convolution's x, B and C, and then each head's dt."""

    corrects = False

    def __init__(self, scope: Scope, config: Config) -> None:
        sizes = _read_sizes(config)
        scope.target.mesh.check_heads(sizes.heads, sizes.groups)
        config.choice("mamba_hidden_act", among=["silu", "swish"], default="silu")
        _refuse_limits_on_steps(config)
        channels = FusedAxis.of([sizes.value_axis, sizes.key_axis, sizes.key_axis])
        taps = config.integer("mamba_d_conv", "conv_kernel", default=4, low=2, high=MAX_TAPS)
        has_conv_bias = config.flag("mamba_conv_bias", "use_conv_bias", default=True)
        super().__init__(scope, sizes, channels, taps, has_bias=has_conv_bias)

        hidden = Axis("hidden", config.integer("hidden_size"))
        has_bias = config.flag("use_bias", default=False)
        self.rows = FusedAxis.of([sizes.value_axis, *channels.parts, sizes.head_axis], WHOLE_TILES)
        self.in_proj = Linear(scope / "in_proj", self.rows, hidden, bias=has_bias)
        self.skip = scope.weight("D", sizes.head_axis, dtype=jnp.float32)
        self.gains = scope.weight("norm.weight", sizes.value_axis, dtype=jnp.float32, fill=1.0)
        self.out_proj = Linear(scope / "out_proj", hidden, sizes.value_axis, bias=has_bias)
        self.epsilon = config.positive("rms_norm_eps")

    def __call__(
        self, x: Array, cache: RecurrentCache[Array], plan: None, context: LayerContext
    ) -> MixerOutput[RecurrentCache[Array]]:
        sizes = self.sizes
        tokens = len(x)
        z, *xbc, dt = self.rows.split(self.in_proj(x, context), self.scope.target.mesh)

        group_width = min(sizes.group_width, z.shape[1])  # as much of it as is on this device
        parts = (Part(group_width), Part(sizes.key_width), Part(sizes.key_width))
        (v, k, q), conv_inputs = self.convolve(jnp.concatenate(xbc, axis=1), parts, cache.conv_inputs, context)
        v = v.reshape(tokens, -1, sizes.value_width)  # [tokens, heads, value width]
        step, log_decay = self.step_and_log_decay(dt, context)
        y, states = self.run_rule(DeltaInputs(q, k, v, log_decay, beta=step), cache.states, context)

        y += self.skip[context.layer][:, None] * v
        gated = y.reshape(tokens, -1) * jax.nn.silu(z)
        normalized = self._normalize_groups(gated.reshape(tokens, -1, group_width))
        y = normalized.reshape(tokens, -1) * self.gains[context.layer]
        return MixerOutput(self.out_proj(y, context), RecurrentCache(states, conv_inputs))

    def _normalize_groups(self, y: Array) -> Array:
        """The RMS norm of each group in y [tokens, groups, width], whose rest may be on other devices."""
        tp = self.scope.target.mesh.tp
        groups = self.sizes.groups
        if groups >= tp:
            return rms_normalize(y, self.epsilon)

        by_device = join_shares(jnp.mean(y * y, axis=2), tp, jnp.float32, axis=1)  # [tokens, tp]
        by_group = by_device.reshape(len(y), groups, -1).mean(2)
        mean_square = by_group[:, lax.axis_index(TENSOR) // (tp // groups)]  # [tokens]
        return y * lax.rsqrt(mean_square + self.epsilon)[:, None, None]


def _read_sizes(config: Config) -> HeadGroups:
    heads = config.integer("mamba_num_heads", default=128)
    groups = config.integer("mamba_n_groups", "n_groups", default=8)
    if heads % groups:
        raise config.error(f"mamba_num_heads={heads} is no multiple of n_groups={groups}")
    key_width = config.integer("ssm_state_size", default=128)
    value_width = config.integer("mamba_head_dim", default=64)
    return HeadGroups(heads, groups, key_width, value_width)


def _refuse_limits_on_steps(config: Config) -> None:
    """transformers heeds them in a prompt and not in a decode. Published models have none."""
    for name in ("mamba_dt_limit", "time_step_limit"):
        match config.fields.get(name):
            case None | [0, {"__float__": "Infinity"}]:  # as transformers writes it
                pass
            case [0, int() | float() as high] if high >= MAX_NUMBER:
                pass
            case _:
                raise config.error(f"{name} is not supported, unless it is [0, Infinity]")
