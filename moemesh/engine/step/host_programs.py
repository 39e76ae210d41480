"""The programs that take entries out of the cache for the host, and put them back. Each kind has one of each."""

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.stages import Lowered

from moemesh.engine.cache.buffers import DeviceState
from moemesh.engine.cache.moved_arrays import MovedArray
from moemesh.engine.step.programs import Programs, shardings_of


def batch_shapes(programs: Programs, arrays: list[MovedArray], batch: int) -> list[ShapeDtypeStruct]:
    """For each array, [rows * batch, *entry]."""
    return [programs.abstract(array.batch_buffer(programs.shape, batch)) for array in arrays]


def lower_read(programs: Programs, arrays: list[MovedArray], batch: int) -> Lowered:
    """Copies each row's entries at some indices [rows, batch] into batches. Padding reads an entry of no use."""
    read_entries = _gather if programs.kernels.static_loops else _read_in_loop

    def read(state: DeviceState[Array], indices: Array) -> list[Array]:
        leaves = jax.tree.leaves(state)
        return [read_entries(leaves[array.leaf], array.axis, jnp.maximum(indices[0], 0)) for array in arrays]

    results = shardings_of(batch_shapes(programs, arrays, batch))
    return programs.lower(read, (programs.state, _indices(programs, batch)), results)


def lower_write(programs: Programs, arrays: list[MovedArray], batch: int) -> Lowered:
    """The reverse of `lower_read`, which skips the indices of -1. It consumes the state, and returns the new one."""
    write_entries = _scatter if programs.kernels.static_loops else _write_in_loop

    def write(state: DeviceState[Array], indices: Array, batches: list[Array]) -> DeviceState[Array]:
        leaves, structure = jax.tree.flatten(state)
        for array, entries in zip(arrays, batches, strict=True):
            leaves[array.leaf] = write_entries(leaves[array.leaf], array.axis, indices[0], entries)
        return jax.tree.unflatten(structure, leaves)

    arguments = (programs.state, _indices(programs, batch), batch_shapes(programs, arrays, batch))
    return programs.lower(write, arguments, shardings_of(programs.state), donate=(0,))


def _indices(programs: Programs, batch: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((programs.shape.rows, batch), jnp.int32, sharding=programs.by_row)


def _gather(cache: Array, axis: int, indices: Array) -> Array:
    return jnp.moveaxis(jnp.take(cache, indices, axis=axis, mode="clip"), axis, 0)


def _scatter(cache: Array, axis: int, indices: Array, entries: Array) -> Array:
    where = (*[slice(None)] * axis, indices)
    return cache.at[where].set(jnp.moveaxis(entries, 0, axis), mode="drop", wrap_negative_indices=False)


def _read_in_loop(cache: Array, axis: int, indices: Array) -> Array:
    return lax.map(lambda index: lax.dynamic_index_in_dim(cache, index, axis, keepdims=False), indices)


def _write_in_loop(cache: Array, axis: int, indices: Array, entries: Array) -> Array:
    (used,) = jnp.nonzero(indices >= 0, size=len(indices))

    def write_one(turn: Array, cache: Array) -> Array:
        return lax.dynamic_update_index_in_dim(cache, entries[used[turn]], indices[used[turn]], axis)

    return lax.fori_loop(0, jnp.count_nonzero(indices >= 0), write_one, cache)
