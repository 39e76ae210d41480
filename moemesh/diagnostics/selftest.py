"""`moemesh selftest`: checks and times every kernel, and the exchange, on the devices at hand."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from moemesh.defaults import EXCHANGES, PADDED
from moemesh.engine.trials.pool import Result, TrialPool, spare_children
from moemesh.engine.trials.runner import compile_untuned, time_calls
from moemesh.engine.trials.startup import environment_for
from moemesh.errors import one_line
from moemesh.kernels.selection import XLA, Kernels
from moemesh.kernels.trials.trial import TOLERANCE, noise
from moemesh.sharding.exchange import exchange
from moemesh.sharding.mesh import ALL_DEVICES, MeshShape
from moemesh.sharding.wire import has_ragged_collective

MOST_CHILDREN = 6  # each holds a trial's inputs on the GPU, which can be several GB


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_per_second: float


def measure_ceilings(scale: int) -> Ceilings:
    """The rates of a plain sum and a plain matmul that are too large for any cache."""
    size = 512 * scale
    ones = jnp.ones((2**15 * min(scale, 16), 1024))
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16  # whichever XLA is quickest in
    square = jax.device_put(noise((size, size), dtype))  # a GPU draws less power on constants, and runs faster
    reading = compile_untuned(jax.jit(lambda x: x.sum(1)).lower(ones))
    multiplying = compile_untuned(jax.jit(jnp.dot).lower(square, square))
    return Ceilings(
        bytes_per_second=ones.nbytes / time_calls(partial(reading, ones)),
        flops_per_second=2 * size**3 / time_calls(partial(multiplying, square, square)),
    )


def trial_row(result: Result, ceilings: Ceilings | None) -> str:
    """Its verdict and time, its speed beside XLA's, and its rates as shares of the ceilings."""
    verdict = "FAILED" if result.problem else "ran" if result.error is None else "ok"
    row = f"{result.name:44} {result.version:18} {verdict:6}"
    if result.seconds:
        row += f"{result.seconds * 1e3:9.3f} ms"
        row += f"{result.xla_seconds / result.seconds:7.1f}x XLA" if result.xla_seconds else " " * 12
    if result.bytes_per_second and ceilings:
        row += f"{result.bytes_per_second / 1e9:9,.1f} GB/s {result.bytes_per_second / ceilings.bytes_per_second:4.0%}"
    if result.flops_per_second and ceilings:
        row += (
            f"{result.flops_per_second / 1e12:8.2f} TFLOP/s {result.flops_per_second / ceilings.flops_per_second:4.0%}"
        )
    return row.rstrip()


@dataclass(frozen=True)
class SelfTest:
    devices: list[Any]
    kernels: Kernels
    scale: int

    def results(self) -> Iterator[Result]:
        device = self.devices[0]
        children = 1 if device.platform == "cpu" else spare_children(MOST_CHILDREN)  # compiling would slow a CPU
        environment = environment_for(device)
        pool = TrialPool(self.kernels.versions, self.scale, is_timed=True, children=children, environment=environment)
        failed: dict[str, Any] = {}
        for result in pool.results():
            if result.problem and result.operation in pool.versions:
                failed[result.operation] = XLA
            yield result
        safe = replace(self, kernels=replace(self.kernels, **failed))  # the exchange runs in this process
        for kind in EXCHANGES:
            if len(self.devices) > 1 and (kind == PADDED or has_ragged_collective(device)):
                yield safe._try_exchange(kind)

    def _try_exchange(self, kind: str) -> Result:
        result = Result("exchange", f"{len(self.devices)} devices", kind)
        try:
            error, seconds, moved = self._run_exchange(kind)
        except Exception as failure:  # one kind that fails must not hide the other
            return replace(result, problem=f"failed ({one_line(failure)})")
        problem = None if error <= TOLERANCE else f"is wrong by {error:.2g}"
        return replace(result, problem=problem, error=error, seconds=seconds, bytes_per_second=moved / seconds)

    def _run_exchange(self, kind: str) -> tuple[float, float, int]:
        """Slot s multiplies its tokens by s + 1, so the right answer is known."""
        count = len(self.devices)
        random = np.random.default_rng(0)
        each = 8
        width = 2048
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
        mesh = MeshShape(count).build(self.devices)
        spec = P(ALL_DEVICES)
        layer = partial(exchange, run_experts=run_experts, **settings)
        program = jax.jit(jax.shard_map(layer, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
        run = partial(program, *jax.device_put((slots, x), NamedSharding(mesh, spec)))
        want = x * (slots + 1).sum(1)[:, None]
        rows = sum(len(set(homes)) for homes in (slots // each).tolist()) // count
        error = float(np.abs(np.asarray(run()) - want).max() / np.abs(want).max())
        return error, time_calls(run), 2 * rows * x[0].nbytes
