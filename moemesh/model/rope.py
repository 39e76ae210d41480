"""Rotary position embeddings, with the scalings that configs ask for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from moemesh.errors import brief
from moemesh.model.config import Config

# "dynamic" differs from "default" only past max_position_embeddings, which no context here exceeds.
SCALINGS = ("default", "linear", "dynamic", "yarn", "llama3")
TRAINED_CONTEXT = "original_max_position_embeddings"

type Rotation = tuple[Array, Array]  # cosines and sines, [tokens, 1, pairs]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, one for each pair of channels
    interleaved: bool = False  # whether a pair is two neighbours, and not one from each half
    amplitude: float = 1.0
    reach: int = 0  # the longest context that the scaling provides for, where it states one

    @classmethod
    def read(cls, config: Config, head_width: int, interleaved: bool = False, *, is_partial: bool = False) -> "Rope":
        """In transformers, a family that is not `is_partial` heeds `partial_rotary_factor` only under a scaling."""
        settings = _settings(config)
        scaling = _scaling(settings)
        share = settings.positive("partial_rotary_factor", default=1.0) if is_partial or scaling != "default" else 1
        width = int(head_width * share)
        if width % 2 or not 0 < width <= head_width:
            raise config.error(f"cannot rotate {width} channels of a head of {head_width}")
        theta = settings.number("rope_theta", default=10_000.0, low=2)
        # In float32, as models are trained: at long range the rounding is part of the encoding.
        plain = 1 / np.float32(theta) ** (np.arange(0, width, 2, dtype=np.float32) / np.float32(width))
        if scaling in ("default", "dynamic"):
            return cls(tuple(plain.tolist()), interleaved)
        if scaling == "linear":
            return cls(tuple((plain / settings.positive("factor")).tolist()), interleaved)

        trained = settings.integer(TRAINED_CONTEXT, default=config.max_positions)
        factor = settings.positive("factor", default=config.max_positions / trained)
        if scaling == "yarn":
            stretched = _yarn_ramp(settings, theta, width, trained)
            amplitude = _yarn_amplitude(settings, factor)
            reach = int(trained * factor)
        else:
            stretched = _llama3_ramp(settings, plain, trained)
            amplitude = 1.0
            reach = 0
        frequencies = plain / factor * stretched + plain * (1 - stretched)
        return cls(tuple(frequencies.tolist()), interleaved, amplitude, reach)

    def __call__(self, x: Array, positions: Array) -> Array:
        return self.rotate(x, self.rotation(positions))

    def rotation(self, positions: Array) -> Rotation:
        angles = positions[:, None, None] * jnp.array(self.frequencies, jnp.float32)
        return self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)

    def rotate(self, x: Array, rotation: Rotation) -> Array:
        """Rotates the leading channels of x [tokens, heads, width]. The result has each pair in two halves."""
        pairs = len(self.frequencies)
        cos, sin = rotation
        first, second, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        if self.interleaved:
            first = x[..., 0 : 2 * pairs : 2]
            second = x[..., 1 : 2 * pairs : 2]
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def latent_softmax_gain(config: Config) -> float:
    """Under a scaling, latent attention also sharpens the channels that are not rotated."""
    settings = _settings(config)
    weight = settings.number("mscale_all_dim", default=0.0)
    if _scaling(settings) == "default" or not weight:
        return 1.0
    return _yarn_gain(settings.positive("factor"), weight) ** 2


def _settings(config: Config) -> Config:
    """Newer configs keep them all in `rope_parameters`; older ones in `rope_scaling` and at the top level.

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
        levels = [chosen, newer, config] if name in config.implied else [chosen, config, newer]
        fields[name] = next((level.fields[name] for level in levels if level.has(name)), None)
    if config.has(TRAINED_CONTEXT):  # this one alone counts for more at the top level
        fields[TRAINED_CONTEXT] = config.fields[TRAINED_CONTEXT]
    return Config(fields, chosen.origin)


def _scaling(settings: Config) -> str:
    return settings.choice("rope_type", "type", among=SCALINGS, default="default")


def _yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_amplitude(settings: Config, factor: float) -> float:
    own, common = (settings.number(name, default=0.0) for name in ("mscale", "mscale_all_dim"))
    implied = _yarn_gain(factor, own) / _yarn_gain(factor, common) if own and common else _yarn_gain(factor)
    return settings.positive("attention_factor", default=implied)


def _yarn_ramp(settings: Config, theta: float, width: int, trained: int) -> NDArray[np.float32]:
    """From 0 for the pairs that turn many times within the trained context to 1 for those that barely do."""

    def pair_that_turns(times: float) -> float:
        return width / 2 * math.log(trained / (2 * math.pi * times), theta)

    low = pair_that_turns(settings.positive("beta_fast", default=32.0))
    high = pair_that_turns(settings.positive("beta_slow", default=1.0))
    if settings.flag("truncate", default=True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, width - 1)
    return np.clip((np.arange(width // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)


def _llama3_ramp(settings: Config, frequencies: NDArray, trained: int) -> NDArray[np.float32]:
    low = settings.positive("low_freq_factor")
    high = settings.positive("high_freq_factor")
    turns = trained * frequencies / (2 * math.pi)
    return np.clip((high - turns) / (high - low or 0.001), 0, 1)
