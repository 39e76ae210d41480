"""How a module declares a weight: its axes, and where in a checkpoint it comes from."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from moemesh.defaults import PADDED
from moemesh.kernels.selection import Kernels
from moemesh.model.batch import Capacity
from moemesh.model.quantization import Quantization
from moemesh.sharding.mesh import Axis, MeshShape, partition_spec, stored_shape
from moemesh.sharding.placement import slots_needed


@dataclass(frozen=True)
class Target:
    """What a model is built for."""

    dtype: DTypeLike = jnp.bfloat16
    mesh: MeshShape = field(default_factory=MeshShape)
    kernels: Kernels = field(default_factory=Kernels)
    redundant_experts: int = 0
    placed_slots: int | None = None  # the slots of a placement that the user gave
    exchange: str = PADDED
    quantization: Quantization | None = None  # `build_model` reads it from the config
    quantize: str | None = None  # the format that experts are given as they are loaded

    def slots(self, experts: int) -> int:
        return self.placed_slots or slots_needed(experts, self.mesh.devices, self.redundant_experts)


@dataclass(frozen=True)
class Buffer:
    """An array on the mesh."""

    axes: tuple[Axis, ...]
    dtype: jnp.dtype

    @property
    def spec(self) -> PartitionSpec:
        return partition_spec(self.axes)

    @property
    def is_per_request(self) -> bool:
        return any(axis.name == "request_slots" for axis in self.axes)

    def abstract(self, mesh: MeshShape) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(stored_shape(self.axes, mesh), self.dtype)

    def shard_shape(self, mesh: MeshShape) -> tuple[int, ...]:
        return tuple(axis.shard_size(mesh) for axis in self.axes)

    def shard_bytes(self, mesh: MeshShape) -> int:
        return math.prod(self.shard_shape(mesh)) * self.dtype.itemsize


@dataclass(frozen=True)
class Source:
    """One spelling of a weight's tensor.

    The name holds `{layer}`, and `{expert}` if each expert has a tensor of its own. Otherwise a layer's
    experts are fused, along the tensor's first axis.
    """

    name: str
    part: int = 0  # the weight's rows are this one of the tensor's equal `parts`
    parts: int = 1
    shape: tuple[int, ...] | None = None  # if the tensor has its own; the weight is then its first elements


@dataclass(frozen=True)
class Derive:
    """For a weight that is computed, row by row, from a matrix of floats in the checkpoint."""

    columns: int  # of that matrix
    function: Callable[[Any], Any]


@dataclass(frozen=True)
class Origin:
    sources: tuple[Source, ...]  # the first that the checkpoint has is used
    layers: tuple[int, ...]  # the model's layer for each entry of the stack
    dtype: jnp.dtype  # in published checkpoints; any float type is accepted for another
    fill: float | None  # the value in a model with random weights; None for random numbers
    repeats: tuple[int, int]  # the times that each of the tensor's rows, and each column, is repeated
    derive: Derive | None = None


class Weight(nnx.Param):
    """A parameter stacked as [layers, ...], or [layers, slots, ...] for experts. Abstract until loaded."""

    buffer: Buffer
    origin: Origin


class PlacementTable(nnx.Variable):
    """One of the arrays of `replica_lookup`, by its index there. As a variable, it can change freely."""

    buffer: Buffer
    index: int


@dataclass(frozen=True)
class Scope:
    """A place among the checkpoint's names, and the layers that the modules built there serve.

    `scope / "name"` goes down a level, and `scope / ("name", "other")` does so for a level with two spellings.
    """

    target: Target
    paths: tuple[str, ...] = ("",)
    layers: tuple[int, ...] = (0,)
    layer_names: tuple[str, ...] = ("layers.{layer}",)

    def __truediv__(self, names: str | tuple[str, ...]) -> "Scope":
        spellings = [names] if isinstance(names, str) else dict.fromkeys(names)
        return replace(self, paths=tuple(f"{path}.{name}".lstrip(".") for path in self.paths for name in spellings))

    def in_layers(self, layers: Iterable[int]) -> "Scope":
        return replace(self / self.layer_names, layers=tuple(layers))

    def split_layers(self, layers: range, chosen: Collection[int]) -> tuple["Scope", "Scope"]:
        """The scope of the chosen layers, and that of the others."""
        return self.in_layers(sorted(chosen)), self.in_layers(layer for layer in layers if layer not in chosen)

    def sources(self, name: str, **details: Any) -> list[Source]:
        return [Source(path, **details) for path in (self / name).paths]

    def buffer(self, *axes: Axis, dtype: DTypeLike | None = None) -> Buffer:
        """An array with these axes for each of the layers."""
        return Buffer((Axis("layers", len(self.layers)), *axes), jnp.dtype(dtype or self.target.dtype))

    def state_buffer(self, capacity: Capacity, *axes: Axis, dtype: DTypeLike | None = None) -> Buffer:
        """An array with these axes for each of the layers and each running sequence."""
        return self.buffer(Axis("request_slots", capacity.request_slots * self.target.mesh.rows), *axes, dtype=dtype)

    def weight(
        self,
        sources: str | Iterable[Source],
        *axes: Axis,
        dtype: DTypeLike | None = None,
        published: DTypeLike = jnp.bfloat16,
        fill: float | None = None,
        repeats: tuple[int, int] = (1, 1),
        derive: Derive | None = None,
    ) -> Weight:
        """`sources` may be a name in this scope. `dtype` is the type on the device; by default the model's."""
        spellings = tuple(self.sources(sources) if isinstance(sources, str) else sources)
        buffer = self.buffer(*axes, dtype=dtype)
        origin = Origin(spellings, self.layers, jnp.dtype(published), fill, repeats, derive)
        return Weight(buffer.abstract(self.target.mesh), buffer=buffer, origin=origin)


def weight_buffers(model: nnx.Module) -> list[Buffer]:
    return [node.buffer for _, node in nnx.iter_graph(model) if isinstance(node, Weight | PlacementTable)]
