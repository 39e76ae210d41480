"""Rotary position embeddings, with the scalings that configs ask for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from moemesh.errors import brief
from moemesh.model.config import Config

# "dynamic" differs from "default" only past max_position_embeddings, which no context here exceeds.
SCALINGS = ("default", "linear", "dynamic", "yarn", "llama3")
TRAINED_CONTEXT = "original_max_position_embeddings"


class Rotation(NamedTuple):
    cos: Array  # [tokens, 1, pairs]
    sin: Array  # [tokens, 1, pairs]


@dataclass(frozen=True)
class Rope:
    """Rotates pairs of channels, each by an angle that grows with the token's position."""

    frequencies: tuple[float, ...]  # radians per position, one for each pair of channels
    interleaved: bool = False  # whether a pair is two neighbours, and not one from each half
    amplitude: float = 1.0
    reach: int = 0  # the longest context that the scaling provides for, where it states one

    @classmethod
    def read(cls, config: Config, head_dim: int, interleaved: bool = False, *, is_partial: bool = False) -> "Rope":
        """The embedding that a config describes, for heads of `head_dim` channels.

        As in transformers, a family that is not `is_partial` heeds `partial_rotary_factor` only under a scaling.
        """
        settings = _read_settings(config)
        scaling = _read_scaling(settings)
        rotated_share = 1.0
        if is_partial or scaling != "default":
            rotated_share = settings.positive("partial_rotary_factor", default=1.0)
        rotary_dim = int(head_dim * rotated_share)
        if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
            raise config.error(f"cannot rotate {rotary_dim} channels of a head of {head_dim}")

        # In float32, as models are trained: at long range the rounding is part of the encoding.
        theta = settings.number("rope_theta", default=10_000.0, low=2)
        exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(rotary_dim)  # [pairs]
        unscaled = 1 / np.float32(theta) ** exponents  # [pairs]
        if scaling in ("default", "dynamic"):
            return cls(tuple(unscaled.tolist()), interleaved)
        if scaling == "linear":
            frequencies = unscaled / settings.positive("factor")
            return cls(tuple(frequencies.tolist()), interleaved)

        # YaRN and Llama 3 slow down the slow pairs by `factor`, keep the fast ones, and blend those in between.
        trained_context = settings.integer(TRAINED_CONTEXT, default=config.max_positions)
        factor = settings.positive("factor", default=config.max_positions / trained_context)
        if scaling == "yarn":
            ramp = _yarn_ramp(settings, theta, rotary_dim, trained_context)
            amplitude = _yarn_amplitude(settings, factor)
            reach = int(trained_context * factor)
        else:
            ramp = _llama3_ramp(settings, unscaled, trained_context)
            amplitude = 1.0
            reach = 0
        frequencies = unscaled / factor * ramp + unscaled * (1 - ramp)
        return cls(tuple(frequencies.tolist()), interleaved, amplitude, reach)

    def __call__(self, x: Array, positions: Array) -> Array:
        """Rotates x [tokens, heads, head_dim] for its positions [tokens]."""
        return self.rotate(x, self.rotation(positions))

    def rotation(self, positions: Array) -> Rotation:
        """The cosines and sines for positions [tokens], which several layers can share."""
        angles = positions[:, None, None] * jnp.array(self.frequencies, jnp.float32)  # [tokens, 1, pairs]
        cos = self.amplitude * jnp.cos(angles)
        sin = self.amplitude * jnp.sin(angles)
        return Rotation(cos, sin)

    def rotate(self, x: Array, rotation: Rotation) -> Array:
        """Rotates the leading channels of x [tokens, heads, head_dim]. The result has each pair in two halves."""
        pairs = len(self.frequencies)
        first, second, unrotated = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        if self.interleaved:
            first = x[..., 0 : 2 * pairs : 2]
            second = x[..., 1 : 2 * pairs : 2]
        rotated_first = first * rotation.cos - second * rotation.sin  # [tokens, heads, pairs]
        rotated_second = second * rotation.cos + first * rotation.sin  # [tokens, heads, pairs]
        return jnp.concatenate([rotated_first, rotated_second, unrotated], axis=-1)


def latent_softmax_gain(config: Config) -> float:
    """What latent attention multiplies its scores by. Under a scaling, it sharpens the unrotated channels too."""
    settings = _read_settings(config)
    mscale = settings.number("mscale_all_dim", default=0.0)
    if _read_scaling(settings) == "default" or not mscale:
        return 1.0
    return _yarn_gain(settings.positive("factor"), mscale) ** 2


def _read_settings(config: Config) -> Config:
    """Gathers the settings. Newer configs have them in `rope_parameters`; older in `rope_scaling` and at the top.

    As in transformers, a `rope_scaling` replaces `rope_parameters`. But where transformers would then fall back on a
    default for the base or the rotated share, the value that `rope_parameters` states is kept.
    """
    newer = config.section("rope_parameters")
    older = config.section("rope_scaling")
    chosen = older if older.fields else newer
    fields = dict(chosen.fields)
    for name, value in fields.items():
        if isinstance(value, Mapping):
            raise chosen.error(f"settings for each type of layer, such as {brief(name)}, are not supported")

    for name in ("rope_theta", "partial_rotary_factor"):
        by_priority = [chosen, newer, config] if name in config.implied else [chosen, config, newer]
        stated = [level.fields[name] for level in by_priority if level.has(name)]
        fields[name] = stated[0] if stated else None
    if config.has(TRAINED_CONTEXT):  # for this one alone, the top level has priority
        fields[TRAINED_CONTEXT] = config.fields[TRAINED_CONTEXT]
    return Config(fields, chosen.origin)


def _read_scaling(settings: Config) -> str:
    return settings.choice("rope_type", "type", among=SCALINGS, default="default")


def _yarn_gain(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _yarn_amplitude(settings: Config, factor: float) -> float:
    mscale = settings.number("mscale", default=0.0)
    mscale_all_dim = settings.number("mscale_all_dim", default=0.0)
    if mscale and mscale_all_dim:
        implied = _yarn_gain(factor, mscale) / _yarn_gain(factor, mscale_all_dim)
    else:
        implied = _yarn_gain(factor)
    return settings.positive("attention_factor", default=implied)


def _yarn_ramp(settings: Config, theta: float, rotary_dim: int, trained_context: int) -> NDArray[np.float32]:
    """Rises from 0 for the pairs that turn many times within the trained context to 1 for those that barely do."""

    def pair_that_turns(times: float) -> float:
        return rotary_dim / 2 * math.log(trained_context / (2 * math.pi * times), theta)

    low = pair_that_turns(settings.positive("beta_fast", default=32.0))
    high = pair_that_turns(settings.positive("beta_slow", default=1.0))
    if settings.flag("truncate", default=True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, rotary_dim - 1)

    pairs = np.arange(rotary_dim // 2, dtype=np.float32)
    return np.clip((pairs - low) / _ramp_length(low, high), 0, 1)


def _llama3_ramp(settings: Config, frequencies: NDArray, trained_context: int) -> NDArray[np.float32]:
    """As `_yarn_ramp`, but linear in the number of turns."""
    low = settings.positive("low_freq_factor")
    high = settings.positive("high_freq_factor")
    turns = trained_context * frequencies / (2 * math.pi)  # [pairs]
    return np.clip((high - turns) / _ramp_length(low, high), 0, 1)


def _ramp_length(low: float, high: float) -> float:
    """Never zero, so that it can divide."""
    return 0.001 if high == low else high - low
