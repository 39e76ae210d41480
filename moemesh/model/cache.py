"""The cache in which mixers remember earlier tokens: its size, its kinds, and how a mixer declares its arrays."""

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array

from moemesh.kernels.convolution import commit_rows
from moemesh.kernels.delta_rule import DeltaLog, commit_states
from moemesh.kernels.rounding import ceil_div
from moemesh.kernels.runs import Runs
from moemesh.kernels.selection import KernelVersion
from moemesh.model.weights import Buffer, Scope
from moemesh.sharding.mesh import Axis
from moemesh.type_aliases import PyTree

PAGE_SIZE = 16  # tokens
ONE = Axis("one", 1)


@dataclass(frozen=True)
class Capacity:
    """The room in each data row's cache."""

    pages: int
    page_size: int
    request_slots: int  # sequences that can run at once
    context: int  # tokens in one sequence
    window_pages: int | None = None  # in the pool of the windowed layers; None for as many as `pages`

    @property
    def pages_per_sequence(self) -> int:
        return ceil_div(self.context, self.page_size)


class CacheKind(enum.Flag):
    """A mixer that keeps several kinds declares them all, as in `PAGES | STATE`."""

    PAGES = enum.auto()  # entries for the tokens, so a sequence can resume after any full page
    WINDOW = enum.auto()  # entries for the last `Mixer.window` tokens only, in pages of a pool of their own
    STATE = enum.auto()  # one state for each request, which cannot be rewound to an earlier token


@dataclass(frozen=True)
class CacheBuffer(Buffer):
    """One array of a mixer's cache. Its second axis counts pages or request slots, as its kind says."""

    kind: CacheKind


@dataclass(frozen=True)
class StateBuffer(CacheBuffer, ABC):
    """An array of the kind `STATE`. It cannot be rewound, so it says how guesses reach it: see `runs.py`."""

    @abstractmethod
    def log(self) -> PyTree:
        """Declares what its kernel logs, in arrays [layers, entries, ...] with as many entries as it has slots."""

    @abstractmethod
    def commit(self, array: Array, log: PyTree, runs: Runs[Array], kept: Array, version: KernelVersion) -> Array:
        """The array after each run's kept entries."""


@dataclass(frozen=True)
class _RecentRows(StateBuffer):
    def log(self) -> Buffer:
        layers, entries, _, *row = self.axes
        return Buffer((layers, entries, *row), self.dtype)

    def commit(self, array: Array, log: Array, runs: Runs[Array], kept: Array, version: KernelVersion) -> Array:
        return commit_rows(array, log, runs, kept, version=version)


@dataclass(frozen=True)
class _RuleStates(StateBuffer):
    groups: Axis
    decay: Axis
    corrects: bool

    def log(self) -> DeltaLog[Buffer]:
        layers, entries, heads, key, value = self.axes
        rows = DeltaLog(k=(self.groups, key), v=(heads, value), log_decay=(heads, self.decay), beta=(heads, ONE))
        return DeltaLog(*(Buffer((layers, entries, *row), self.dtype) for row in rows))

    def commit(self, array: Array, log: PyTree, runs: Runs[Array], kept: Array, version: KernelVersion) -> Array:
        return commit_states(array, log, runs, kept, corrects=self.corrects, version=version)


def paged_buffer(scope: Scope, capacity: Capacity, heads: Axis, width: int) -> CacheBuffer:
    """Declares an array [layers, pages, page_size, heads, width]."""
    pages = Axis("pages", capacity.pages * scope.target.mesh.rows)
    page_size = Axis("page_size", capacity.page_size)
    buffer = scope.buffer(pages, page_size, heads, Axis("entry", width))
    return CacheBuffer(buffer.axes, buffer.dtype, CacheKind.PAGES)


def window_buffer(scope: Scope, capacity: Capacity, heads: Axis, width: int) -> CacheBuffer:
    """Declares an array [layers, window_pages, page_size, heads, width], which `Batch.in_window` addresses."""
    pages = capacity.pages if capacity.window_pages is None else capacity.window_pages
    buffer = paged_buffer(scope, replace(capacity, pages=pages), heads, width)
    return replace(buffer, kind=CacheKind.WINDOW)


def state_buffer(scope: Scope, capacity: Capacity, recent: Axis, *row: Axis) -> CacheBuffer:
    """Declares each sequence's latest rows, [layers, request_slots, recent, *row], for `convolve` or `recent_rows`."""
    buffer = scope.buffer(_request_slots(scope, capacity), recent, *row)
    return _RecentRows(buffer.axes, buffer.dtype, CacheKind.STATE)


def rule_buffer(
    scope: Scope, capacity: Capacity, heads: Axis, key: Axis, value: Axis, *, groups: Axis, decay: Axis, corrects: bool
) -> CacheBuffer:
    """Declares the states of `delta_rule`, float32 [layers, request_slots, heads, key, value].

    Args:
        groups, decay: the axes that differ between layers' `DeltaInputs`: of k [groups, key] and a head's log decay.
        corrects: as for `delta_rule`.
    """
    buffer = scope.buffer(_request_slots(scope, capacity), heads, key, value, dtype=jnp.float32)
    return _RuleStates(buffer.axes, buffer.dtype, CacheKind.STATE, groups, decay, corrects)


def _request_slots(scope: Scope, capacity: Capacity) -> Axis:
    return Axis("request_slots", capacity.request_slots * scope.target.mesh.rows)
