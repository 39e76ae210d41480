"""Which ranges of which tensors make up one device's shard of a weight."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from moemesh.convert.matching import Binding
from moemesh.convert.safetensors import Tensor
from moemesh.convert.values import check_finite, is_below, not_below
from moemesh.model.fused_axis import runs_of
from moemesh.model.weights import RowFunction
from moemesh.sharding.mesh import MeshShape
from moemesh.sharding.placement import EMPTY, Placement

ELEMENTS_PER_READ = 2**23
BYTES_PER_TASK = 2**24  # threads that fill one huge page at once would each have it cleared


class Reader(Protocol):
    """Where tensors' values come from: a checkpoint, arrays in memory, or random numbers."""

    concurrency: int  # how many reads may run at once

    def dtype(self, name: str) -> np.dtype: ...

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        """Fills a contiguous array of the tensor's type with its elements from number `start` on."""


class TensorReader(Reader, Protocol):
    """A reader that also knows its tensors' shapes."""

    def tensor(self, name: str) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class Read:
    """Consecutive rows of a tensor, from which part of a shard is filled."""

    name: str
    start: int  # the first element, in the flattened tensor
    shape: tuple[int, int]  # of the rows that are read
    into: np.ndarray  # the part of the shard
    selection: tuple[slice, slice] | tuple[np.ndarray, ...]  # the part of the rows that `into` takes
    is_transposed: bool = False  # whether the selection must be transposed
    derive: Callable[[np.ndarray], np.ndarray] | None = None  # computes `into` from the selection
    below: int | None = None  # as `Origin.below`

    @property
    def takes_bits(self) -> bool:
        """Whether the shard holds the tensor's bytes, whatever their type. Float8 is held so."""
        return self.into.dtype == np.uint8 and self.derive is None

    def can_fill_directly(self, dtype: np.dtype) -> bool:
        """Whether the shard takes the rows just as they are stored, so that they need no copy."""
        if self.derive is not None or self.is_transposed or not isinstance(self.selection[1], slice):
            return False
        has_same_type = self.takes_bits or self.into.dtype == dtype
        return has_same_type and self.into.shape == self.shape and self.into.flags.c_contiguous

    def fill_from(self, rows: np.ndarray) -> None:
        selected = rows[self.selection]
        if self.is_transposed:
            selected = selected.T
        if self.takes_bits:
            selected = selected.view(np.uint8)
        self.into[:] = selected if self.derive is None else self.derive(selected)


def plan_reads(
    binding: Binding, shard_index: tuple[int, ...], shard: np.ndarray, mesh: MeshShape, placement: Placement
) -> Iterator[Read]:
    """The reads that fill `shard`, which is number `shard_index` along each axis. Padding is left alone."""
    origin = binding.weight.origin
    axes = binding.weight.buffer.axes
    row_runs = runs_of(axes[1], mesh, shard_index[1])  # of slots, for experts
    later_spans = [axis.span(mesh, index) for axis, index in zip(axes[2:], shard_index[2:], strict=True)]

    for entry, layer in enumerate(origin.layers):
        if binding.experts is None:  # the shard is [layers, ...]
            for place, rows in row_runs.items():
                yield from _matrix_reads(binding, binding.name(layer), 0, [rows, *later_spans], shard[entry, place:])
            continue

        experts = placement.physical_to_logical[binding.placement_row(entry), row_runs[0]]
        for slot, expert in enumerate(experts.tolist()):  # the shard is [layers, slots, out, in]
            if expert != EMPTY:
                matrix = expert if binding.is_fused else 0
                yield from _matrix_reads(binding, binding.name(layer, expert), matrix, later_spans, shard[entry, slot])


def group_reads(reads: Iterable[Read]) -> list[list[Read]]:
    """Groups the reads of the same rows, so that shards that take different parts of them share one."""
    groups = defaultdict(list)
    for read in reads:
        groups[read.name, read.start, read.shape].append(read)
    return list(groups.values())


def tasks_of(groups: list[list[Read]], threads: int) -> Iterator[list[list[Read]]]:
    """Joins neighbouring groups into tasks of a thread, while enough remain to keep every thread busy."""
    sizes = [group[0].into.nbytes for group in groups]
    task_bytes = min(BYTES_PER_TASK, sum(sizes) // threads)
    task = []
    filled = 0
    for group, size in zip(groups, sizes, strict=True):
        task.append(group)
        filled += size
        if filled >= task_bytes:
            yield task
            task = []
            filled = 0
    if task:
        yield task


def run_task(reader: Reader, task: list[list[Read]]) -> int:
    """Returns the number of bytes read."""
    return sum(run_reads(reader, group) for group in task)


def run_reads(reader: Reader, group: list[Read]) -> int:
    """Reads and checks a group's rows once, and fills each shard from them. Returns the number of bytes read."""
    first = group[0]
    dtype = reader.dtype(first.name)
    if first.can_fill_directly(dtype):
        rows = first.into.view(dtype)
        to_copy = group[1:]
    else:
        rows = np.empty(first.shape, dtype)
        to_copy = group
    reader.read(first.name, first.start, rows)
    check_finite(first.name, rows, first.into.dtype)
    if first.below is not None and not is_below(rows, first.below):
        raise not_below(first.name, first.below)

    for read in to_copy:
        read.fill_from(rows)
    return rows.nbytes


def _matrix_reads(binding: Binding, name: str, matrix: int, spans: list[range], into: np.ndarray) -> Iterator[Read]:
    """The reads for the `spans` of matrix number `matrix` in a tensor. Only a true matrix has its columns split."""
    origin = binding.weight.origin
    stored_height, stored_width = binding.stored_shape
    rows = binding.own_rows[spans[0].start : spans[0].stop]
    columns = spans[1] if len(spans) == 2 else range(stored_width)
    if not rows or not columns:  # the shard is all padding
        return
    start = matrix * stored_height * stored_width
    into = into.reshape(len(into), -1)[: len(rows), : len(columns)]  # without the padding

    if origin.repeats != (1, 1):  # only scales are repeated, and they are small enough to read whole
        _, column_repeats = origin.repeats
        stored_rows = binding.repeated_rows[spans[0].start : spans[0].stop]
        stored_columns = np.array(columns) // column_repeats
        yield Read(name, start, (stored_height, stored_width), into, np.ix_(stored_rows, stored_columns))
        return

    own_columns = slice(columns.start, columns.stop)
    derive = None
    if origin.derive is not None:  # which takes whole rows
        derive = partial(_derived_columns, origin.derive.function, own_columns)
        own_columns = slice(None)
    if binding.source.transposed:  # each of the weight's rows runs through all of the matrix
        selection = (own_columns, slice(rows.start, rows.stop, rows.step))
        yield Read(name, start, (stored_width, stored_height), into, selection, is_transposed=True, derive=derive)
        return

    # Interleaved parts are read with the other parts' rows between theirs, so that all can share the reads.
    own_turn = rows.start % rows.step
    selection = (slice(own_turn, None, rows.step), own_columns)
    rows_per_read = max(ELEMENTS_PER_READ // (stored_width * rows.step), 1)
    for first in range(0, len(rows), rows_per_read):
        part = into[first : first + rows_per_read]
        part_start = start + (rows[first] - own_turn) * stored_width
        shape = (len(part) * rows.step, stored_width)
        yield Read(name, part_start, shape, part, selection, derive=derive, below=origin.below)


def _derived_columns(function: RowFunction, columns: slice, rows: np.ndarray) -> np.ndarray:
    return function(rows)[:, columns]
