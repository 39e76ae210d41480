"""Compiles, runs and times one trial at a time. It lives in a child process of a `TrialPool`."""

import importlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from moemesh.kernels.selection import XLA, select_kernels
from moemesh.kernels.trials.trial import Trial, difference
from moemesh.kernels.usage import Usage, recording
from moemesh.type_aliases import PyTree

ROUNDS = 4
ROUND_SECONDS = 0.02
MAX_CALLS_PER_ROUND = 100
# Autotuning would take most of the time, and would disturb the timings of other processes on the GPU.
UNTUNED: dict[str, bool | int | str] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


@dataclass(frozen=True)
class TrialInfo:
    """What the parent is told of a trial. Its inputs stay in the child."""

    operation: str
    case: str
    bytes_moved: int
    flops: int
    tolerance: float


class TrialRunner:
    """`find` picks a trial. The other methods then work on that trial, with one version of its operation."""

    def __init__(self, scale: int) -> None:
        # A child that cannot start JAX says so here, before any kernel is blamed. This also registers a CPU's kernels.
        select_kernels(jax.devices()[0], jnp.bfloat16)
        jax.config.update("jax_enable_x64", False)
        jax.config.update("jax_numpy_rank_promotion", "allow")
        self._scale = scale
        self._module = ""
        self._remaining: Iterator[tuple[int, Trial]] = iter(())
        self._trial: Trial
        self._arguments: PyTree = None  # on the device
        self._programs: dict[str, jax.stages.Compiled] = {}  # by version
        self._results: dict[str, PyTree] = {}  # by version

    def find(self, module: str, index: int) -> TrialInfo | None:
        """Moves on to a module's trial with that index, if it has so many. The indices must rise."""
        self._arguments = None
        self._programs.clear()
        self._results.clear()
        if module != self._module:
            self._module = module
            trials = importlib.import_module(module).trials(self._scale)
            self._remaining = enumerate(trials)

        for number, trial in self._remaining:
            if number == index:
                self._trial = trial
                return TrialInfo(trial.operation, trial.case, trial.bytes_moved, trial.flops, trial.tolerance)
        return None

    def compile(self, version: str) -> set[str]:
        """Returns the versions that the program really holds, since a fast one may hand the shapes to XLA."""
        trial = self._trial
        if self._arguments is None:
            self._arguments = jax.block_until_ready(jax.device_put(trial.arguments))
        donated = () if trial.updates is None else trial.updates
        usage: Usage = {}
        with recording(usage):
            function = jax.jit(partial(trial.function, version=version), donate_argnums=donated)
            self._programs[version] = compile_untuned(function.lower(*self._arguments))
        return set(itertools.chain(*usage.values()))

    def run(self, version: str) -> None:
        """Runs the program once, and keeps its results for `error`."""
        launch = self._launcher(version)
        self._results[version] = jax.device_get(launch())

    def time(self, version: str) -> float:
        """The seconds that one run takes."""
        return time_calls(self._launcher(version))

    def error(self, version: str) -> float:
        """How far this version's results are from XLA's. Both must have been run."""
        return difference(self._results[version], self._results[XLA])

    def _launcher(self, version: str) -> Callable[[], PyTree]:
        """A function that runs the program, and can be called again and again."""
        program = self._programs[version]
        arguments = list(self._arguments)
        updated = self._trial.updates
        if updated is None:
            return partial(program, *arguments)

        # The program consumes this argument, so each run takes the one that the run before it returned.
        arguments[updated] = jax.tree.map(jnp.copy, arguments[updated])

        def launch() -> PyTree:
            results = program(*arguments)
            arguments[updated] = results[-1] if isinstance(results, tuple | list) else results
            return results

        return launch


def compile_untuned(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compiles without XLA's autotuning for GPUs."""
    options = UNTUNED if jax.default_backend() == "gpu" else None
    return lowered.compile(options)


def time_calls(launch: Callable[[], PyTree]) -> float:
    """The seconds that one call takes, with several queued at once as in a step. The best round counts."""

    def time_round(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            results = launch()
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / calls

    once = min(time_round(1), time_round(1))
    calls = min(int(ROUND_SECONDS / once), MAX_CALLS_PER_ROUND)
    if calls == 0:
        return once
    return min(time_round(calls) for _ in range(ROUNDS))
