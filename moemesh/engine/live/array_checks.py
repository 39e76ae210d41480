"""Checks the JAX arrays of an update where they are. Arrays on the host are checked as they are read."""

from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from moemesh.convert.matching import Binding
from moemesh.convert.tying import cannot_untie, tied_pair
from moemesh.convert.updates import Arrays, bind_update
from moemesh.convert.values import are_copies, is_finite, is_mask, not_finite, number_type
from moemesh.engine.step.compiler import Compiler
from moemesh.model.decoder import Decoder


def check_arrays(
    model: Decoder, compiler: Compiler, on_host: Mapping[str, np.ndarray], on_devices: Mapping[str, jax.Array]
) -> None:
    """It runs beside the steps, so it uses one device and no collective."""
    described = {name: (array.dtype, array.shape) for name, array in on_devices.items()}
    bindings = bind_update(model, Arrays(on_host, described), held=None)
    device = _first_device(compiler)
    for binding in bindings:
        for name in on_devices.keys() & binding.names():
            for shard in on_devices[name].addressable_shards:
                program = finite_program(compiler, binding, shard.data.shape, shard.data.dtype)
                if program and shard.replica_id == 0 and not program(jax.device_put(shard.data, device)):
                    raise not_finite(name)

    arrays = {**on_host, **on_devices}
    pair = tied_pair(model, arrays)
    if pair:
        embedding, head = (arrays[name] for name in pair)
        if embedding is not head and not are_copies(np.asarray(embedding), np.asarray(head)):
            raise cannot_untie(*pair)


def finite_program(
    compiler: Compiler, binding: Binding, shape: tuple[int, ...], dtype: np.dtype
) -> jax.stages.Compiled | None:
    """(all or part of one of the weight's tensors) -> whether it is finite. None if it cannot be otherwise."""
    name = next(binding.names())
    numbers = number_type(name, dtype)
    if numbers is None:
        return None
    held_as = binding.weight.buffer.dtype
    is_masking = is_mask(name)

    def lower() -> jax.stages.Lowered:
        tensor = jax.ShapeDtypeStruct(shape, dtype, sharding=_first_device(compiler))
        return jax.jit(lambda array: is_finite(array, numbers, held_as, or_minus_infinity=is_masking)).lower(tensor)

    return compiler.get(f"the check of {dtype} {shape}, as {held_as}{', a mask' if is_masking else ''}", lower)


def _first_device(compiler: Compiler) -> NamedSharding:
    return NamedSharding(Mesh(compiler.programs.mesh.local_devices[:1], ["one"]), P())
