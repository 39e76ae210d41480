"""One kind of entry in a process's host memory, and its copies from and to that process's devices."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from moemesh.engine.cache.moved_arrays import MovedArray
from moemesh.sharding.mesh import MeshShape

PINNED = "pinned_host"


def row_groups(mesh: Mesh) -> list[int]:
    """For each data row, the number of its group. The rows of a group are on the same hosts, and share entries."""
    processes = [[device.process_index for device in row] for row in mesh.devices]
    firsts = [processes.index(row) for row in processes]
    return [sorted(set(firsts)).index(first) for first in firsts]


class _Shard(NamedTuple):
    """One shard of one array in one row, which several of the process's devices may have."""

    array: int  # its place among the kind's arrays
    row: int
    part: int
    devices: list[jax.Device]


class HostArrays:
    """`start_save` waits for nothing, and is for the thread that launches. The others are for the one that copies.

    Args:
        batch_shapes: for each of `arrays`, the batch [rows * batch, *entry] in which its entries travel.
        count: the entries that each group of rows has room for.
    """

    def __init__(
        self,
        arrays: list[MovedArray],
        batch_shapes: list[jax.ShapeDtypeStruct],
        count: int,
        mesh: Mesh,
        shape: MeshShape,
    ) -> None:
        self._batch_shapes = batch_shapes
        self._count = count
        self._groups = row_groups(mesh)
        self._shards = list(_local_shards(arrays, mesh, shape))
        self._stored: dict[tuple[int, int, int], np.ndarray] = {}  # by array, group and part: [count, *entry]
        # By array, row and part: what stands in for the batch of a row that fetches nothing, so that none is sent.
        self._blanks: dict[tuple[int, int, int], list[jax.Array]] = {}

    def start_save(self, batches: list[jax.Array], host_indices: np.ndarray) -> list[tuple[_Shard, jax.Array]]:
        """Has the devices send their batches to the host once they have made them, for `finish_save`."""
        on_devices = [{shard.device: shard.data for shard in batch.addressable_shards} for batch in batches]
        sent = []
        for shard in self._shards:
            if host_indices[shard.row, 0] >= 0:
                sender = shard.devices[shard.array % len(shard.devices)]  # so that their links share the work
                sent.append((shard, _send_to_host(on_devices[shard.array][sender], sender)))
        return sent

    def finish_save(self, sent: list[tuple[_Shard, jax.Array]], host_indices: np.ndarray, helpers: Executor) -> None:
        """Waits for the batches, and stores their entries."""

        def store(stored: np.ndarray, row: int, batch: jax.Array) -> None:
            indices = _without_padding(host_indices[row])
            stored[indices] = np.asarray(batch)[: len(indices)]

        copies = [helpers.submit(store, self._stored_for(shard), shard.row, batch) for shard, batch in sent]
        for copy in copies:
            copy.exception()  # none may still be writing when a failure is raised
        for copy in copies:
            copy.result()

    def fetch(self, host_indices: np.ndarray, helpers: Executor) -> list[jax.Array]:
        """Copies entries to the devices as batches, and waits until they are there."""

        def send(shard: _Shard, stored: np.ndarray) -> list[jax.Array]:
            indices = _without_padding(host_indices[shard.row])
            blank = self._blanks.get((shard.array, shard.row, shard.part))
            if blank is not None and not len(indices):
                return blank
            batch = _aligned_empty((host_indices.shape[1], *stored.shape[1:]), stored.dtype)
            np.take(stored, indices, axis=0, out=batch[: len(indices)], mode="clip")  # which needs no buffer
            copies = jax.device_put([batch] * len(shard.devices), shard.devices)
            if not len(indices):
                self._blanks[shard.array, shard.row, shard.part] = copies
            return copies

        on_devices: list[list[jax.Array]] = [[] for _ in self._batch_shapes]
        sources = [self._stored_for(shard) for shard in self._shards]
        for shard, copies in zip(self._shards, helpers.map(send, self._shards, sources), strict=True):
            on_devices[shard.array] += copies
        batches = [
            jax.make_array_from_single_device_arrays(shape.shape, shape.sharding, copies)
            for shape, copies in zip(self._batch_shapes, on_devices, strict=True)
        ]
        return jax.block_until_ready(batches)

    @property
    def nbytes(self) -> int:
        """The most that the arrays made so far can take."""
        return sum(stored.nbytes for stored in self._stored.values())

    def free(self) -> None:
        self._stored.clear()
        self._blanks.clear()

    def _stored_for(self, shard: _Shard) -> np.ndarray:
        key = (shard.array, self._groups[shard.row], shard.part)
        if key not in self._stored:
            shape = self._batch_shapes[shard.array]
            _, *entry = shape.sharding.shard_shape(shape.shape)
            self._stored[key] = np.empty((self._count, *entry), shape.dtype)  # it takes memory only as it fills
        return self._stored[key]


def _local_shards(arrays: list[MovedArray], mesh: Mesh, shape: MeshShape) -> Iterator[_Shard]:
    local = set(mesh.local_devices)
    for number, array in enumerate(arrays):
        parts = array.parts(shape)
        holders = defaultdict(list)
        for (row, rank), device in np.ndenumerate(mesh.devices):
            if device in local:
                holders[row, parts[rank]].append(device)
        for (row, part), devices in holders.items():
            yield _Shard(number, row, part, devices)


def _send_to_host(array: jax.Array, device: jax.Device) -> jax.Array:
    """Starts a copy and returns at once. A GPU writes pinned memory by itself, beside its kernels."""
    if not _has_pinned_memory(device):
        array.copy_to_host_async()
        return array
    return jax.device_put(array, array.sharding.with_memory_kind(PINNED))


def _has_pinned_memory(device: jax.Device) -> bool:
    """A CPU offers it too, but its arrays are on the host already."""
    return device.platform != "cpu" and any(memory.kind == PINNED for memory in device.addressable_memories())


def _without_padding(indices: np.ndarray) -> np.ndarray:
    return indices[indices >= 0]


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that a CPU device can use without a copy."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
