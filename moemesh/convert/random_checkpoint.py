"""A stand-in for a checkpoint, with random weights that are the same on every mesh."""

import math
import zlib
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from moemesh.convert.loader import load_weights
from moemesh.convert.matching import Binding
from moemesh.model.decoder import Decoder
from moemesh.sharding.mesh import ALL_DEVICES, put
from moemesh.sharding.placement import EMPTY, Placement

# Drawing billions of numbers would take minutes, so each tensor is a window on one cycle of them.
CYCLE = 1_000_003  # a prime, so that rows of any width do not repeat
SPREAD = 0.02


class RandomCheckpoint:
    concurrency = 8

    def __init__(self, bindings: list[Binding]) -> None:
        random = np.random.default_rng(0)
        noise = SPREAD * random.standard_normal(CYCLE, np.float32)

        @cache
        def cycle(dtype: np.dtype, fill: float | None) -> np.ndarray:
            if fill is not None:
                return np.full(CYCLE, fill, dtype)
            is_packed = dtype.kind in "iu"
            return np.frombuffer(random.bytes(CYCLE * dtype.itemsize), dtype) if is_packed else noise.astype(dtype)

        self._cycles: dict[str, np.ndarray] = {}
        for binding in bindings:
            origin = binding.weight.origin
            self._cycles |= dict.fromkeys(binding.names(), cycle(origin.dtype, origin.fill))

    def dtype(self, name: str) -> np.dtype:
        return self._cycles[name].dtype

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        flat = into.reshape(-1)
        at = _place_in_cycle(name, start)
        while flat.size:
            window = self._cycles[name][at : at + flat.size]
            flat[: window.size] = window
            flat = flat[window.size :]
            at = 0

    def experts_on_devices(self, binding: Binding, mesh: Mesh, placement: Placement) -> Array:
        """The same values that reading would give, made where they belong: [layers, slots, out, in]."""
        buffer = binding.weight.buffer
        size = math.prod(binding.matrix_shape)

        def start_of(layer: int, expert: int) -> int:
            matrix = (expert if binding.is_fused else 0) * binding.source.parts + binding.source.part
            return EMPTY if expert == EMPTY else _place_in_cycle(binding.name(layer, expert), matrix * size)

        def fill(cycle: Array, starts: Array) -> Array:
            def fill_layer(own: Array) -> Array:  # [slots] -> [slots, out, in]
                places = own[:, None, None] + lax.iota(jnp.int32, size).reshape(binding.matrix_shape)
                values = cycle.at[lax.rem(places, jnp.int32(CYCLE))].get(mode="clip", wrap_negative_indices=False)
                return jnp.where(own[:, None, None] == EMPTY, jnp.zeros((), cycle.dtype), values)

            return lax.map(fill_layer, starts)

        layers = zip(binding.weight.origin.layers, placement.physical_to_logical.tolist(), strict=True)
        starts = np.array([[start_of(layer, expert) for expert in experts] for layer, experts in layers], np.int32)
        cycle = self._cycles[next(binding.names())]
        is_bits = buffer.dtype == np.uint8  # as float8 is kept
        cycle = cycle.view(np.uint8) if is_bits else cycle.astype(buffer.dtype)
        by_slot = P(None, ALL_DEVICES)
        sharded = jax.shard_map(fill, mesh=mesh, in_specs=(P(), by_slot), out_specs=buffer.spec)
        program = jax.jit(sharded, compiler_options={"xla_gpu_autotune_level": 0})  # tuning would copy the stack
        with jax.numpy_rank_promotion("allow"):
            return program(put(cycle, NamedSharding(mesh, P())), put(starts, NamedSharding(mesh, by_slot)))


def load_random_weights(
    model: Decoder, bindings: list[Binding], mesh: Mesh, placement: Placement, progress: bool | None
) -> None:
    """GPUs make their experts themselves, which are most of a model and would take long to send."""
    checkpoint = RandomCheckpoint(bindings)
    is_gpu = mesh.devices.flat[0].platform == "gpu"
    from_host = []
    for binding in bindings:
        if is_gpu and is_plain_expert(binding):
            binding.weight.set_value(checkpoint.experts_on_devices(binding, mesh, placement))
        else:
            from_host.append(binding)
    load_weights(model, from_host, checkpoint, mesh, placement, progress)


def is_plain_expert(binding: Binding) -> bool:
    """Whether each slot holds one of the checkpoint's matrices just as it is."""
    origin = binding.weight.origin
    return binding.experts is not None and origin.derive is None and origin.repeats == (1, 1)


def _place_in_cycle(name: str, element: int) -> int:
    return (zlib.crc32(name.encode()) + element) % CYCLE
