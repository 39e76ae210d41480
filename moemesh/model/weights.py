"""How a module declares a weight: its axes, and where in a checkpoint it comes from."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from moemesh.defaults import PADDED
from moemesh.kernels.selection import Kernels
from moemesh.model.quantization import Quantization
from moemesh.sharding.mesh import Axis, MeshShape, partition_spec, stored_shape
from moemesh.sharding.placement import slots_needed


@dataclass(frozen=True)
class Target:
    """What a model is built for: everything that shapes it, besides its config."""

    dtype: DTypeLike = jnp.bfloat16
    mesh: MeshShape = field(default_factory=MeshShape)
    kernels: Kernels = field(default_factory=Kernels)
    redundant_experts: int = 0
    placed_slots: int | None = None  # the slots in each layer of a placement that the user gave
    exchange: str = PADDED
    quantization: Quantization | None = None  # of the checkpoint; `build_model` reads it from the config
    quantize: str | None = None  # the format that experts are given as they are loaded
    cache_dtype: str = "auto"  # of attention's entries: the model's type, or "fp8"

    def slots(self, experts: int) -> int:
        """How many slots a layer with this many experts has, on all the devices together."""
        if self.placed_slots:
            return self.placed_slots
        return slots_needed(experts, self.mesh.devices, self.redundant_experts)


@dataclass(frozen=True)
class Buffer:
    """Describes an array on the mesh, whether or not it exists yet. The names of its axes say how it is split."""

    axes: tuple[Axis, ...]
    dtype: jnp.dtype

    @property
    def spec(self) -> PartitionSpec:
        return partition_spec(self.axes)

    def abstract(self, mesh: MeshShape) -> jax.ShapeDtypeStruct:
        """A stand-in for the whole array, padding included, that takes no memory."""
        return jax.ShapeDtypeStruct(stored_shape(self.axes, mesh), self.dtype)

    def shard_shape(self, mesh: MeshShape) -> tuple[int, ...]:
        return tuple(axis.shard_size(mesh) for axis in self.axes)

    def shard_bytes(self, mesh: MeshShape) -> int:
        return math.prod(self.shard_shape(mesh)) * self.dtype.itemsize


@dataclass(frozen=True)
class Source:
    """One spelling of a weight's tensor.

    The name holds `{layer}`, and `{expert}` if each expert has a tensor of its own. Otherwise a layer's
    experts are fused, along the tensor's first axis, and the other fields describe one expert's share of it.
    """

    name: str
    part: int = 0  # the weight's rows are this one of the tensor's equal `parts`
    parts: int = 1
    shape: tuple[int, ...] | None = None  # if the tensor has its own; its first elements are then used
    interleaved: bool = False  # the parts take turns, row by row
    transposed: bool = False  # the tensor is [in, out], so its columns are the rows that are meant above
    restart: int | None = None  # for repeated scales: the tensor starts a new row after every so many of the weight's

    @property
    def is_per_expert(self) -> bool:
        """Whether each expert has a tensor of its own."""
        return "{expert}" in self.name

    def all_rows(self, height: int) -> int:
        """The rows of all the parts together, for a weight that has `height` rows."""
        return self.parts * height

    def own_rows(self, height: int) -> range:
        """Which of `all_rows` are the weight's."""
        if self.interleaved:
            return range(self.part, self.all_rows(height), self.parts)
        return range(self.part * height, (self.part + 1) * height)


class RowFunction(Protocol):
    """Maps a matrix to one with as many rows. It runs on NumPy at loading, and on JAX in an update on the devices."""

    def __call__[Rows: (np.ndarray, jax.Array)](self, matrix: Rows, /) -> Rows: ...


@dataclass(frozen=True)
class Derive:
    """How a weight is computed, row by row, from a matrix of floats in the checkpoint."""

    columns: int  # of that matrix
    function: RowFunction


@dataclass(frozen=True)
class Origin:
    """Where a weight's values come from."""

    sources: tuple[Source, ...]  # the first that the checkpoint has is used
    layers: tuple[int, ...]  # the model's layer for each entry of the stack
    dtype: jnp.dtype  # in published checkpoints; any float type is accepted for another
    fill: float | None  # the value in a model with random weights; None for random numbers
    repeats: tuple[int, int]  # the times that each of the tensor's rows, and each column, is repeated
    derive: Derive | None = None
    below: int | None = None  # for a table of indices: each is at least 0, and less than this


class Weight(nnx.Variable):
    """A tensor stacked as [layers, ...], or [layers, slots, ...] for experts. It is abstract until it is loaded."""

    buffer: Buffer
    origin: Origin


class Parameter(Weight, nnx.Param):
    """A weight that can be trained. The others are frozen, since `nnx.grad` and optimisers take only `nnx.Param`s."""


class PlacementTable(nnx.Variable):
    """One of the arrays of `replica_lookup`, by its index there. As a variable, it can change without compiling."""

    buffer: Buffer
    index: int


@dataclass(frozen=True)
class Scope:
    """A prefix of the checkpoint's names, and the layers that the modules built there serve.

    `scope / "name"` goes down a level, and `scope / ("name", "other")` does so for a level with two spellings.
    """

    target: Target
    paths: tuple[str, ...] = ("",)  # each spelling of the prefix
    layers: tuple[int, ...] = (0,)
    layer_names: tuple[str, ...] = ("layers.{layer}",)  # each spelling of the level that `in_layers` goes down

    def __truediv__(self, names: str | tuple[str, ...]) -> "Scope":
        spellings = [names] if isinstance(names, str) else list(dict.fromkeys(names))  # without repeats
        paths = []
        for path in self.paths:
            for name in spellings:
                paths.append(f"{path}.{name}".lstrip("."))
        return replace(self, paths=tuple(paths))

    def in_layers(self, layers: Iterable[int]) -> "Scope":
        """Goes down into these layers. A module built there stacks its weights for all of them."""
        return replace(self / self.layer_names, layers=tuple(layers))

    def split_layers(self, layers: range, chosen: Collection[int]) -> tuple["Scope", "Scope"]:
        """Returns the scope of the chosen layers, and that of the others."""
        others = [layer for layer in layers if layer not in chosen]
        return self.in_layers(sorted(chosen)), self.in_layers(others)

    def sources(
        self,
        name: str,
        *,
        part: int = 0,
        parts: int = 1,
        shape: tuple[int, ...] | None = None,
        interleaved: bool = False,
        transposed: bool = False,
    ) -> list[Source]:
        """Each spelling of a tensor in this scope. The other arguments are the fields of `Source`."""
        return [Source(path, part, parts, shape, interleaved, transposed) for path in (self / name).paths]

    def buffer(self, *axes: Axis, dtype: DTypeLike | None = None) -> Buffer:
        """Declares an array [layers, *axes], by default in the model's type."""
        if dtype is None:
            dtype = self.target.dtype
        layers = Axis("layers", len(self.layers))
        return Buffer((layers, *axes), jnp.dtype(dtype))

    def weight(
        self,
        sources: str | Iterable[Source],
        *axes: Axis,
        dtype: DTypeLike | None = None,
        published: DTypeLike = jnp.bfloat16,
        fill: float | None = None,
        repeats: tuple[int, int] = (1, 1),
        derive: Derive | None = None,
        below: int | None = None,
        is_frozen: bool = False,
    ) -> Weight:
        """Declares a weight [layers, *axes]. The arguments from `fill` to `below` are the fields of `Origin`.

        Args:
            sources: its spellings, or its name in this scope.
            dtype: its type on the device; by default the model's.
            published: its type in published checkpoints.
            is_frozen: whether training leaves it alone, as it does any weight of integers.
        """
        if isinstance(sources, str):
            sources = self.sources(sources)
        buffer = self.buffer(*axes, dtype=dtype)
        origin = Origin(tuple(sources), self.layers, jnp.dtype(published), fill, repeats, derive, below)
        is_trained = not is_frozen and jnp.issubdtype(buffer.dtype, jnp.floating)
        kind = Parameter if is_trained else Weight
        return kind(buffer.abstract(self.target.mesh), buffer=buffer, origin=origin)


def weight_buffers(model: nnx.Module) -> list[Buffer]:
    """Describes every array that a module holds, the routers' placement tables included."""
    return [node.buffer for _, node in nnx.iter_graph(model) if isinstance(node, Weight | PlacementTable)]
