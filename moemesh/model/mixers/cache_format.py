"""How attention keeps its entries with `cache_dtype="fp8"`: as E4M3, divided by the checkpoint's scales.

No kernel scales an entry: the scale of the keys multiplies the queries, and that of the values the result.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from moemesh.kernels.attention import FP8
from moemesh.kernels.selection import KernelVersion
from moemesh.model.batch import Batch
from moemesh.model.cache import CacheBuffer
from moemesh.model.quantization import StoredTensor
from moemesh.model.weights import Scope, Source, Target, Weight
from moemesh.sharding.mesh import Axis

type Tensors = Mapping[str, StoredTensor | None]

# The spellings of compressed-tensors, ModelOpt, Tencent's quantiser and early compressed-tensors.
KEY_SCALES = ("k_scale", "k_proj.k_scale", "k_cache.scale", "k_proj.output_scale")
VALUE_SCALES = ("v_scale", "v_proj.v_scale", "v_cache.scale", "v_proj.output_scale")
SHARED_SCALES = ("kv_scale", "kv_a_proj_with_mqa.k_scale")  # of a whole entry

logger = logging.getLogger(__name__)


def in_cache_dtype(buffer: CacheBuffer, target: Target) -> CacheBuffer:
    """A buffer of attention's entries, in the type that `cache_dtype` asks for."""
    return replace(buffer, dtype=FP8) if target.cache_dtype == "fp8" else buffer


def attention_version(batch: Batch, target: Target, *, is_sparse: bool = False) -> KernelVersion:
    """The version of the kernel that reads such a buffer."""
    kernels = target.kernels
    usual = kernels.sparse_attention if is_sparse else kernels.attention
    return batch.kernel_version(kernels.fp8_attention if target.cache_dtype == "fp8" else usual)


class _Stored(NamedTuple):
    """How a checkpoint has one kind of scale."""

    layers: tuple[int, ...]  # that have it
    shape: tuple[int, ...]  # of each tensor; () for any shape of one number


class CacheScale(nnx.Module):
    """The scale of each layer's keys, or of its values. It has a weight only for the layers that a checkpoint gives it.

    Args:
        kv_heads: for a cache whose heads may each have a scale.
    """

    weight: Weight | None

    def __init__(self, scope: Scope, spellings: tuple[str, ...], kv_heads: Axis | None = None) -> None:
        self.scope = scope
        self.paths = (scope / spellings).paths
        self.kv_heads = kv_heads
        quantization = scope.target.quantization
        self.stored = self._find_in({} if quantization is None or not quantization.tensors else quantization.tensors)

        weight = None
        if self.stored.layers:
            sources = [Source(path, shape=self.stored.shape) for path in self.paths]
            axis = kv_heads if kv_heads is not None and self.stored.shape else Axis("one", 1)
            own_scope = replace(scope, layers=self.stored.layers)
            weight = own_scope.weight(sources, axis, dtype=jnp.float32, published=jnp.float32, fill=1.0, is_frozen=True)
        self.weight = nnx.data(weight)

    def is_as_stored(self, tensors: Tensors) -> bool:
        """Whether it would be the same if it had been built with these tensors known."""
        return self._find_in(tensors) == self.stored

    def names_without_weight(self, tensors: Tensors) -> list[str]:
        """Those of the tensors that are its scales, for layers in which it has none."""
        return [name for layer, name in self._names_in(tensors).items() if layer not in self.stored.layers]

    def of_all_layers(self, batch: Batch) -> Array | None:
        """float32 [layers, kv_heads or 1], or None for 1. Training has no cache to round to, so it needs none."""
        if self.weight is None or batch.is_training:
            return None
        scales = self.weight[...]
        if self.stored.layers != self.scope.layers:
            is_stored = np.isin(self.scope.layers, self.stored.layers)
            scales = jnp.where(is_stored[:, None], scales[np.cumsum(is_stored) - 1], 1)
        return jnp.where(scales > 0, scales, 1)  # one that was never calibrated may be 0

    def _names_in(self, tensors: Tensors) -> dict[int, str]:
        """The name of each layer's tensor, for the layers that have one."""
        target = self.scope.target
        if target.cache_dtype != "fp8" or target.quantization is None or not target.quantization.has_fp8_cache_scales:
            return {}
        for path in self.paths:
            names = {layer: path.format(layer=layer) for layer in self.scope.layers}
            found = {layer: name for layer, name in names.items() if name in tensors}
            if found:
                return found
        return {}

    def _find_in(self, tensors: Tensors) -> _Stored:
        names = self._names_in(tensors)
        first = next((tensors[name] for name in names.values()), None)
        heads = 1 if self.kv_heads is None else self.kv_heads.size
        if first is not None and heads > 1 and math.prod(first.shape) == heads:
            return _Stored(tuple(names), tuple(first.shape))
        return _Stored(tuple(names), ())  # any other shape is then refused, as that of any weight is


def cache_scales_of(model: nnx.Module) -> list[CacheScale]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, CacheScale)]


def warn_of_unused_scales(model: nnx.Module, update: Tensors) -> None:
    """An update can change a scale, but cannot add one: the compiled steps have no place for it."""
    names = [name for scale in cache_scales_of(model) for name in scale.names_without_weight(update)]
    if names:
        logger.warning(
            "The update's %s and %d more scales of the cache go unused, since the model was loaded without them. "
            "To use them, load a checkpoint that has them.",
            names[0],
            len(names) - 1,
        )


def divided(entries: Array, scales: Array | None, layer: Array | int) -> Array:
    """Entries [tokens, kv_heads, width] as the cache takes them. `scales` are those of `CacheScale.of_all_layers`."""
    return entries if scales is None else entries / scales[layer][:, None]


def multiplied(vectors: Array, scales: Array | None, layer: Array | int) -> Array:
    """Undoes `divided`, through the queries or the results of attention: [tokens, kv_heads, heads, width].

    With one scale for a layer, they need no axis of KV heads.
    """
    return vectors if scales is None else vectors * scales[layer][:, None, None]
