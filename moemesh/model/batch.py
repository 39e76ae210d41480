"""What the forward pass is told about the tokens that it runs on."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from moemesh.kernels.selection import DIFFERENTIABLE
from moemesh.kernels.sequences import Sequences
from moemesh.model.adapters import Adapters

PAGE_SIZE = 16  # tokens


class Batch(NamedTuple):
    """One data row's tokens: those of each sequence in turn, then padding."""

    size: Array  # int32 []: the tokens that are not padding
    token_ids: Array  # int32 [tokens]
    positions: Array  # int32 [tokens]
    places: Array  # int32 [tokens]: page * page_size + offset in the cache; -1 for padding
    sequences: Sequences
    adapters: Adapters | None = None
    is_training: bool = False  # it is then one whole sequence


class Site(NamedTuple):
    """Where a module is called: on which batch, and for which entry of its stack of layers."""

    batch: Batch
    layer: Array | int = 0
    plan: Any = None  # for a mixer: what its `plan` made of the batch, once for all layers

    def version(self, usual: str) -> str:
        """Of a kernel."""
        return DIFFERENTIABLE if self.batch.is_training else usual


@dataclass(frozen=True)
class Capacity:
    """The room in each data row's cache."""

    pages: int
    page_size: int
    request_slots: int  # sequences that can run at once
    context: int  # tokens in one sequence

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.context // self.page_size)
