"""Which ranges of which tensors make up one device's shard of a weight."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from moemesh.convert.matching import Binding
from moemesh.convert.safetensors import Tensor
from moemesh.convert.values import check_finite
from moemesh.sharding.mesh import MeshShape
from moemesh.sharding.placement import EMPTY, Placement

ELEMENTS_PER_READ = 2**23


class Reader(Protocol):
    concurrency: int

    def dtype(self, name: str) -> np.dtype: ...

    def read(self, name: str, start: int, into: np.ndarray) -> None: ...


class TensorReader(Reader, Protocol):
    def tensor(self, name: str) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class Read:
    """Consecutive rows of a tensor, of which some or all go into part of a shard."""

    name: str
    start: int  # the first element, in the flattened tensor
    shape: tuple[int, int]  # of what is read
    taken: Any  # the index into that, or the function of it, which gives `into`
    into: np.ndarray


def group_reads(reads: Iterable[Read]) -> list[list[Read]]:
    """Shards that take different columns of the same rows share one read of them."""
    groups = defaultdict(list)
    for read in reads:
        groups[read.name, read.start, read.shape].append(read)
    return list(groups.values())


def run_reads(reader: Reader, group: list[Read]) -> int:
    """Returns the number of bytes read."""
    first = group[0]
    dtype = reader.dtype(first.name)
    is_whole = not callable(first.taken) and isinstance(first.taken[1], slice) and first.into.shape == first.shape
    is_direct = is_whole and first.into.dtype == dtype and first.into.flags.c_contiguous
    rows = first.into if is_direct else np.empty(first.shape, dtype)
    reader.read(first.name, first.start, rows)
    check_finite(first.name, rows, first.into.dtype)
    for read in group[is_direct:]:
        read.into[:] = read.taken(rows) if callable(read.taken) else rows[read.taken]
    return rows.nbytes


def plan_reads(
    binding: Binding, shard_index: tuple[int, ...], shard: np.ndarray, mesh: MeshShape, placement: Placement
) -> Iterator[Read]:
    """The reads that fill `shard`, which is number `shard_index` along each axis. Padding is left alone."""
    spans = [axis.span(mesh, index) for axis, index in zip(binding.weight.buffer.axes, shard_index, strict=True)]
    if shard.dtype == np.uint8 and not binding.weight.origin.derive:  # it may hold float8, as bits
        shard = shard.view(binding.weight.origin.dtype)
    for entry, layer in enumerate(binding.weight.origin.layers):
        if binding.experts is None:
            yield from _matrix_reads(binding, binding.name(layer), 0, spans[1:], shard[entry])
            continue
        for slot, expert in enumerate(placement.physical_to_logical[entry, spans[1]].tolist()):
            if expert != EMPTY:
                index = expert if binding.is_fused else 0
                yield from _matrix_reads(binding, binding.name(layer, expert), index, spans[2:], shard[entry, slot])


def _matrix_reads(binding: Binding, name: str, index: int, spans: list[range], into: np.ndarray) -> Iterator[Read]:
    """Reads matrix number `index` of a tensor. Only matrices have their columns split."""
    height, *rest = binding.matrix_shape
    down, across = binding.weight.origin.repeats
    rows = spans[0]
    columns = spans[1] if len(spans) == 2 else range(math.prod(rest))
    if not rows or not columns:
        return
    height, width = -(-height // down), -(-math.prod(rest) // across)  # in the tensor
    start = (index * binding.source.parts + binding.source.part) * height * width
    into = into.reshape(len(into), -1)[: len(rows), : len(columns)]
    if (down, across) != (1, 1):  # only scales are repeated, and they are small
        yield Read(name, start, (height, width), np.ix_(np.array(rows) // down, np.array(columns) // across), into)
        return
    step = max(ELEMENTS_PER_READ // width, 1)
    taken = derive.function if (derive := binding.weight.origin.derive) else np.s_[:, columns.start : columns.stop]
    for row in range(0, len(rows), step):
        part = into[row : row + step]
        yield Read(name, start + (rows.start + row) * width, (len(part), width), taken, part)
