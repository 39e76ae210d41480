"""The (data, tensor) mesh, and how the axes of weights and caches are laid out on it."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moemesh.errors import InputError
from moemesh.kernels.rounding import ceil_div

DATA = "data"
TENSOR = "tensor"
ALL_DEVICES = (DATA, TENSOR)

# Every logical axis that is split, with the mesh axes that split it. All others are replicated.
MESH_AXES: dict[str, str | tuple[str, str]] = {
    "heads": TENSOR,
    "kv_heads": TENSOR,
    "ffn": TENSOR,
    "vocab": TENSOR,
    "gathered": TENSOR,  # outputs that the devices compute in parts and then join
    "slots": ALL_DEVICES,  # of experts
    "pages": DATA,
    "request_slots": DATA,
}

_known_as_owned = weakref.WeakValueDictionary[int, jax.Array]()  # by id. JAX does not say who owns an array's memory


@dataclass(frozen=True)
class MeshShape:
    """The sizes of a mesh, which are known before there are devices. `tp` is the size of the tensor axis."""

    devices: int = 1
    tp: int = 1
    hosts: int = 1  # each has an equal run of consecutive devices

    def __post_init__(self) -> None:
        if self.devices % self.tp:
            raise InputError(
                f"tp={self.tp} does not divide devices={self.devices}; tp could be {_divisors(self.devices)}"
            )

    @property
    def rows(self) -> int:
        """The size of the data axis."""
        return self.devices // self.tp

    def build(self, devices: Sequence[jax.Device]) -> Mesh:
        """Arranges the devices so that each tensor group is a run of consecutive ones."""
        grid = np.array(devices).reshape(self.rows, self.tp)
        return Mesh(grid, ALL_DEVICES)

    def check_heads(self, heads: int, kv_heads: int = 1) -> None:
        """Refuses a `tp` that would split a head, or part a query head from its keys."""

        def works(tp: int) -> bool:
            return heads % tp == 0 and (kv_heads % tp == 0 or tp % kv_heads == 0)

        if not works(self.tp):
            sharing = f" with {kv_heads} KV heads" if kv_heads > 1 else ""
            options = ", ".join(str(tp) for tp in range(1, heads + 1) if works(tp))
            raise InputError(f"tp={self.tp} cannot split {heads} attention heads{sharing}; tp could be {options}")


@dataclass(frozen=True)
class Axis:
    """One axis of an array: its logical name, and its length in the model as published."""

    name: str
    size: int
    unit: int = 1  # a shard holds whole units, such as heads

    def shards(self, mesh: MeshShape) -> int:
        """Into how many parts the mesh splits the axis."""
        sizes = {None: 1, DATA: mesh.rows, TENSOR: mesh.tp, ALL_DEVICES: mesh.devices}
        return sizes[MESH_AXES.get(self.name)]

    def shard_size(self, mesh: MeshShape) -> int:
        """The length on each device. Where the axis does not divide evenly, the last shards are padded."""
        units_per_shard = ceil_div(self.size, self.unit * self.shards(mesh))
        return units_per_shard * self.unit

    def in_blocks(self, block: int, mesh: MeshShape) -> "Axis":
        """The axis with one entry for every `block` of this one's, which must divide a shard if there are several."""
        return Axis(self.name, size=ceil_div(self.size, block), unit=ceil_div(self.shard_size(mesh), block))

    def span(self, mesh: MeshShape, shard: int) -> range:
        """The part of the published axis that a shard holds."""
        length = self.shard_size(mesh)
        shards = self.shards(mesh)
        units = ceil_div(self.size, self.unit)
        if self.name == "kv_heads" and units < shards:
            shard = shard * units // shards  # each device keeps a copy of the head that its queries use
        start = min(shard * length, self.size)
        stop = min(start + length, self.size)
        return range(start, stop)

    def stored_indices(self, mesh: MeshShape) -> np.ndarray:
        """For each place along the axis on the mesh, shard by shard, its place as published; -1 for padding."""
        indices = np.full((self.shards(mesh), self.shard_size(mesh)), -1, np.int32)
        for shard, row in enumerate(indices):
            span = self.span(mesh, shard)
            row[: len(span)] = np.arange(span.start, span.stop)
        return indices.ravel()


def put(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Places an array that every process has. `jax.device_put` would first compare their copies, which waits."""
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def owned(array: jax.Array) -> jax.Array:
    """The array in memory that a program may change in place. On a CPU it is copied if NumPy may share it."""
    if array.addressable_shards[0].device.platform != "cpu" or _known_as_owned.get(id(array)) is array:
        return array
    return copied(array)


def note_as_owned(array: jax.Array) -> None:
    """Tells `owned` that the devices allocated this array's memory themselves."""
    _known_as_owned[id(array)] = array


def copied(array: jax.Array) -> jax.Array:
    """The array in new memory. Each device copies its own shard, so any thread may do this beside the steps."""
    copies = []
    for shard in array.addressable_shards:
        copy = jax.device_put(shard.data, may_alias=False)
        copies.append(jax.block_until_ready(copy))
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, copies)


def partition_spec(axes: Sequence[Axis]) -> PartitionSpec:
    """How an array with these axes is split over the mesh."""
    mesh_axes = [MESH_AXES.get(axis.name) for axis in axes]
    return PartitionSpec(*mesh_axes)


def stored_shape(axes: Sequence[Axis], mesh: MeshShape) -> tuple[int, ...]:
    """The shape of the whole array on the mesh, padding and copies included."""
    return tuple(axis.shard_size(mesh) * axis.shards(mesh) for axis in axes)


def _divisors(number: int) -> str:
    divisors = [candidate for candidate in range(1, number + 1) if number % candidate == 0]
    return ", ".join(map(str, divisors))
