"""Where a device's time goes, from JAX's profiler."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from moemesh.errors import MoemeshError

_CONTROL_FLOW = re.compile(r"while|cond|call|end: ")  # on a CPU, these spans contain the others


@dataclass(frozen=True)
class Launch:
    kernel: str  # with its grid, which tells apart the uses of one kernel
    source: str  # the scope in the model
    start: float  # seconds
    end: float


@dataclass(frozen=True)
class KernelTime:
    """In one step."""

    kernel: str
    source: str
    calls: float
    seconds: float


@dataclass(frozen=True)
class Profile:
    """Of one step."""

    busy_seconds: float  # in which any kernel ran
    kernels: list[KernelTime]  # the costliest first

    @classmethod
    def of(cls, launches: list[Launch], steps: int) -> "Profile":
        by_kernel = defaultdict(list)
        busy = 0.0
        reached = 0.0
        for launch in launches:
            by_kernel[launch.kernel].append(launch)
            busy += max(launch.end - max(launch.start, reached), 0)
            reached = max(reached, launch.end)
        kernels = [
            KernelTime(kernel, own[0].source, len(own) / steps, sum(one.end - one.start for one in own) / steps)
            for kernel, own in by_kernel.items()
        ]
        return cls(busy / steps, sorted(kernels, key=lambda kernel: -kernel.seconds))


def record_launches(run: Callable[[], object]) -> list[Launch]:
    """What the device does during a call, in order."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    launches = sorted(read_launches(data, jax.default_backend()), key=lambda launch: launch.start)
    if not launches:
        lines = sorted({f"{plane.name} {line.name}" for plane in data.planes for line in plane.lines})
        raise MoemeshError(f"the profile holds no kernels; on a GPU it needs CUPTI. Its lines are {lines}")
    return launches


def read_launches(data: Any, platform: str) -> Iterator[Launch]:
    """A GPU's plane has a line for each stream; any other lines there repeat their events."""
    plane_name, line_name = ("/device:GPU", "Stream") if platform == "gpu" else ("/host:CPU", "")
    for plane in data.planes:
        lines = [line for line in plane.lines if plane.name.startswith(plane_name) and line.name.startswith(line_name)]
        for event in (event for line in lines for event in line.events):
            stats = dict(event.stats)
            if platform != "gpu" and ("hlo_op" not in stats or _CONTROL_FLOW.match(event.name)):
                continue
            grid = re.search(r" grid:\S+", str(stats.get("kernel_details", "")))
            source = str(stats.get("name") or stats.get("tf_op") or stats.get("hlo_op", ""))
            start = event.start_ns / 1e9
            yield Launch(event.name + (grid[0] if grid else ""), source, start, start + event.duration_ns / 1e9)
