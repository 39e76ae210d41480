"""The inverse of loading: from a model's stacked and sharded weights to a checkpoint's tensors, by name."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from moemesh.convert.matching import Binding, bind_weights
from moemesh.convert.safetensors import Tensor
from moemesh.errors import InputError
from moemesh.model.decoder import Decoder, LayeredModel
from moemesh.model.matrix_stack import MatrixStack, stacks_of
from moemesh.model.weights import Weight
from moemesh.sharding.placement import EMPTY, Placement


class _Part(NamedTuple):
    """What one weight gives to a tensor. A tensor that fuses two projections has two parts."""

    binding: Binding
    entry: int  # in the weight's stack of layers
    expert: int  # 0 unless the tensor is one expert's


class ModelTensors(Mapping[str, np.ndarray]):
    """A model's weights as a checkpoint has them. Each look-up copies one tensor to the host, and nothing is kept.

    A tensor has the type of the model's array, except that codes have their published type, and that matrices which
    were quantised at loading are decoded. Padding is left out. A look-up raises if the copies of an expert or of a
    KV head differ.

    Args:
        model: if its mesh has several processes, each of them must make the same look-ups.
        like: the tensors of a checkpoint, whose spelling is followed. By default it is the family's usual one.
    """

    def __init__(self, model: LayeredModel, like: Mapping[str, Tensor | None] | None = None) -> None:
        dtype = model.embed_tokens.dtype if isinstance(model, Decoder) else model.target.dtype
        self.dtype = np.dtype(dtype)  # of most of its floats
        self._mesh = model.target.mesh
        self._table = placement_of(model).physical_to_logical
        stacks = [stack for stack in stacks_of(model) if stack.encoding is not None]
        self._int8_stacks = {id(stack.weight): stack for stack in stacks if _is_int8(stack)}
        self._quantized = {
            id(weight)
            for stack in stacks
            if not _is_int8(stack)
            for weight in (stack.weight, stack.scales, stack.row_scales)
        }
        int8_scales = {id(stack.row_scales) for stack in self._int8_stacks.values()}

        self._parts: dict[str, list[_Part]] = defaultdict(list)
        for binding in bind_weights(model, like):
            if id(binding.weight) not in int8_scales:
                for name, (entry, expert) in binding.places():
                    self._parts[name].append(_Part(binding, entry, expert))
        self._parts = dict(self._parts)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def __getitem__(self, name: str) -> np.ndarray:
        parts = self._parts[name]
        first = parts[0].binding
        matrices = None  # [experts or 1, rows, columns]
        for binding, entry, expert in parts:
            experts = range(binding.experts) if binding.experts and binding.is_fused else [expert]
            for index, own_expert in enumerate(experts):
                values = self._published_values(binding, entry, own_expert)
                if matrices is None:
                    matrices = np.zeros((len(experts), *binding.stored_shape), values.dtype)
                _write_rows(matrices[index], values, binding, name)

        assert matrices is not None
        if first.source.transposed:
            matrices = matrices.swapaxes(1, 2)
        elements = matrices.ravel()
        missing = math.prod(first.tensor_shape) - elements.size  # a tensor may be published with padding
        if missing:
            elements = np.pad(elements, (0, missing))
        return elements.reshape(first.tensor_shape)

    def is_quantized(self, name: str) -> bool:
        """Whether the tensor holds the codes or the scales of a matrix that the checkpoint had quantised."""
        return id(self._parts[name][0].binding.weight) in self._quantized

    def _published_values(self, binding: Binding, entry: int, expert: int) -> np.ndarray:
        """[rows, columns] of one layer and one expert, with whatever loading computed undone."""
        weight = binding.weight
        values = self._held_values(binding, weight, entry, expert)
        int8_stack = self._int8_stacks.get(id(weight))
        if int8_stack is not None:
            assert int8_stack.row_scales is not None
            scales = self._held_values(binding, int8_stack.row_scales, entry, expert)
            return (values.view(np.int8) * scales).astype(self.dtype)
        if weight.origin.derive is not None:  # besides int8, only scales that divide are derived
            return _undo_reciprocal(values)
        if values.dtype == np.uint8:
            return values.view(weight.origin.dtype)
        return values

    def _held_values(self, binding: Binding, weight: Weight, entry: int, expert: int) -> np.ndarray:
        """[rows, columns] of one layer and one expert, without padding and copies."""
        name = binding.name(weight.origin.layers[entry], expert)
        array = weight.get_value()
        if binding.experts is None:
            axes = weight.buffer.axes[1:]
            values = _to_host(array, (entry,))
        else:
            axes = weight.buffer.axes[2:]
            first, *others = np.flatnonzero(self._table[binding.placement_row(entry)] == expert).tolist()
            values = _to_host(array, (entry, first))
            for slot in others:
                if _to_host(array, (entry, slot)).tobytes() != values.tobytes():
                    raise unequal_replicas(name, expert, first, slot)

        for number, axis in enumerate(axes):
            values = _without_copies(values, number, axis.stored_indices(self._mesh), name)
        return values.reshape(len(values), -1)


def placement_of(model: LayeredModel) -> Placement:
    """The placement that a model's own routers follow. It is the inverse of `replica_lookup`."""
    if model.moe is None:
        return Placement(np.zeros((0, 0), np.int32))
    slots, _, counts = (np.asarray(table.get_value()) for table in model.moe.router.replicas)
    table = np.full(slots.shape, EMPTY, np.int32)
    for layer, (own_slots, own_counts) in enumerate(zip(slots, counts, strict=True)):
        experts = np.repeat(np.arange(len(own_counts)), own_counts)
        table[layer, own_slots[: len(experts)]] = experts
    return Placement(table)


def unequal_replicas(name: str, expert: int, first_slot: int, other_slot: int) -> InputError:
    """The error for a model in which an edit reached only some of an expert's slots."""
    return InputError(
        f"the replicas of expert {expert} differ in {name}: slots {first_slot} and {other_slot} both hold that "
        "expert, so an edit must change them alike"
    )


def unequal_heads(name: str) -> InputError:
    """The error for a model in which an edit reached only some of a KV head's copies."""
    return InputError(
        f"the copies of a KV head differ in {name}: with more devices in tp than KV heads, several hold each head, "
        "so an edit must change them alike"
    )


def _is_int8(stack: MatrixStack) -> bool:
    return stack.encoding is not None and stack.format is None


def _to_host(array: jax.Array | np.ndarray, index: tuple[int, ...]) -> np.ndarray:
    """`array[index]`, put together from the shards. In one process it has no collective, so it can run beside steps."""
    if isinstance(array, np.ndarray):
        return array[index]
    if not array.is_fully_addressable and not array.is_fully_replicated:
        assert isinstance(array.sharding, jax.NamedSharding)
        everywhere = jax.NamedSharding(array.sharding.mesh, jax.P())
        return np.asarray(jax.jit(operator.getitem, out_shardings=everywhere)(array, index))
    if array.is_fully_replicated:
        array = array.addressable_data(0)

    depth = len(index)
    values = np.empty(array.shape[depth:], array.dtype)
    for shard in array.addressable_shards:
        spans = [range(size)[part] for size, part in zip(array.shape, shard.index, strict=True)]
        if shard.replica_id == 0 and all(place in span for place, span in zip(index, spans, strict=False)):
            own_index = tuple(place - span.start for place, span in zip(index, spans, strict=False))
            values[shard.index[depth:]] = _part_of_shard(shard.data, own_index, shard.device.platform)
    return values


def _part_of_shard(shard: jax.Array, index: tuple[int, ...], platform: str) -> np.ndarray:
    if platform == "cpu":  # NumPy shares its memory
        return np.asarray(shard)[index]
    rest = shard.shape[len(index) :]
    part = lax.dynamic_slice(shard, index + (0,) * len(rest), (1,) * len(index) + rest)
    return np.asarray(part).reshape(rest)


def _without_copies(values: np.ndarray, axis: int, stored_indices: np.ndarray, name: str) -> np.ndarray:
    """Puts an axis in its published order. `stored_indices` is that of `Axis`."""
    if np.array_equal(stored_indices, np.arange(len(stored_indices))):
        return values
    places = np.flatnonzero(stored_indices >= 0)
    _, firsts = np.unique(stored_indices[places], return_index=True)
    published = values.take(places[firsts], axis)
    has_copies = len(firsts) < len(places)
    if has_copies and published.take(stored_indices[places], axis).tobytes() != values.take(places, axis).tobytes():
        raise unequal_heads(name)
    return published


def _write_rows(matrix: np.ndarray, values: np.ndarray, binding: Binding, name: str) -> None:
    """Puts a weight's values in their rows of a tensor's matrix. Of repeated scales, one of each is kept."""
    if binding.weight.origin.repeats == (1, 1):
        rows = binding.own_rows
        matrix[rows.start : rows.stop : rows.step] = values
        return

    _, column_repeats = binding.weight.origin.repeats
    matrix[binding.repeated_rows] = values[:, ::column_repeats]
    repeated = matrix[binding.repeated_rows].repeat(column_repeats, 1)[:, : values.shape[1]]
    if repeated.tobytes() != values.tobytes():
        raise InputError(f"the copies of a scale differ in {name}: this mesh splits its block, so it holds several")


def _undo_reciprocal(held: np.ndarray) -> np.ndarray:
    """Numbers whose reciprocals round to `held`. The reciprocal of `held` may miss those by a step."""
    result = 1 / held
    for direction in (-np.inf, np.inf):
        neighbours = np.nextafter(1 / held, np.float32(direction))
        result = np.where((1 / result != held) & (1 / neighbours == held), neighbours, result)
    return result
