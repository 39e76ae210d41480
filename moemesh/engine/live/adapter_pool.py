"""The factors of all loaded adapters, side by side along the rank, and sharded as their matrices are."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from moemesh.convert.peft import Adapter
from moemesh.convert.peft_format import Pair
from moemesh.engine.step.adapter_buffers import FactorBuffers, adapter_buffers
from moemesh.errors import CapacityError
from moemesh.model.adapters import Factors, rank_range
from moemesh.model.decoder import Decoder
from moemesh.model.weights import Buffer
from moemesh.sharding.mesh import MESH_AXES, Axis, MeshShape, owned, put
from moemesh.sharding.placement import Placement


@dataclass(eq=False)
class AdapterPool:
    """Loading or unloading an adapter builds a new pool, from the adapters that the old one kept on the host."""

    adapters: Mapping[str, Adapter]  # by name
    ranges: dict[str, int]  # each adapter's part of the rank, as `rank_range` gives it
    factors: dict[str, Factors]  # on the devices, by the matrix's name; empty without adapters


def build_adapter_pool(
    adapters: Mapping[str, Adapter], model: Decoder, rank: int, mesh: Mesh, placement: Placement
) -> AdapterPool:
    """Puts these adapters on the devices, in a pool that has room for a total of `rank`."""
    starts = {}
    ranges = {}
    used = 0
    for name, adapter in adapters.items():
        starts[name] = used
        used += adapter.rank
        ranges[name] = rank_range(starts[name], used)
    if used > rank:
        raise CapacityError(
            f"the adapters' ranks would add up to {used}, but there is room for {rank}; unload one, or load the "
            "model with a larger lora_rank"
        )
    if not adapters:
        return AdapterPool(adapters, {}, {})

    factors = {}
    for matrix, buffers in adapter_buffers(model, rank).items():
        pairs = []
        for name, adapter in adapters.items():
            if matrix in adapter.factors:
                pairs.append((starts[name], adapter.factors[matrix]))
        factors[matrix] = _pool_factors(buffers, pairs, mesh, model.target.mesh, placement)
    return AdapterPool(adapters, ranges, jax.block_until_ready(factors))


def as_stored[A: (np.ndarray, jax.Array)](
    factor: A, axes: tuple[Axis, ...], mesh: MeshShape, table: A, part: tuple[slice, ...] | None = None
) -> A:
    """Puts a factor's experts in the order of their slots, and gives its split axes their padding and copies.

    Args:
        table: the placement's `physical_to_logical`.
        part: the slices of one shard, if only that is wanted.
    """
    for number, axis in enumerate(axes):
        wanted = part[number] if part else slice(None)
        if axis.name == "slots":
            layers = np.arange(len(factor))[:, None]
            factor = factor[layers, table[:, wanted]]
        elif axis.name in MESH_AXES:
            indices = axis.stored_indices(mesh)[wanted]  # -1 for padding
            along_axis: tuple[slice | np.ndarray, ...] = (slice(None),) * number + (indices,)
            later_axes = (1,) * (len(axes) - number - 1)
            is_real = (indices >= 0).reshape(-1, *later_axes)
            factor = factor[along_axis] * is_real.astype(factor.dtype)
    return factor


def _pool_factors(
    buffers: FactorBuffers, pairs: list[tuple[int, Pair]], mesh: Mesh, shape: MeshShape, placement: Placement
) -> Factors:
    """One matrix's factors. `pairs` has those of each adapter that changes it, after the start of its range."""
    a_parts = []
    b_parts = []
    is_used = np.zeros(buffers.is_used.axes[0].size, np.int32)  # [layers]
    for start, (a, b) in pairs:
        a_parts.append((start, a))
        b_parts.append((start, b))
        is_used |= a.reshape(len(a), -1).any(1)
    return Factors(
        a=_join_along_rank(buffers.a, a_parts, mesh, shape, placement),
        b=_join_along_rank(buffers.b, b_parts, mesh, shape, placement),
        is_used=put(is_used, NamedSharding(mesh, buffers.is_used.spec)),
    )


def _join_along_rank(
    buffer: Buffer, parts: list[tuple[int, np.ndarray]], mesh: Mesh, shape: MeshShape, placement: Placement
) -> jax.Array:
    """Builds one factor on the devices, shard by shard, with each part at its start along the rank."""
    sharding = NamedSharding(mesh, buffer.spec)
    rank_axis = [axis.name for axis in buffer.axes].index("rank")
    whole_shape = buffer.abstract(shape).shape

    shards = []
    for device, index in sharding.addressable_devices_indices_map(whole_shape).items():
        shard = np.zeros(buffer.shard_shape(shape), buffer.dtype)
        rank_first = shard.swapaxes(rank_axis, 0)  # a view
        for start, part in parts:
            stored = as_stored(part, buffer.axes, shape, placement.physical_to_logical, index)
            rank_first[start : start + part.shape[rank_axis]] = stored.swapaxes(rank_axis, 0)
        shards.append(jax.device_put(shard, device))

    array = jax.make_array_from_single_device_arrays(whole_shape, sharding, shards)
    return owned(array) if shape.devices > 1 else array
