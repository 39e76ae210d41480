"""Which ranges of which tensors make up one device's shard of a weight."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from moemesh.convert.checkpoint import Tensor
from moemesh.convert.matching import Binding
from moemesh.sharding.mesh import MeshShape
from moemesh.sharding.placement import EMPTY, Placement

ELEMENTS_PER_READ = 2**23


class Reader(Protocol):
    @property
    def tensors(self) -> Mapping[str, Tensor]: ...

    def read(self, name: str, start: int, into: np.ndarray) -> None: ...


@dataclass(frozen=True, slots=True)
class Read:
    """Consecutive rows of a tensor, of which some columns go into part of a shard."""

    name: str
    start: int  # the first element, in the flattened tensor
    row_width: int
    columns: range
    into: np.ndarray  # [rows, len(columns)]

    def run(self, reader: Reader) -> int:
        """Returns the number of bytes read."""
        dtype, shape = reader.tensors[self.name].dtype, (len(self.into), self.row_width)
        if self.into.dtype == dtype and self.into.shape == shape and self.into.flags.c_contiguous:
            reader.read(self.name, self.start, self.into)
            return self.into.nbytes
        rows = np.empty(shape, dtype)
        reader.read(self.name, self.start, rows)
        self.into[:] = rows[:, self.columns.start : self.columns.stop]
        return rows.nbytes


def plan_reads(
    binding: Binding, shard_index: tuple[int, ...], shard: np.ndarray, mesh: MeshShape, placement: Placement
) -> Iterator[Read]:
    """The reads that fill `shard`, which is number `shard_index` along each axis. Padding is left alone."""
    spans = [axis.span(mesh, index) for axis, index in zip(binding.weight.buffer.axes, shard_index, strict=True)]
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
    height, width = binding.matrix_shape[0], math.prod(binding.matrix_shape[1:])
    rows, columns = spans[0], spans[1] if len(spans) == 2 else range(width)
    if not columns:
        return
    first_row = (index * binding.source.parts + binding.source.part) * height + rows.start
    into = into.reshape(len(into), -1)[: len(rows), : len(columns)]
    step = max(ELEMENTS_PER_READ // width, 1)
    for row in range(0, len(rows), step):
        yield Read(name, (first_row + row) * width, width, columns, into[row : row + step])
