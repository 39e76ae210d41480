"""How much memory the host has, within the limit of any container. It imports no JAX."""

from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def unused_host_memory() -> int:
    import psutil  # not at the top: the self-test runs without it

    free = psutil.virtual_memory().available
    container_limit = _container_limit()
    if container_limit is None:
        return free
    in_use = psutil.Process().memory_info().rss
    return min(free, container_limit - in_use)


def total_host_memory() -> int:
    import psutil

    total = psutil.virtual_memory().total
    return min(total, _container_limit() or total)


def _container_limit() -> int | None:
    with suppress(OSError, ValueError):  # the file reads "max" when there is no limit
        return int((CGROUP / "memory.max").read_text())
    return None
