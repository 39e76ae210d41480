"""The programs that change weights in place."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from moemesh.convert.matching import Binding
from moemesh.engine.step.programs import Programs
from moemesh.sharding.mesh import ALL_DEVICES, MESH_AXES, Axis, MeshShape


def lower_write(programs: Programs, binding: Binding, dtype: np.dtype) -> jax.stages.Lowered:
    """Writes one tensor, in the form that a checkpoint has it, into one entry of a weight's stack of layers.

    The program consumes the stack, and returns the new one. Its `sources` [slots] say which of the tensor's matrices
    each slot takes, or -1. A dense weight has one slot on each device.
    """
    buffer = binding.weight.buffer
    mesh = programs.shape
    is_dense = binding.experts is None
    matrices_shape = _matrices_shape(binding)

    def write(stack: Array, tensor: Array, entry: Array, sources: Array) -> Array:
        if programs.mesh.is_multi_process:
            tensor = _from_first_device(tensor)
        matrices = tensor.ravel()[: math.prod(matrices_shape)].reshape(matrices_shape)
        slots = jnp.argsort(sources < 0)  # those that take a matrix come first

        def write_slot(index: Array, stack: Array) -> Array:
            place = (entry,) if is_dense else (entry, slots[index])
            matrix = matrices[sources[slots[index]]]
            block_shape = stack.shape[len(place) :]
            block = _own_block(matrix, binding, mesh).reshape((1,) * len(place) + block_shape)
            corner = place + (0,) * len(block_shape)
            return lax.dynamic_update_slice(stack, block, corner)

        return lax.fori_loop(0, (sources >= 0).sum(), write_slot, stack)

    stack = programs.abstract(buffer)
    tensor = _replicated(programs, binding.tensor_shape, dtype)
    entry = _replicated(programs, ())
    slot_count = mesh.devices if is_dense else buffer.axes[1].size
    sources = jax.ShapeDtypeStruct((slot_count,), jnp.int32, sharding=NamedSharding(programs.mesh, P(ALL_DEVICES)))
    return programs.lower(write, (stack, tensor, entry, sources), stack.sharding, donate=(0,))


def _matrices_shape(binding: Binding) -> tuple[int, int, int]:
    """A tensor seen as a matrix for each of its experts. Only a fused tensor has more than one."""
    experts = binding.experts if binding.experts and binding.is_fused else 1
    rows, columns = binding.stored_shape
    return (experts, columns, rows) if binding.source.transposed else (experts, rows, columns)


def _from_first_device(tensor: Array) -> Array:
    """Gives every device the first one's copy, bit for bit. Across hosts, only process 0 has the real tensor."""
    bits = tensor.view(f"uint{8 * tensor.dtype.itemsize}")
    own_bits = jnp.where(lax.axis_index(ALL_DEVICES) == 0, bits, 0)
    return lax.psum(own_bits, ALL_DEVICES).view(tensor.dtype)


def _own_block(matrix: Array, binding: Binding, mesh: MeshShape) -> Array:
    """This device's shard of a matrix as a checkpoint has it, in the weight's type and with its padding."""
    buffer = binding.weight.buffer
    origin = binding.weight.origin
    if binding.source.transposed:
        matrix = matrix.T
    if origin.repeats == (1, 1):
        rows = binding.own_rows
        matrix = matrix[rows.start : rows.stop : rows.step]
    else:  # only scales are repeated, and they are small
        _, column_repeats = origin.repeats
        matrix = matrix[binding.repeated_rows].repeat(column_repeats, 1)
    if origin.derive:
        matrix = origin.derive.function(matrix)
    matrix = matrix.view(jnp.uint8) if buffer.dtype == jnp.uint8 else matrix.astype(buffer.dtype)

    axes = buffer.axes[1:] if binding.experts is None else buffer.axes[2:]
    if len(axes) != 2:
        axes = axes[:1]  # any further axes are flattened into the columns, and are not split
    for number, axis in enumerate(axes):
        if axis.shards(mesh) > 1 or axis.shard_size(mesh) != matrix.shape[number]:
            indices = own_indices(axis, mesh)
            is_real = jnp.expand_dims(indices, 1 - number) >= 0
            taken = jnp.take(matrix, indices, number)
            matrix = jnp.where(is_real, taken, 0)
    return matrix


def own_indices(axis: Axis, mesh: MeshShape) -> Array:
    """For each place along this device's shard of an axis, its place in the checkpoint; -1 for padding."""
    by_shard = jnp.asarray(axis.stored_indices(mesh).reshape(axis.shards(mesh), -1))
    if axis.name not in MESH_AXES:
        return by_shard[0]
    return by_shard[lax.axis_index(MESH_AXES[axis.name])]


def _replicated(programs: Programs, shape: tuple[int, ...], dtype: DTypeLike = jnp.int32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=programs.replicated)
