"""`moemesh selftest`: checks and times every kernel, and the exchange, on the devices at hand."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import jax

from moemesh import checks
from moemesh.declarations import check_keywords
from moemesh.defaults import EXCHANGES, PADDED
from moemesh.diagnostics.ceilings import Ceilings
from moemesh.diagnostics.exchange_trial import try_exchange
from moemesh.engine.arguments import LOAD_KEYWORDS
from moemesh.engine.runtime.child_process import ONLY_THE_MEMORY_IN_USE
from moemesh.engine.runtime.devices import find_devices
from moemesh.engine.trials.pool import TrialPool, TrialResult, spare_children
from moemesh.engine.trials.startup import environment_for, without_kernels
from moemesh.kernels.selection import Kernels, select_kernels
from moemesh.sharding.wire import has_ragged_collective

MOST_CHILDREN = 6  # each holds a trial's inputs on the GPU, which can be several GB
CPU_SCALE = 2
GPU_SCALE = 16  # enough to keep a GPU busy
MAX_SCALE = 32


@dataclass(frozen=True)
class SelfTest:
    devices: list[jax.Device]
    kernels: Kernels
    scale: int  # of the trials' inputs

    @classmethod
    def on_these_devices(cls, devices: int | None, kernels: str, scale: int | None) -> Self:
        """Starts JAX on so many devices, and chooses their kernels. None stands for the default."""
        check_keywords("argument", {"devices": devices}, LOAD_KEYWORDS)
        os.environ.update(ONLY_THE_MEMORY_IN_USE)  # the trials run in child processes, on the same GPU
        found = find_devices(devices)
        if scale is None:
            scale = CPU_SCALE if found[0].platform == "cpu" else GPU_SCALE
        checks.integer("scale", scale, 1, MAX_SCALE)
        return cls(found, select_kernels(found[0], "bfloat16", kernels), scale)

    def results(self) -> Iterator[TrialResult]:
        """Runs the kernels' trials and then each kind of exchange, and yields each result as it comes."""
        device = self.devices[0]
        children = 1 if device.platform == "cpu" else spare_children(MOST_CHILDREN)  # compiling would slow a CPU
        environment = environment_for(device)
        pool = TrialPool(self.kernels.versions, self.scale, is_timed=True, children=children, environment=environment)
        failed = set()
        for result in pool.results():
            if result.problem and result.operation in pool.versions:
                failed.add(result.operation)
            yield result

        if len(self.devices) == 1:
            return
        safe_kernels = without_kernels(self.kernels, failed)  # the exchange runs in this process
        for kind in EXCHANGES:
            if kind == PADDED or has_ragged_collective(device):
                yield try_exchange(kind, self.devices, safe_kernels, self.scale)


def trial_row(result: TrialResult, ceilings: Ceilings | None) -> str:
    """A line with a trial's verdict and time, its speed beside XLA's, and its rates as shares of the ceilings."""
    row = f"{result.name:44} {result.version:18} {_verdict(result):6}"
    if result.seconds:
        row += f"{result.seconds * 1e3:9.3f} ms"
        row += f"{result.xla_seconds / result.seconds:7.1f}x XLA" if result.xla_seconds else " " * 12
    if result.bytes_per_second and ceilings:
        share = result.bytes_per_second / ceilings.bytes_per_second
        row += f"{result.bytes_per_second / 1e9:9,.1f} GB/s {share:4.0%}"
    if result.flops_per_second and ceilings:
        share = result.flops_per_second / ceilings.flops_per_second
        row += f"{result.flops_per_second / 1e12:8.2f} TFLOP/s {share:4.0%}"
    return row.rstrip()


def _verdict(result: TrialResult) -> str:
    if result.problem:
        return "FAILED"
    if result.error is None:  # there was no other version to compare with
        return "ran"
    return "ok"
