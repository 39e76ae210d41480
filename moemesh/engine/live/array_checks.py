"""Checks the JAX arrays of an update where they are. Arrays on the host are checked as they are read."""

from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from moemesh.convert.matching import Binding
from moemesh.convert.tying import cannot_untie, tied_pair
from moemesh.convert.update_sources import Arrays
from moemesh.convert.updates import bind_update
from moemesh.convert.values import are_copies, is_below, is_finite, is_mask, not_below, not_finite, number_type
from moemesh.engine.step.compiler import Compiler
from moemesh.model.decoder import Decoder
from moemesh.model.heads.head import DraftHead


def check_arrays(
    model: Decoder,
    head: DraftHead | None,
    compiler: Compiler,
    on_host: Mapping[str, np.ndarray],
    on_devices: Mapping[str, jax.Array],
) -> None:
    """Raises if a JAX array is not finite, or if the update would untie the model's head from its embedding.

    `head` is the draft head, if the update has any of its tensors. This runs beside the steps, so it uses one
    device and no collective.
    """
    described = {name: (array.dtype, array.shape) for name, array in on_devices.items()}
    update = Arrays(on_host, described)
    bindings = bind_update(model, update, held=None, head=head)
    if head is not None:
        bindings += bind_update(head, update, held=None)
    for binding in bindings:
        for name in on_devices.keys() & binding.names():
            _check_values(compiler, binding, name, on_devices[name])
    _check_still_tied(model, {**on_host, **on_devices})


def values_program(
    compiler: Compiler, binding: Binding, shape: tuple[int, ...], dtype: np.dtype
) -> jax.stages.Compiled | None:
    """A program that says whether all or part of one of a weight's tensors is finite, or for indices in range.

    Returns None if any values of this type will do.
    """
    name = next(binding.names())
    below = binding.weight.origin.below
    numbers = number_type(name, dtype)
    if numbers is None and below is None:
        return None
    held_as = binding.weight.buffer.dtype
    is_masking = is_mask(name)

    def check(array: jax.Array) -> np.bool_ | jax.Array:
        if below is not None:
            return is_below(array, below)
        assert numbers is not None
        return is_finite(array, numbers, held_as, or_minus_infinity=is_masking)

    def lower() -> jax.stages.Lowered:
        tensor = jax.ShapeDtypeStruct(shape, dtype, sharding=_first_device(compiler))
        return jax.jit(check).lower(tensor)

    title = f"the check of {dtype} {shape}, as {held_as}"
    if is_masking:
        title += ", a mask"
    if below is not None:
        title += f", below {below}"
    return compiler.get(title, lower)


def _check_values(compiler: Compiler, binding: Binding, name: str, array: jax.Array) -> None:
    device = _first_device(compiler)
    below = binding.weight.origin.below
    for shard in array.addressable_shards:
        program = values_program(compiler, binding, shard.data.shape, shard.data.dtype)
        if program is None or shard.replica_id != 0:
            continue
        if not program(jax.device_put(shard.data, device)):
            raise not_finite(name) if below is None else not_below(name, below)


def _check_still_tied(model: Decoder, arrays: Mapping[str, np.ndarray | jax.Array]) -> None:
    pair = tied_pair(model, arrays)
    if pair is None:
        return
    embedding_name, head_name = pair
    embedding = arrays[embedding_name]
    head = arrays[head_name]
    if embedding is not head and not are_copies(np.asarray(embedding), np.asarray(head)):
        raise cannot_untie(embedding_name, head_name)


def _first_device(compiler: Compiler) -> NamedSharding:
    one_device = Mesh(compiler.programs.mesh.local_devices[:1], ["one"])
    return NamedSharding(one_device, P())
