"""Where a device's time goes, from JAX's profiler."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import jax
from jax.profiler import ProfileData, ProfileEvent

from moemesh.errors import MoemeshError

_CONTROL_FLOW = re.compile(r"while|cond|call|end: ")  # on a CPU, these spans contain the others


@dataclass(frozen=True)
class Launch:
    """One run of a kernel on the device."""

    kernel: str  # with its grid, which tells apart the uses of one kernel
    source: str  # the scope in the model
    start: float  # seconds
    end: float


@dataclass(frozen=True)
class KernelTime:
    """How often one kernel runs in a step, and for how long in all."""

    kernel: str
    source: str
    calls: float
    seconds: float


@dataclass(frozen=True)
class Profile:
    """Where the device's time goes in one step."""

    busy_seconds: float  # in which any kernel ran
    kernels: list[KernelTime]  # the costliest first

    @classmethod
    def of(cls, launches: list[Launch], steps: int) -> Self:
        """Averages the launches of so many steps. They must be in the order of their starts."""
        by_kernel = defaultdict(list)
        for launch in launches:
            by_kernel[launch.kernel].append(launch)

        kernels = []
        for kernel, runs in by_kernel.items():
            seconds = sum(run.end - run.start for run in runs)
            kernels.append(KernelTime(kernel, runs[0].source, len(runs) / steps, seconds / steps))
        kernels.sort(key=lambda kernel: -kernel.seconds)
        return cls(_busy_seconds(launches) / steps, kernels)


def _busy_seconds(launches: list[Launch]) -> float:
    """Time in which launches overlap counts once."""
    busy = 0.0
    counted_until = 0.0
    for launch in launches:
        start = max(launch.start, counted_until)
        busy += max(launch.end - start, 0)
        counted_until = max(counted_until, launch.end)
    return busy


def record_launches(run: Callable[[], object]) -> list[Launch]:
    """Profiles a call, and returns what the device did during it, in order."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        path = next(Path(folder).rglob("*.xplane.pb"))
        data = ProfileData.from_file(str(path))

    launches = list(read_launches(data, jax.default_backend()))
    if not launches:
        lines = _line_names(data)
        raise MoemeshError(f"the profile holds no kernels; on a GPU it needs CUPTI. Its lines are {lines}")
    return sorted(launches, key=lambda launch: launch.start)


def read_launches(data: ProfileData, platform: str) -> Iterator[Launch]:
    """Yields the kernels' runs in a profile."""
    for event in _device_events(data, platform):
        stats = dict(event.stats)
        if platform != "gpu" and ("hlo_op" not in stats or _CONTROL_FLOW.match(event.name)):
            continue

        kernel = event.name
        details = str(stats.get("kernel_details", ""))
        if grid := re.search(r" grid:\S+", details):
            kernel += grid[0]
        source = stats.get("name") or stats.get("tf_op") or stats.get("hlo_op", "")
        start = event.start_ns / 1e9
        yield Launch(kernel, str(source), start, start + event.duration_ns / 1e9)


def _device_events(data: ProfileData, platform: str) -> Iterator[ProfileEvent]:
    """A GPU's plane has a line for each stream; any other lines there repeat their events."""
    plane_prefix = "/device:GPU" if platform == "gpu" else "/host:CPU"
    line_prefix = "Stream" if platform == "gpu" else ""
    for plane in data.planes:
        if not plane.name.startswith(plane_prefix):
            continue
        for line in plane.lines:
            if line.name.startswith(line_prefix):
                yield from line.events


def _line_names(data: ProfileData) -> list[str]:
    names: set[str] = set()
    for plane in data.planes:
        names.update(f"{plane.name} {line.name}" for line in plane.lines)
    return sorted(names)
