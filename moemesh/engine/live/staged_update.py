"""Writes an update's tensors into the model's weights.

Tensors on the host are cut into shards there, as at loading. A JAX array is written by a small program, so that it
never visits the host.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.loader import held_experts, place_shards, read_shards
from moemesh.convert.matching import Binding
from moemesh.convert.update_sources import Arrays
from moemesh.convert.updates import bind_update, check_ties
from moemesh.engine.hosts.orders import ArrayType
from moemesh.engine.live.array_checks import values_program
from moemesh.engine.live.stack_checks import survey_program
from moemesh.engine.live.update_programs import lower_write
from moemesh.engine.step.compiler import Compiler
from moemesh.model.decoder import Decoder, LayeredModel
from moemesh.model.heads.head import DraftHead
from moemesh.model.weights import Weight
from moemesh.sharding.mesh import ALL_DEVICES, put
from moemesh.sharding.placement import EMPTY, Placement


class _DeviceWrite(NamedTuple):
    """Where one JAX array goes, and the program that puts it there."""

    name: str
    array_type: ArrayType
    program: jax.stages.Compiled
    binding: Binding
    entry: int  # in the weight's stack of layers
    expert: int


class StagedUpdate:
    """An update that has been read and checked. Making one changes nothing, and any thread may do so.

    Args:
        described: the tensors of `update` that are JAX arrays in process 0. They are not read.
        head: as for `bind_update`.
    """

    def __init__(
        self,
        model: LayeredModel,
        compiler: Compiler,
        placement: Placement,
        update: Checkpoint | Arrays,
        described: Mapping[str, ArrayType],
        head: DraftHead | None = None,
    ) -> None:
        self._model = model
        self._programs = compiler.programs
        mesh = compiler.programs.mesh

        bindings = bind_update(model, update, held_experts(mesh, placement), head)
        to_read = update.tensors.keys() - described.keys()
        if isinstance(model, Decoder):
            check_ties(model, update, to_read)
        from_host = [binding for binding in bindings if not to_read.isdisjoint(binding.names())]
        self._shards = list(read_shards(model, from_host, update, mesh, placement, only=to_read))
        self._device_writes = _plan_device_writes(compiler, bindings, described)

    @property
    def written_in_place(self) -> list[Weight]:
        """The weights whose arrays `write` consumes."""
        return [write.binding.weight for write in self._device_writes]

    def write(self, on_devices: Mapping[str, jax.Array], placement: Placement) -> None:
        """Replaces the model's weights. A follower has no `on_devices`, and joins in with zeros."""
        place_shards(self._model, self._shards, self._programs.mesh)
        for write in self._device_writes:
            if on_devices:
                self._write_tensor(write, _on_one_device(on_devices[write.name]), placement)
            else:
                self._write_tensor(write, np.zeros(write.array_type.shape, write.array_type.dtype), placement)

    def _write_tensor(self, write: _DeviceWrite, tensor: jax.Array | np.ndarray, placement: Placement) -> None:
        mesh = self._programs.mesh
        replicated = self._programs.replicated
        weight = write.binding.weight

        tensor = tensor.reshape(write.binding.tensor_shape)  # a single number may have any shape
        copies = [jax.device_put(tensor, device) for device in mesh.local_devices]
        everywhere = jax.make_array_from_single_device_arrays(tensor.shape, replicated, copies)
        entry = put(np.array(write.entry, np.int32), replicated)
        sources = put(_sources_of_slots(write, placement, mesh.size), NamedSharding(mesh, P(ALL_DEVICES)))

        written = write.program(weight.get_value(), everywhere, entry, sources)
        weight.set_value(jax.block_until_ready(written))  # waiting keeps the copies of one tensor alive at a time


def warm_up_writes(model: LayeredModel, bindings: list[Binding], compiler: Compiler) -> None:
    """Compiles the check and the write of each weight, from the checkpoint's type and from the model's."""
    for binding in bindings:
        if not compiler.programs.mesh.is_multi_process:
            survey_program(compiler, binding)
        dtypes = {jax.dtypes.canonicalize_dtype(binding.weight.origin.dtype)}  # JAX narrows int64
        if binding.is_float:
            dtypes.add(np.dtype(model.target.dtype))
        for dtype in dtypes:
            _write_program(compiler, binding, dtype)
            values_program(compiler, binding, binding.tensor_shape, dtype)


def _plan_device_writes(
    compiler: Compiler, bindings: list[Binding], described: Mapping[str, ArrayType]
) -> list[_DeviceWrite]:
    if not described:
        return []
    writes = []
    for binding in bindings:
        for name, (entry, expert) in binding.places():
            if name in described:
                program = _write_program(compiler, binding, np.dtype(described[name].dtype))
                writes.append(_DeviceWrite(name, described[name], program, binding, entry, expert))
    return writes


def _write_program(compiler: Compiler, binding: Binding, dtype: np.dtype) -> jax.stages.Compiled:
    name = f"the write of {next(binding.names())} {binding.tensor_shape} {dtype}"
    name += f", part {binding.source.part}, as {binding.weight.dtype}"
    return compiler.get(name, lower_write, compiler.programs, binding, dtype)


def _sources_of_slots(write: _DeviceWrite, placement: Placement, devices: int) -> np.ndarray:
    """int32 [slots]: which of the tensor's matrices each slot takes, or `EMPTY`."""
    if write.binding.experts is None:
        return np.zeros(devices, np.int32)
    experts = placement.physical_to_logical[write.binding.placement_row(write.entry)]
    if write.binding.is_fused:
        return experts
    return np.where(experts == write.expert, 0, EMPTY).astype(np.int32)


def _on_one_device(array: jax.Array) -> jax.Array:
    """Gathers a sharded array on the devices, where `jax.device_put` would do so on the host."""
    if not array.is_fully_replicated:
        assert isinstance(array.sharding, NamedSharding)
        replicated = NamedSharding(array.sharding.mesh, P())
        array = jax.jit(jax.lax.stop_gradient, out_shardings=replicated)(array)
    return array.addressable_data(0)
