"""The cache in which mixers remember earlier tokens: its size, its kinds, and how a mixer declares its arrays."""

import enum
from dataclasses import dataclass

from jax.typing import DTypeLike

from moemesh.kernels.rounding import ceil_div
from moemesh.model.weights import Buffer, Scope
from moemesh.sharding.mesh import Axis

PAGE_SIZE = 16  # tokens


@dataclass(frozen=True)
class Capacity:
    """The room in each data row's cache."""

    pages: int
    page_size: int
    request_slots: int  # sequences that can run at once
    context: int  # tokens in one sequence

    @property
    def pages_per_sequence(self) -> int:
        return ceil_div(self.context, self.page_size)


class CacheKind(enum.Flag):
    """A mixer that keeps both kinds declares `PAGES | STATE`."""

    PAGES = enum.auto()  # entries for the tokens, so a sequence can resume after any full page
    STATE = enum.auto()  # one state for each request, which cannot be rewound to an earlier token


@dataclass(frozen=True)
class CacheBuffer(Buffer):
    """One array of a mixer's cache. Its second axis counts pages or request slots, as its kind says."""

    kind: CacheKind


def paged_buffer(scope: Scope, capacity: Capacity, heads: Axis, width: int) -> CacheBuffer:
    """Declares an array [layers, pages, page_size, heads, width]."""
    pages = Axis("pages", capacity.pages * scope.target.mesh.rows)
    page_size = Axis("page_size", capacity.page_size)
    buffer = scope.buffer(pages, page_size, heads, Axis("entry", width))
    return CacheBuffer(buffer.axes, buffer.dtype, CacheKind.PAGES)


def state_buffer(scope: Scope, capacity: Capacity, *axes: Axis, dtype: DTypeLike | None = None) -> CacheBuffer:
    """Declares an array [layers, request_slots, *axes]."""
    request_slots = Axis("request_slots", capacity.request_slots * scope.target.mesh.rows)
    buffer = scope.buffer(request_slots, *axes, dtype=dtype)
    return CacheBuffer(buffer.axes, buffer.dtype, CacheKind.STATE)
