"""Starting JAX: its devices, their memory, and its persistent compilation cache."""

import logging
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from moemesh import checks
from moemesh.engine.runtime.compile_cache import keep_programs_in, replace_damaged_programs
from moemesh.engine.runtime.gpus import GPU_MEMORY_FRACTION, GPUS
from moemesh.errors import InputError, brief

MAX_DEVICES = 4096
MAX_VIRTUAL_DEVICES = 256
NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")
CGROUP = Path("/sys/fs/cgroup")

logger = logging.getLogger(__name__)


def find_devices(count: int | None, processes: int = 1) -> list[Any]:
    """The first `count` devices, as many of each process, or all. On CPU they are made if JAX has not started yet."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_FRACTION))
    if count is not None and checks.integer("devices", count, 1, MAX_DEVICES) % processes:
        raise InputError(f"devices={count} counts those of all {processes} processes, so it must be a multiple of that")
    if processes > 1:
        _autotune_alone()
    each = count and count // processes
    if each and _virtual_devices_configured() < each <= MAX_VIRTUAL_DEVICES:
        with suppress(RuntimeError):  # JAX has started
            jax.config.update("jax_num_cpu_devices", each)
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"JAX cannot start: {error}. {gpu_advice() or 'Check JAX_PLATFORMS'}") from error
    on_cpu = devices[0].platform == "cpu"
    if on_cpu and jax.config.jax_platforms != "cpu" and (advice := gpu_advice()):
        logger.warning("Running on CPU. %s", advice)
    found = [device for process in range(processes) for device in jax.local_devices(process)[:each]]
    if count and count > len(found):
        advice = (
            f"; up to {MAX_VIRTUAL_DEVICES} virtual CPU devices can be made, but only before JAX starts: ask for "
            "them in the first load(), or set JAX_NUM_CPU_DEVICES"
        )
        raise InputError(f"devices={count}, but JAX has {len(found)}{advice if on_cpu else ''}")
    return found


def gpu_advice() -> str | None:
    """What to install, if this machine has an NVIDIA driver."""
    try:
        version = re.search(r"\s(\d{3,})\.\d+", NVIDIA_DRIVER.read_text())
    except OSError:
        return None
    extra = "cuda13" if version and int(version[1]) >= 580 else "cuda12"  # CUDA 13 needs driver 580
    return f"This machine has an NVIDIA GPU that JAX cannot use: install moemesh with the extra [{extra}]"


def free_memory(devices: list[Any]) -> int:
    """Bytes free on the fullest GPU, or for CPU devices on the host."""
    if devices[0].platform != "cpu":
        return min(map(_free_gpu_memory, devices))
    import psutil  # not at the top: the self-test runs without it

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which reads "max" when there is none
        free = min(free, int((CGROUP / "memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


def gpu_memory_fraction() -> float:
    """The share of each GPU that JAX takes in a process with this environment."""
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        if text := os.environ.get(name):
            try:
                fraction = float(text)
            except ValueError:
                raise InputError(f"{name} must be a number, not {brief(text)}") from None
            return min(checks.number(name, fraction, 0, 1e3, above=True), 1.0)  # more is the host's, as unified memory
    return GPU_MEMORY_FRACTION


def bytes_per_device(arrays: Any) -> int:
    """Of a tree of sharded arrays, which may be abstract."""
    leaves = jax.tree.leaves(arrays)
    return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in leaves)


def _free_gpu_memory(device: Any) -> int:
    """Some allocators keep no statistics, or only a few."""
    stats = device.memory_stats() or {}
    limit = stats.get("bytes_limit", 0)
    if limit <= 0:
        limit = int(_card_memory(device) * gpu_memory_fraction())
    in_use = stats.get("bytes_in_use")
    if in_use is None:
        arrays = [array for array in jax.live_arrays() if any(own is device for own in array.sharding.device_set)]
        in_use = bytes_per_device(arrays)
    return limit - in_use


def _card_memory(device: Any) -> int:
    reported = getattr(device, "device_memory_bytes_limit", 0)
    if reported > 0:
        return reported
    kind = getattr(device, "device_kind", "GPU")
    for gpu in GPUS.values():
        if gpu.name == kind:
            return gpu.memory
    raise InputError(
        f"JAX does not say how much memory this {kind} has, so the cache cannot be sized; unset "
        "XLA_PYTHON_CLIENT_ALLOCATOR to use the default allocator, which does"
    )


def enable_compilation_cache() -> None:
    """Turns on JAX's persistent cache. Whatever the user has set for it stays as it is."""
    if not jax.config.jax_enable_compilation_cache:
        return
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.jax_compilation_cache_dir:
        replace_damaged_programs()
        return
    try:
        home = os.environ.get("MOEMESH_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "moemesh")
        folder = Path(home, "programs").expanduser()
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        logger.warning("Compiled programs will not be kept (%s); set MOEMESH_CACHE to a folder you can write.", error)
        return
    keep_programs_in(folder)


def _autotune_alone() -> None:
    """As `GPU_OPTIONS` says for the step, but for every program of the job, the caller's too. Read as JAX starts.

    Otherwise a process that compiles waits for ever for the share of one that found the program in its cache.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_gpu_shard_autotuning" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_shard_autotuning=false".strip()


def _virtual_devices_configured() -> int:
    flag = re.search(r"xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return max(jax.config.jax_num_cpu_devices, int(flag[1]) if flag else 1)
