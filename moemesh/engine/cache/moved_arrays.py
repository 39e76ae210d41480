"""The arrays of the devices' state that belong to prefixes, and so go to the host with them."""

import math
from dataclasses import dataclass

import jax
import numpy as np

from moemesh.engine.hosts.host_copies import EntryKind
from moemesh.model.cache import CacheBuffer, CacheKind
from moemesh.model.weights import Buffer
from moemesh.sharding.mesh import MESH_AXES, TENSOR, Axis, MeshShape
from moemesh.type_aliases import PyTree

_ENTRY_KINDS: dict[CacheKind, EntryKind] = {
    CacheKind.PAGES: "page",
    CacheKind.WINDOW: "window",
    CacheKind.STATE: "state",
}


@dataclass(frozen=True)
class MovedArray:
    """An *entry* is what it holds of one page or one request slot."""

    leaf: int  # its place among the leaves of the state
    axis: int  # the one that counts entries
    buffer: Buffer

    @property
    def entry_axes(self) -> tuple[Axis, ...]:
        return self.buffer.axes[: self.axis] + self.buffer.axes[self.axis + 1 :]

    def entry_shape(self, mesh: MeshShape) -> tuple[int, ...]:
        """On each device."""
        return tuple(axis.shard_size(mesh) for axis in self.entry_axes)

    def entry_bytes(self, mesh: MeshShape) -> int:
        """On each device."""
        return math.prod(self.entry_shape(mesh)) * np.dtype(self.buffer.dtype).itemsize

    def batch_buffer(self, mesh: MeshShape, batch: int) -> Buffer:
        """An array [rows * batch, *entry] in which entries travel."""
        return Buffer((Axis("pages", mesh.rows * batch), *self.entry_axes), self.buffer.dtype)

    def parts(self, mesh: MeshShape) -> list[int]:
        """For each device of a row, the first that has the same shard. The host keeps one copy for all of those."""
        split = [axis for axis in self.entry_axes if MESH_AXES.get(axis.name) == TENSOR]
        held = [axis.stored_indices(mesh).reshape(mesh.tp, -1).tolist() for axis in split]  # [axes][ranks][places]
        shards = [[of_axis[rank] for of_axis in held] for rank in range(mesh.tp)]
        return [shards.index(shard) for shard in shards]


def moved_arrays(state_buffers: PyTree) -> dict[EntryKind, list[MovedArray]]:
    """Finds all that layers declare, and any other array with a row for each page, such as `history`."""
    arrays: dict[EntryKind, list[MovedArray]] = {}
    for leaf, buffer in enumerate(jax.tree.leaves(state_buffers)):
        if isinstance(buffer, CacheBuffer):
            arrays.setdefault(_ENTRY_KINDS[buffer.kind], []).append(MovedArray(leaf, 1, buffer))
        elif buffer.axes[0].name == "pages":
            arrays.setdefault("page", []).append(MovedArray(leaf, 0, buffer))
    return arrays
