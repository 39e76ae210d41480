"""`moemesh selftest`: checks and times every kernel, and the exchange, on the devices at hand."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from moemesh.defaults import EXCHANGES, PADDED
from moemesh.errors import one_line
from moemesh.kernels.selection import XLA, Kernels
from moemesh.kernels.trials import trials
from moemesh.kernels.trials.trial import TOLERANCE, Trial
from moemesh.sharding.exchange import exchange
from moemesh.sharding.mesh import ALL_DEVICES, MeshShape
from moemesh.sharding.wire import has_ragged_collective

ROUNDS, ROUND_SECONDS = 3, 0.03


@dataclass(frozen=True)
class Result:
    name: str
    version: str
    problem: str | None = None
    error: float | None = None  # None where there is no other version to compare with
    seconds: float | None = None
    bytes_per_second: float | None = None
    flops_per_second: float | None = None


@dataclass(frozen=True)
class SelfTest:
    devices: list[Any]
    kernels: Kernels
    scale: int

    def ceilings(self) -> Result:
        """The rates of a plain sum and a plain matmul that are too large for any cache."""
        size = 512 * self.scale
        ones, square = jnp.ones((2**15 * min(self.scale, 8), 1024)), jnp.ones((size, size), jnp.bfloat16)
        if self.devices[0].platform == "cpu":  # where XLA is quickest in float32
            square = square.astype(jnp.float32)
        reading, multiplying = (
            _time(partial(jax.jit(lambda x: x.sum(1)), ones)),
            _time(partial(jax.jit(jnp.dot), square, square)),
        )
        return Result(
            "measured ceiling", XLA, bytes_per_second=ones.nbytes / reading, flops_per_second=2 * size**3 / multiplying
        )

    def results(self) -> Iterator[Result]:
        for trial in trials(self.scale):
            version = getattr(self.kernels, trial.operation)
            yield _guarded(
                f"{trial.operation}: {trial.case}", version, partial(_run_trial, trial, version), trial.tolerance
            )
        for kind in EXCHANGES if len(self.devices) > 1 else ():
            if kind == PADDED or has_ragged_collective(self.devices[0]):
                yield _guarded(
                    f"exchange: {len(self.devices)} devices", kind, partial(self._run_exchange, kind), TOLERANCE
                )

    def _run_exchange(self, kind: str) -> tuple[float, float, int, int]:
        """Slot s multiplies its tokens by s + 1, so the right answer is known."""
        count, random, each, width = len(self.devices), np.random.default_rng(0), 8, 2048
        slots = random.random((16 * self.scale * count, each * count)).argsort()[:, :8].astype(np.int32)
        x = random.standard_normal((len(slots), width), np.float32)

        def run_experts(local: Array, arrived: Array) -> Array:
            return arrived * jnp.where(local < 0, 0, each * lax.axis_index(ALL_DEVICES) + local + 1).sum(1)[:, None]

        settings: Any = {
            "slots_per_device": each,
            "wire_dtype": x.dtype,
            "plan_version": self.kernels.plan,
            "kind": kind,
        }
        mesh, spec = MeshShape(count).build(self.devices), P(ALL_DEVICES)
        layer = partial(exchange, run_experts=run_experts, **settings)
        program = jax.jit(jax.shard_map(layer, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
        run, want = (
            partial(program, *jax.device_put((slots, x), NamedSharding(mesh, spec))),
            x * (slots + 1).sum(1)[:, None],
        )
        rows = sum(len(set(homes)) for homes in (slots // each).tolist()) // count
        return float(np.abs(np.asarray(run()) - want).max() / np.abs(want).max()), _time(run), 2 * rows * x[0].nbytes, 0


def _run_trial(trial: Trial, version: str) -> tuple[float | None, float, int, int]:
    error, arguments = None if version == XLA else trial.error(version), list(jax.tree.map(jnp.array, trial.arguments))
    program = jax.jit(partial(trial.function, version=version), donate_argnums=trial.updates or ())

    def run() -> Any:
        results = program(*arguments)
        if trial.updates:
            arguments[trial.updates] = results[-1]
        return results

    return error, _time(run), trial.bytes_moved, trial.flops


def _guarded(name: str, version: str, run: Callable[[], tuple[Any, float, int, int]], tolerance: float) -> Result:
    try:
        error, seconds, moved, flops = run()
    except Exception as failure:  # one kernel that fails must not hide the others
        return Result(name, version, one_line(failure))
    problem = None if error is None or error <= tolerance else f"wrong by {error:.2g}"
    return Result(name, version, problem, error, seconds, moved / seconds, flops / seconds or None)


def _time(run: Callable[[], Any]) -> float:
    """Seconds for one call, with several queued at once as a step queues its kernels."""

    def time_calls(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            results = run()
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / calls

    time_calls(1)  # compiles
    calls = min(max(int(ROUND_SECONDS / time_calls(1)), 1), 100)
    return statistics.median(time_calls(calls) for _ in range(ROUNDS))
