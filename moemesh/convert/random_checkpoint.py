"""A stand-in for a checkpoint, with random weights that are the same on every mesh."""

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
from moemesh.model.decoder import LayeredModel
from moemesh.sharding.mesh import ALL_DEVICES, put
from moemesh.sharding.placement import EMPTY, Placement

# Drawing billions of numbers would take minutes, so each tensor is a window on one cycle of them.
CYCLE = 1_000_003  # its length: a prime, so that rows of any width do not repeat
SPREAD = 0.02  # the standard deviation of random floats


class RandomCheckpoint:
    """A `Reader` of the tensors that these bindings name."""

    concurrency = 8

    def __init__(self, bindings: list[Binding]) -> None:
        random = np.random.default_rng(0)
        noise = SPREAD * random.standard_normal(CYCLE, np.float32)

        @cache
        def cycle_for(dtype: np.dtype, fill: float | None, below: int | None) -> np.ndarray:
            if below is not None:  # neighbours differ, as the experts of one token must
                return np.resize(random.permutation(below), CYCLE).astype(dtype)
            if fill is not None:
                return np.full(CYCLE, fill, dtype)
            if dtype.kind in "iu":  # packed codes, for which any bits will do
                return np.frombuffer(random.bytes(CYCLE * dtype.itemsize), dtype)
            return noise.astype(dtype)

        self._cycles: dict[str, np.ndarray] = {}  # for each tensor
        for binding in bindings:
            origin = binding.weight.origin
            cycle = cycle_for(origin.dtype, origin.fill, origin.below)
            self._cycles |= dict.fromkeys(binding.names(), cycle)

    def dtype(self, name: str) -> np.dtype:
        return self._cycles[name].dtype

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        unfilled = into.reshape(-1)
        position = _position_in_cycle(name, start)
        while unfilled.size:
            window = self._cycles[name][position : position + unfilled.size]
            unfilled[: window.size] = window
            unfilled = unfilled[window.size :]
            position = 0

    def experts_on_devices(self, binding: Binding, mesh: Mesh, placement: Placement) -> Array:
        """Makes on the devices the same values that reading would give: [layers, slots, out, in]."""
        buffer = binding.weight.buffer
        height, width = binding.matrix_shape
        row_stride = binding.own_rows.step * width

        def fill(cycle: Array, starts: Array) -> Array:
            def fill_layer(slot_starts: Array) -> Array:  # [slots] -> [slots, out, in]
                row_starts = lax.iota(jnp.int32, height)[:, None] * row_stride
                positions = slot_starts[:, None, None] + row_starts + lax.iota(jnp.int32, width)
                positions = lax.rem(positions, jnp.int32(CYCLE))
                values = cycle.at[positions].get(mode="clip", wrap_negative_indices=False)
                is_empty = slot_starts[:, None, None] == EMPTY
                return jnp.where(is_empty, jnp.zeros((), cycle.dtype), values)

            return lax.map(fill_layer, starts)

        cycle = self._cycles[next(binding.names())]
        is_kept_as_bits = buffer.dtype == np.uint8  # as float8 is
        cycle = cycle.view(np.uint8) if is_kept_as_bits else cycle.astype(buffer.dtype)
        starts = _starts_of_slots(binding, placement)  # [layers, slots]

        by_slot = P(None, ALL_DEVICES)
        sharded = jax.shard_map(fill, mesh=mesh, in_specs=(P(), by_slot), out_specs=buffer.spec)
        program = jax.jit(sharded, compiler_options={"xla_gpu_autotune_level": 0})  # tuning would copy the stack
        placed_cycle = put(cycle, NamedSharding(mesh, P()))
        placed_starts = put(starts, NamedSharding(mesh, by_slot))
        with jax.numpy_rank_promotion("allow"):
            return program(placed_cycle, placed_starts)


def load_random_weights(
    model: LayeredModel, bindings: list[Binding], mesh: Mesh, placement: Placement, progress: bool | None
) -> None:
    """Fills a model with random weights. GPUs make their own experts, which would take long to send."""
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
    """Whether each slot holds rows of one of the checkpoint's matrices, just as they are."""
    origin = binding.weight.origin
    if binding.experts is None or len(binding.matrix_shape) != 2:
        return False
    return origin.derive is None and origin.repeats == (1, 1) and not binding.source.transposed


def _starts_of_slots(binding: Binding, placement: Placement) -> np.ndarray:
    """int32 [layers, slots]: where each slot's matrix starts in the cycle, or `EMPTY`."""
    rows, columns = binding.stored_shape

    def start_of(layer: int, expert: int) -> int:
        if expert == EMPTY:
            return EMPTY
        experts_before = expert if binding.is_fused else 0  # in its tensor
        rows_before = experts_before * rows + binding.own_rows.start
        return _position_in_cycle(binding.name(layer, expert), rows_before * columns)

    starts = []
    for entry, layer in enumerate(binding.weight.origin.layers):
        experts = placement.physical_to_logical[binding.placement_row(entry)].tolist()
        starts.append([start_of(layer, expert) for expert in experts])
    return np.array(starts, np.int32)


def _position_in_cycle(name: str, element: int) -> int:
    """Each tensor starts at a place that its name decides."""
    return (zlib.crc32(name.encode()) + element) % CYCLE
