"""The factors of all loaded adapters, side by side along the rank, and sharded as their matrices are."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from moemesh.convert.peft import Adapter
from moemesh.engine.step.adapter_buffers import adapter_buffers
from moemesh.errors import CapacityError
from moemesh.model.adapters import Factors, rank_range
from moemesh.model.decoder import Decoder
from moemesh.model.weights import Buffer
from moemesh.sharding.mesh import MESH_AXES, Axis, MeshShape, owned, put
from moemesh.sharding.placement import Placement


@dataclass(eq=False)
class AdapterPool:
    adapters: Mapping[str, Adapter]  # on the host, from where the adapter pool is built anew at each change
    ranges: dict[str, int]  # as `rank_range` gives them
    factors: dict[str, Factors]


def build_adapter_pool(
    adapters: Mapping[str, Adapter], model: Decoder, rank: int, mesh: Mesh, placement: Placement
) -> AdapterPool:
    stops = list(itertools.accumulate(adapter.rank for adapter in adapters.values()))
    if stops and stops[-1] > rank:
        raise CapacityError(
            f"the adapters' ranks would add up to {stops[-1]}, but there is room for {rank}; unload one, or load the "
            "model with a larger lora_rank"
        )
    starts = dict(zip(adapters, [0, *stops], strict=False))
    shape = model.target.mesh
    factors = {}

    def assemble(buffer: Buffer, parts: list[tuple[int, np.ndarray]]) -> jax.Array:
        sharding = NamedSharding(mesh, buffer.spec)
        along = [axis.name for axis in buffer.axes].index("rank")
        whole = buffer.abstract(shape).shape
        shards = []
        for device, index in sharding.addressable_devices_indices_map(whole).items():
            shard = np.zeros(buffer.shard_shape(shape), buffer.dtype)
            for start, part in parts:
                own = shard.swapaxes(along, 0)[start : start + part.shape[along]].swapaxes(along, 0)
                own[...] = as_stored(part, buffer.axes, shape, placement.physical_to_logical, index)
            shards.append(jax.device_put(shard, device))
        array = jax.make_array_from_single_device_arrays(whole, sharding, shards)
        return owned(array) if shape.devices > 1 else array

    for name, buffers in adapter_buffers(model, rank).items() if adapters else ():
        pairs = [(starts[key], adapter.factors[name]) for key, adapter in adapters.items() if name in adapter.factors]
        a, b = (assemble(buffers[side], [(start, pair[side]) for start, pair in pairs]) for side in (0, 1))
        is_used = np.zeros(buffers.is_used.axes[0].size, np.int32)
        for _, (own_a, _) in pairs:
            is_used |= own_a.reshape(len(own_a), -1).any(1)
        factors[name] = Factors(a, b, put(is_used, NamedSharding(mesh, buffers.is_used.spec)))
    ranges = {name: rank_range(start, stop) for (name, start), stop in zip(starts.items(), stops, strict=True)}
    return AdapterPool(adapters, ranges, jax.block_until_ready(factors))


def as_stored(factor: Any, axes: tuple[Axis, ...], mesh: MeshShape, table: Any, part: Any = None) -> Any:
    """From the order of experts to that of slots, with the padding and copies of split axes. NumPy or JAX.

    `table` is the placement's, and `part` the slices of one shard, if only that is wanted.
    """
    for number, axis in enumerate(axes):
        own = part[number] if part else slice(None)
        if axis.name == "slots":
            factor = factor[np.arange(len(factor))[:, None], table[:, own]]
        elif axis.name in MESH_AXES:
            indices = axis.stored_indices(mesh)[own]
            is_real = (indices >= 0).reshape(-1, *[1] * (len(axes) - number - 1))
            factor = factor[(slice(None),) * number + (indices,)] * is_real.astype(factor.dtype)
    return factor
