"""The programs that change weights in place."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from moemesh.convert.matching import Binding
from moemesh.engine.step.programs import Programs
from moemesh.model.weights import Buffer
from moemesh.sharding.mesh import ALL_DEVICES, MESH_AXES, Axis, MeshShape
from moemesh.sharding.moves import most_rounds, move_experts


def scratch_for(buffer: Buffer, mesh: MeshShape) -> Buffer:
    """Room for one layer of a stack of experts to arrive. It is kept through a rebalance, as making it is slow."""
    _, slots, *matrix = buffer.axes
    return Buffer((Axis("slots", slots.size + mesh.devices), *matrix), buffer.dtype)


def lower_move(programs: Programs, buffers: list[Buffer]) -> jax.stages.Lowered:
    """(stacks of experts, their scratch, a layer, the rounds of `plan_rounds`) -> (both again, a scalar to wait for)"""

    def move(stacks: list[Array], scratch: list[Array], layer: Array, rounds: Array) -> tuple[Any, ...]:
        moved = [move_experts(*pair, layer, rounds) for pair in zip(stacks, scratch, strict=True)]
        return [stack for stack, _ in moved], [room for _, room in moved], layer + 1

    mesh = programs.shape
    arrays = [[programs.abstract(b) for b in own] for own in (buffers, [scratch_for(b, mesh) for b in buffers])]
    rounds = _everywhere(programs, (most_rounds(buffers[0].shard_shape(mesh)[1]), 3, mesh.devices))
    results = *jax.tree.map(lambda array: array.sharding, arrays), programs.replicated
    return programs.lower(move, (*arrays, _everywhere(programs, ()), rounds), results, donate=(0, 1))


def lower_write(programs: Programs, binding: Binding, dtype: np.dtype) -> jax.stages.Lowered:
    """(a weight, one of its tensors as a checkpoint has it, an entry, `sources`) -> the weight

    `sources` [slots] says which of the tensor's matrices each slot takes, or -1. A dense weight has one slot.
    Across hosts only the first device's copy of the tensor counts.
    """
    buffer = binding.weight.buffer
    origin = binding.weight.origin
    mesh = programs.shape
    source = binding.source
    axes = buffer.axes[1 if binding.experts is None else 2 :]
    height, *rest = binding.matrix_shape
    count = binding.experts if binding.is_fused else 1
    down, across = origin.repeats
    shape = count or 1, source.parts, -(-height // down), -(-math.prod(rest) // across)

    def own_block(matrix: Array) -> Array:
        matrix = origin.derive.function(matrix) if origin.derive else matrix
        matrix = matrix.view(jnp.uint8) if buffer.dtype == jnp.uint8 else matrix.astype(buffer.dtype)
        for number, (axis, repeats) in enumerate(zip(axes[: 2 if len(axes) == 2 else 1], origin.repeats, strict=False)):
            if repeats > 1 or axis.shards(mesh) > 1 or axis.shard_size(mesh) != axis.size:
                at = _own_indices(axis, mesh)
                matrix = jnp.where(jnp.expand_dims(at, 1 - number) >= 0, jnp.take(matrix, at // repeats, number), 0)
        return matrix

    def write(stack: Array, tensor: Array, entry: Array, sources: Array) -> Array:
        if programs.mesh.is_multi_process:
            bits = tensor.view(f"uint{8 * dtype.itemsize}")
            tensor = lax.psum(jnp.where(lax.axis_index(ALL_DEVICES) == 0, bits, 0), ALL_DEVICES).view(dtype)
        matrices = tensor.ravel()[: math.prod(shape)].reshape(shape)
        slots = jnp.argsort(sources < 0)

        def write_slot(index: Array, stack: Array) -> Array:
            place = (entry,) if binding.experts is None else (entry, slots[index])
            block = own_block(matrices[sources[slots[index]], source.part])
            block = block.reshape(*[1] * len(place), *stack.shape[len(place) :])
            return lax.dynamic_update_slice(stack, block, (*place, *[0] * (stack.ndim - len(place))))

        return lax.fori_loop(0, (sources >= 0).sum(), write_slot, stack)

    stack = programs.abstract(buffer)
    slots = mesh.devices if binding.experts is None else buffer.axes[1].size
    sources = jax.ShapeDtypeStruct((slots,), jnp.int32, sharding=NamedSharding(programs.mesh, P(ALL_DEVICES)))
    arguments = stack, _everywhere(programs, binding.tensor_shape, dtype), _everywhere(programs, ()), sources
    return programs.lower(write, arguments, stack.sharding, donate=(0,))


def _own_indices(axis: Axis, mesh: MeshShape) -> Array:
    by_shard = jnp.asarray(axis.stored_indices(mesh).reshape(axis.shards(mesh), -1))
    return by_shard[lax.axis_index(MESH_AXES[axis.name]) if axis.name in MESH_AXES else 0]


def _everywhere(programs: Programs, shape: tuple[int, ...], dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=programs.replicated)
