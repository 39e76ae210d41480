"""How a module declares a weight: its axes, and where in a checkpoint it comes from."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from moemesh.kernels.selection import Kernels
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


@dataclass(frozen=True)
class Origin:
    sources: tuple[Source, ...]  # the first that the checkpoint has is used
    layers: tuple[int, ...]  # the model's layer for each entry of the stack
    fill: float | None = None  # the value in a model with random weights; None for random numbers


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
    """A place among the checkpoint's names, and the layers that the modules built there serve."""

    target: Target
    path: str = ""
    layers: tuple[int, ...] = (0,)

    def __truediv__(self, name: str) -> "Scope":
        return replace(self, path=self.name(name))

    def name(self, suffix: str) -> str:
        return f"{self.path}.{suffix}" if self.path else suffix

    def in_layers(self, layers: Iterable[int]) -> "Scope":
        return replace(self / "layers.{layer}", layers=tuple(layers))

    def buffer(self, *axes: Axis, dtype: DTypeLike | None = None) -> Buffer:
        """An array with these axes for each of the layers."""
        return Buffer((Axis("layers", len(self.layers)), *axes), jnp.dtype(dtype or self.target.dtype))

    def weight(
        self,
        sources: str | Iterable[Source],
        *axes: Axis,
        dtype: DTypeLike | None = None,
        fill: float | None = None,
    ) -> Weight:
        """`sources` is a name in this scope, or several whole names that checkpoints use."""
        spellings = (Source(self.name(sources)),) if isinstance(sources, str) else tuple(sources)
        buffer = self.buffer(*axes, dtype=dtype)
        return Weight(buffer.abstract(self.target.mesh), buffer=buffer, origin=Origin(spellings, self.layers, fill))


def weight_buffers(model: nnx.Module) -> list[Buffer]:
    return [node.buffer for _, node in nnx.iter_graph(model) if isinstance(node, Weight | PlacementTable)]
