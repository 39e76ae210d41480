"""Runs trials in child processes, so that a kernel that crashes or hangs is named and the rest are still tried."""

import itertools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from queue import SimpleQueue

from moemesh.engine.runtime.child_process import ONLY_THE_MEMORY_IN_USE, Child, ChildError
from moemesh.engine.trials.runner import TrialInfo, TrialRunner
from moemesh.kernels.selection import MOSAIC, XLA
from moemesh.kernels.trials import trial_modules

COMPILE_SECONDS = 300  # also for making inputs, and for running on a CPU
KERNEL_SECONDS = 15  # a GPU kernel that has not finished by then never will
CORES_PER_CHILD = 2


@dataclass(frozen=True)
class TrialResult:
    """How one version of an operation did on one set of inputs."""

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

    def results(self) -> Iterator[TrialResult]:
        """Runs the trials, and yields each as it finishes. Raises `ChildError` if a child cannot start."""
        progress = _Progress({module: itertools.count() for module in self.modules})
        for number in range(self.children):
            # Each child begins with another module, since it must make the inputs of the trials that it passes over.
            first = number % len(self.modules)
            modules = [*self.modules[first:], *self.modules[:first]]
            lane = _Lane(self, progress)
            threading.Thread(target=lane.work, args=(modules,), daemon=True).start()

        try:
            working_lanes = self.children
            while working_lanes:
                outcome = progress.outcomes.get()
                if outcome is None:
                    working_lanes -= 1
                elif isinstance(outcome, Exception):
                    raise outcome
                else:
                    yield outcome
        finally:
            progress.finished.update(self.modules)  # stops any lanes that are still working


def spare_children(most: int) -> int:
    """The number of children that this machine has cores for, from 1 to `most`."""
    cores = os.cpu_count() or 1
    return max(min(most, cores // CORES_PER_CHILD), 1)


@dataclass
class _Progress:
    """What a pool's lanes share."""

    next_index: dict[str, Iterator[int]]  # by module
    finished: set[str] = field(default_factory=set)  # modules
    failed: set[str] = field(default_factory=set)  # operations
    device: threading.Lock = field(default_factory=threading.Lock)
    outcomes: SimpleQueue[TrialResult | Exception | None] = field(default_factory=SimpleQueue)  # None: a lane is done


class _Lane:
    """Runs trials one after another in a child, and starts a new child if that one dies. Each has its own thread."""

    def __init__(self, pool: TrialPool, progress: _Progress) -> None:
        self._pool = pool
        self._progress = progress
        self._child: Child[TrialRunner] | None = None

    def work(self, modules: list[str]) -> None:
        """Takes trials from these modules, in order, until no lane has any left to take."""
        progress = self._progress
        try:
            for module in modules:
                while module not in progress.finished:
                    result = self._try_next(module)
                    if result is not None:
                        progress.outcomes.put(result)
        except Exception as error:  # the caller's thread raises it
            progress.outcomes.put(error)
        finally:
            self._end_child()
            progress.outcomes.put(None)

    def _try_next(self, module: str) -> TrialResult | None:
        """Runs the module's next trial. Returns None if there is none, or if it is not wanted."""
        pool = self._pool
        progress = self._progress
        child = self._living_child()
        index = next(progress.next_index[module])
        try:
            trial = child.call(TrialRunner.find, module, index, seconds=COMPILE_SECONDS)
        except ChildError as error:
            progress.finished.add(module)
            return TrialResult(module, "its inputs", XLA, str(error), error.log)
        if trial is None:
            progress.finished.add(module)
            return None

        version = pool.versions.get(trial.operation)
        is_given_up = trial.operation in progress.failed and not pool.tries_after_failure
        if version is None or is_given_up:
            return None

        try:
            result = self._try(child, trial, version)
        except ChildError as error:
            result = TrialResult(trial.operation, trial.case, version, str(error), error.log)
        if result.problem:
            progress.failed.add(trial.operation)
        return result

    def _try(self, child: Child[TrialRunner], trial: TrialInfo, version: str) -> TrialResult:
        with _blaming_xla(version):
            child.call(TrialRunner.compile, XLA, seconds=COMPILE_SECONDS)
        if version != XLA:
            versions_held = child.call(TrialRunner.compile, version, seconds=COMPILE_SECONDS)
            if versions_held == {XLA}:  # the fast version does not take these shapes
                version = XLA
        result = TrialResult(trial.operation, trial.case, version)

        with self._on_device():
            with _blaming_xla(version):
                child.call(TrialRunner.run, XLA, seconds=COMPILE_SECONDS)
            if version != XLA:
                child.call(TrialRunner.run, version, seconds=self._timeout(version))
            if self._pool.is_timed:
                result = self._with_timings(result, child, trial)
        if version == XLA:
            return result

        error = child.call(TrialRunner.error, version, seconds=COMPILE_SECONDS)
        problem = None if error <= trial.tolerance else f"differs from its XLA version by {error:.2g}"
        return replace(result, error=error, problem=problem)

    def _with_timings(self, result: TrialResult, child: Child[TrialRunner], trial: TrialInfo) -> TrialResult:
        seconds = child.call(TrialRunner.time, result.version, seconds=self._timeout(result.version))
        xla_seconds = None
        if result.version != XLA:
            xla_seconds = child.call(TrialRunner.time, XLA, seconds=COMPILE_SECONDS)
        return replace(
            result,
            seconds=seconds,
            xla_seconds=xla_seconds,
            bytes_per_second=trial.bytes_moved / seconds if trial.bytes_moved else None,
            flops_per_second=trial.flops / seconds if trial.flops else None,
        )

    def _timeout(self, version: str) -> float:
        return self._pool.kernel_seconds if version == MOSAIC else COMPILE_SECONDS

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Waits for this lane's turn on the device."""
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
    """Rewords a failure of the XLA version, so that it is not taken for one of the version on trial."""
    try:
        yield
    except ChildError as error:
        if version == XLA:
            raise
        raise ChildError(f"could not be checked, as its XLA version {error}", error.log) from None
