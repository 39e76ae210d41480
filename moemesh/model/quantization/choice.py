"""Chooses each matrix's format: from its own tensors if they are known, and otherwise from the config."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Protocol

import jax.numpy as jnp

from moemesh.kernels.hopper import WGMMA_ROWS
from moemesh.kernels.packed import STORAGE
from moemesh.kernels.rounding import ceil_div
from moemesh.model.quantization.formats import Format, Stored
from moemesh.model.quantization.modules import ModuleTable

# Shapes, the scales for activations, which stay unquantised, and any for a cache that `CacheScale` does not take.
_UNNEEDED = (
    "weight_shape",
    *("input_scale", "input_global_scale", "activation_scale", "output_scale"),
    *("[qkv]_scale", "kv_scale", "prob_scale"),
    *("[qkv]_cache.scale", "q.scale"),  # as Tencent's quantiser calls them
)


class StoredTensor(Protocol):
    """What the model needs to know of a tensor in a checkpoint."""

    @property
    def dtype(self) -> jnp.dtype: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


class Role(Enum):
    """What a matrix is to a config, which seldom names all that it leaves in floats."""

    DENSE = auto()
    ROUTED = auto()
    HEAD = auto()  # quantised only if the config names it
    SENSITIVE = auto()  # a router, say, which quantisers leave alone


@dataclass(frozen=True)
class Quantization:
    """What a quantised checkpoint's config says of its matrices."""

    formats: tuple[Format, ...]  # all that its tensors may turn out to have
    exempt: ModuleTable[bool]  # the modules that it leaves in floats
    named: ModuleTable[Format] | None = None  # the modules for which it names a format
    dense: Format | None = None  # for the other dense matrices
    routed: Format | None = None  # for the other routed experts
    has_fp8_cache_scales: bool = True  # False if the config says that any scales of its cache are for another type
    # The checkpoint's tensors, once they are listed, with None for those in files that are not open.
    # They overrule the config, whose lists are often incomplete.
    tensors: Mapping[str, StoredTensor | None] | None = field(default=None, compare=False, repr=False)

    @property
    def skipped(self) -> tuple[str, ...]:
        """The patterns of the tensors that go unused."""
        return tuple(f"*[._]{name}" for name in _UNNEEDED)

    @property
    def shard_unit(self) -> int:
        """Shards of a multiple of this width hold whole blocks of scales, and whole tiles of the kernels."""
        sides = [side for format_ in self.formats for side in format_.block]
        return math.lcm(WGMMA_ROWS, *sides)

    def format_of(self, names: Sequence[str], role: Role) -> Format | None:
        """The format of the matrix that would have one of these names as floats; None if it is floats."""
        configured = self._configured_format(names, role)
        if self.tensors is None:
            return configured

        def rank(candidate: tuple[Format, str]) -> tuple[int, bool, bool]:
            """Names come first, as an index has nothing else. Some formats differ only in types and shapes."""
            format_, name = candidate
            return len(format_.all_scales), self._may_fit(format_, name), format_ == configured

        candidates = []
        for format_ in self.formats:
            candidates += [(format_, name) for name in names if self._has_scales(format_, name)]
        if not candidates:
            return None
        best, _ = max(candidates, key=rank)
        return self._with_exact_scales(best)

    def _configured_format(self, names: Sequence[str], role: Role) -> Format | None:
        modules = [name.removesuffix(".weight") for name in names]
        if role is Role.SENSITIVE or self.exempt.find(modules):
            return None
        named = None if self.named is None else self.named.find(modules)
        if named is not None or role is Role.HEAD:
            return named
        return self.routed if role is Role.ROUTED else self.dense

    def _listed_name(self, stored: Stored, weight: str) -> str | None:
        assert self.tensors is not None
        return next((name for name in stored.names(weight) if name in self.tensors), None)

    def _has_scales(self, format_: Format, weight: str) -> bool:
        return all(self._listed_name(stored, weight) for stored in format_.all_scales)

    def _may_fit(self, format_: Format, weight: str) -> bool:
        """Whether the codes are there, and with their scales have the format's sizes as far as those are known."""
        assert self.tensors is not None
        codes_name = self._listed_name(format_.codes, weight)
        scales_name = self._listed_name(format_.all_scales[0], weight)
        if codes_name is None or scales_name is None:
            return False
        codes = self.tensors[codes_name]
        scales = self.tensors[scales_name]
        if codes is None or scales is None or len(codes.shape) < 2:
            return True

        is_float8 = "float8" in codes.dtype.name
        has_width = codes.dtype.itemsize == jnp.dtype(format_.codes.dtype).itemsize
        has_type = has_width and is_float8 == (format_.code == "fp8")
        return has_type and math.prod(scales.shape) == _count_scales(format_, codes.shape)

    def _with_exact_scales(self, format_: Format) -> Format:
        if format_.code != "int4" or format_.scales is None or not self._has_wider_int4_scales:
            return format_
        return replace(format_, scales=replace(format_.scales, dtype=jnp.float32))

    @cached_property
    def _has_wider_int4_scales(self) -> bool:
        """Whether any that this host has opened are of a type that bfloat16 would round."""
        assert self.tensors is not None
        for name, tensor in self.tensors.items():
            is_wider = tensor is not None and tensor.dtype.itemsize > 1 and tensor.dtype != jnp.bfloat16
            if is_wider and name.endswith(".weight_scale") and name.removesuffix("scale") + "packed" in self.tensors:
                return True
        return False


def _count_scales(format_: Format, codes_shape: tuple[int, ...]) -> int:
    """How many numbers the first of a format's scales has, beside codes of this shape."""
    *experts, rows, elements = codes_shape
    if format_.scales is not None:
        height, width = format_.block
        columns = elements * STORAGE[format_.code].weights_per_element
        for_each_expert = ceil_div(rows, height) * ceil_div(columns, width)
    else:
        is_single_number = format_.all_scales[0].shape is not None
        for_each_expert = 1 if is_single_number else rows
    return math.prod(experts) * for_each_expert
