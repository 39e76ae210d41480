"""Keeps a process's share of the weights, and of the adapter pool, in host memory while the engine sleeps."""

from dataclasses import dataclass

import jax
import numpy as np
from flax import nnx
from jax.sharding import Sharding

from moemesh.engine.live.weights import LiveWeights
from moemesh.engine.runtime.memory import free_host_memory
from moemesh.engine.step.programs import weight_arrays
from moemesh.errors import AsleepError
from moemesh.sharding.mesh import owned
from moemesh.type_aliases import PyTree

OFFLOADED = "the engine is asleep with its weights on the host; wake them first"


@dataclass(frozen=True)
class _HostArray:
    """This process's shards of one array. Devices that hold the same shard share one copy of it."""

    shape: tuple[int, ...]
    sharding: Sharding
    shards: dict[jax.Device, np.ndarray]


class WeightOffload:
    """Each move copies everything before it lets go of anything, so one that runs out of memory changes nothing.

    The arrays are dropped and never deleted, because a caller's `Model` may share them.
    """

    def __init__(self, weights: LiveWeights) -> None:
        self._weights = weights
        self._on_host: PyTree | None = None  # the arrays of the model and of any drafter, and the pool's factors

    def check_on_devices(self) -> None:
        if self._on_host is not None:
            raise AsleepError(OFFLOADED)

    def to_host(self) -> None:
        if self._on_host is not None:
            return
        weights = self._weights
        drafter_arrays = [] if weights.drafter is None else weights.drafter.arrays
        on_devices = (weights.arrays + drafter_arrays, weights.adapter_pool.factors)
        _check_host_has_room(jax.tree.leaves(on_devices))
        self._on_host = jax.tree.map(_to_host, on_devices)

        for variable in self._variables():
            variable.set_value(variable.buffer.abstract(weights.model.target.mesh))
        weights.arrays = []
        if weights.drafter is not None:
            weights.drafter.arrays = []
        weights.adapter_pool.factors = {}

    def to_devices(self) -> None:
        if self._on_host is None:
            return
        weights = self._weights
        arrays, factors = jax.block_until_ready(jax.tree.map(_to_devices, self._on_host))
        factors = jax.tree.map(owned, factors)  # loading an adapter writes into them
        self._on_host = None

        for variable, array in zip(self._variables(), arrays, strict=True):
            variable.set_value(array)
        weights.arrays = weight_arrays(weights.model)
        if weights.drafter is not None:
            weights.drafter.arrays = weight_arrays(weights.drafter.module)
        weights.adapter_pool.factors = factors

    def close(self) -> None:
        self._on_host = None

    def _variables(self) -> list[nnx.Variable]:
        """The live model's own variables and then the drafter's, in the order of `weight_arrays`."""
        drafter = self._weights.drafter
        states = [nnx.state(self._weights.model), None if drafter is None else nnx.state(drafter.module)]
        return jax.tree.leaves(states, is_leaf=lambda node: isinstance(node, nnx.Variable))


def _check_host_has_room(arrays: list[jax.Array]) -> None:
    """The kernel would sooner kill the process than refuse it memory. A CPU's arrays need none: they are not copied."""
    if arrays[0].addressable_shards[0].device.platform == "cpu":
        return
    needed = sum(shard.data.nbytes for array in arrays for shard in _distinct_shards(array).values())
    free = free_host_memory()
    if needed > free:
        raise MemoryError(f"the weights take {needed / 2**30:.1f} GiB, and the host has {free / 2**30:.1f} GiB free")


def _distinct_shards(array: jax.Array) -> dict[str, jax.Shard]:
    return {str(shard.index): shard for shard in array.addressable_shards}


def _to_host(array: jax.Array) -> _HostArray:
    copies = jax.device_get({index: shard.data for index, shard in _distinct_shards(array).items()})
    shards = {shard.device: copies[str(shard.index)] for shard in array.addressable_shards}
    return _HostArray(array.shape, array.sharding, shards)


def _to_devices(array: _HostArray) -> jax.Array:
    shards = [jax.device_put(shard, device) for device, shard in array.shards.items()]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
