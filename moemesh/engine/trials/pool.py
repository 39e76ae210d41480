"""Runs trials in child processes, so that a kernel that crashes or hangs is named and the rest are still tried."""

import itertools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from queue import SimpleQueue

from moemesh.engine.runtime.child_process import ONLY_THE_MEMORY_IN_USE, Child, ChildError
from moemesh.engine.trials.runner import Heading, TrialRunner
from moemesh.kernels.selection import MOSAIC, XLA
from moemesh.kernels.trials import trial_modules

COMPILE_SECONDS = 300  # also for making inputs, and for running on a CPU
KERNEL_SECONDS = 15  # a GPU kernel that has not finished by then never will
CORES_PER_CHILD = 2


@dataclass(frozen=True)
class Result:
    operation: str
    case: str
    version: str
    problem: str | None = None
    log: str | None = None  # what the child printed before the problem
    error: float | None = None  # None where there is no other version to compare with
    seconds: float | None = None
    xla_seconds: float | None = None
    bytes_per_second: float | None = None
    flops_per_second: float | None = None

    @property
    def name(self) -> str:
        return f"{self.operation}: {self.case}"


@dataclass(frozen=True)
class TrialPool:
    """Children compile at the same time, but take turns on the device. One is started again only after a failure."""

    versions: Mapping[str, str]  # of the operations to try
    scale: int = 1
    is_timed: bool = False
    tries_after_failure: bool = True  # whether an operation that has failed still gets its other trials
    children: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)
    modules: Sequence[str] = field(default_factory=trial_modules)
    kernel_seconds: float = KERNEL_SECONDS

    def results(self) -> Iterator[Result]:
        """In the order in which they finish. Raises `ChildError` if a child cannot start."""
        progress = _Progress({module: itertools.count() for module in self.modules})
        for number in range(self.children):
            # Each child begins with another module, since it must make the inputs of the trials that it passes over.
            first = number % len(self.modules)
            modules = [*self.modules[first:], *self.modules[:first]]
            threading.Thread(target=_Lane(self, progress).work, args=(modules,), daemon=True).start()
        try:
            for _ in range(self.children):
                while (outcome := progress.outcomes.get()) is not None:
                    if isinstance(outcome, Exception):
                        raise outcome
                    yield outcome
        finally:
            progress.finished.update(self.modules)


def spare_children(most: int) -> int:
    return max(min(most, (os.cpu_count() or 1) // CORES_PER_CHILD), 1)


@dataclass
class _Progress:
    """What a pool's lanes share."""

    next_index: dict[str, Iterator[int]]  # by module
    finished: set[str] = field(default_factory=set)  # modules
    failed: set[str] = field(default_factory=set)  # operations
    device: threading.Lock = field(default_factory=threading.Lock)
    outcomes: SimpleQueue[Result | Exception | None] = field(default_factory=SimpleQueue)  # None ends a lane's


class _Lane:
    """A thread's series of children."""

    def __init__(self, pool: TrialPool, progress: _Progress) -> None:
        self._pool = pool
        self._progress = progress
        self._child: Child[TrialRunner] | None = None

    def work(self, modules: list[str]) -> None:
        progress = self._progress
        try:
            for module in modules:
                while module not in progress.finished:
                    if result := self._try_next(module):
                        progress.outcomes.put(result)
        except Exception as error:  # the caller's thread raises it
            progress.outcomes.put(error)
        finally:
            self._end_child()
            progress.outcomes.put(None)

    def _try_next(self, module: str) -> Result | None:
        pool = self._pool
        progress = self._progress
        child = self._living_child()
        try:
            heading = child.call(TrialRunner.find, module, next(progress.next_index[module]), seconds=COMPILE_SECONDS)
        except ChildError as error:
            progress.finished.add(module)
            return Result(module, "its inputs", XLA, str(error), error.log)
        if heading is None:
            progress.finished.add(module)
            return None
        version = pool.versions.get(heading.operation)
        if version is None or (heading.operation in progress.failed and not pool.tries_after_failure):
            return None
        try:
            result = self._try(child, heading, version)
        except ChildError as error:
            result = Result(heading.operation, heading.case, version, str(error), error.log)
        if result.problem:
            progress.failed.add(heading.operation)
        return result

    def _try(self, child: Child[TrialRunner], heading: Heading, version: str) -> Result:
        with _blaming_xla(version):
            child.call(TrialRunner.compile, XLA, seconds=COMPILE_SECONDS)
        if version != XLA and child.call(TrialRunner.compile, version, seconds=COMPILE_SECONDS) == {XLA}:
            version = XLA  # the fast version does not take these shapes
        result = Result(heading.operation, heading.case, version)
        patience = self._pool.kernel_seconds if version == MOSAIC else COMPILE_SECONDS

        with self._on_device():
            with _blaming_xla(version):
                child.call(TrialRunner.run, XLA, seconds=COMPILE_SECONDS)
            if version != XLA:
                child.call(TrialRunner.run, version, seconds=patience)
            if self._pool.is_timed:
                seconds = child.call(TrialRunner.time, version, seconds=patience)
                result = replace(
                    result,
                    seconds=seconds,
                    xla_seconds=None if version == XLA else child.call(TrialRunner.time, XLA, seconds=COMPILE_SECONDS),
                    bytes_per_second=heading.bytes_moved / seconds or None,
                    flops_per_second=heading.flops / seconds or None,
                )
        if version == XLA:
            return result
        error = child.call(TrialRunner.error, version, seconds=COMPILE_SECONDS)
        problem = None if error <= heading.tolerance else f"differs from its XLA version by {error:.2g}"
        return replace(result, error=error, problem=problem)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with self._progress.device:
            try:
                yield
            except ChildError:
                self._end_child()  # it may no longer be able to use the GPU
                raise

    def _living_child(self) -> Child[TrialRunner]:
        if self._child is None or not self._child.is_alive:
            self._end_child()
            self._child = Child({**ONLY_THE_MEMORY_IN_USE, **self._pool.environment})
            self._child.create(TrialRunner, self._pool.scale)
        return self._child

    def _end_child(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child = None


@contextmanager
def _blaming_xla(version: str) -> Iterator[None]:
    try:
        yield
    except ChildError as error:
        if version == XLA:
            raise
        raise ChildError(f"could not be checked, as its XLA version {error}", error.log) from None
