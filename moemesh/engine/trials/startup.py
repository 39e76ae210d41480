"""Before a GPU kernel is used, it must match its XLA version on small inputs. One that has passed is remembered."""

import hashlib
import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from moemesh import kernels
from moemesh.engine.runtime.child_process import ChildError
from moemesh.engine.runtime.devices import NVIDIA_DRIVER
from moemesh.engine.trials.pool import Result, TrialPool, spare_children
from moemesh.kernels.selection import XLA, Kernels, KernelVersion

MOST_CHILDREN = 4  # each takes about 1 GB of the GPU, of the 8% that this process leaves

logger = logging.getLogger(__name__)


def failing_kernels(versions: Mapping[str, str], device: Any) -> list[str]:
    """Of these operations, the ones whose fast version crashes, hangs, does not compile or disagrees."""
    passes = Passes(fingerprint(device))
    untried = {operation: version for operation, version in versions.items() if not passes.has(operation, version)}
    if not untried:
        return []
    children = spare_children(MOST_CHILDREN)
    pool = TrialPool(untried, tries_after_failure=False, children=children, environment=environment_for(device))
    results = []
    try:
        for result in pool.results():
            results.append(result)
        passes.add(untried, results)
    except ChildError as error:  # as where the GPU admits only one process
        logger.warning("Some GPU kernels run unchecked, because the process for their trials %s.", error)
    for result in results:
        if result.problem:
            logger.warning("The %s kernel %s on %s; XLA replaces it.", result.operation, result.problem, result.case)
    failed = {result.operation for result in results if result.problem}
    # A module that could not make its inputs may have had trials for any of them.
    return sorted(failed if failed <= untried.keys() else untried)


def without_kernels(chosen: Kernels, operations: Iterable[str]) -> Kernels:
    """The same choice of kernels, except that XLA takes these operations."""
    replaced: dict[str, KernelVersion] = dict.fromkeys(operations, XLA)
    return replace(chosen, static_loops=chosen.static_loops, **replaced)


class Passes:
    """The kernels that have passed on a machine: an empty file for each, beside the compiled programs."""

    def __init__(self, fingerprint: str) -> None:
        cache = _cache_folder()
        self._folder = None if cache is None else cache / "trials" / fingerprint

    def has(self, operation: str, version: str) -> bool:
        return self._folder is not None and os.path.exists(self._folder / f"{operation}.{version}")  # noqa: PTH110

    def add(self, versions: Mapping[str, str], results: Iterable[Result]) -> None:
        """`results` are those of all trials of these operations."""
        failed = {result.operation for result in results if result.problem}
        if self._folder is None or not failed <= versions.keys():
            return
        with suppress(OSError):  # then the next start tries them again
            self._folder.mkdir(parents=True, exist_ok=True)
            for operation in versions.keys() - failed:
                (self._folder / f"{operation}.{versions[operation]}").touch()


def fingerprint(device: Any) -> str:
    """Changes with the kernels' source, JAX, the kind of GPU and its driver."""
    digest = hashlib.sha256(repr((jax.__version__, device.device_kind, device.client.platform_version)).encode())
    for path in [*sorted(Path(kernels.__file__).parent.rglob("*.py")), NVIDIA_DRIVER]:
        with suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def environment_for(device: Any) -> dict[str, str]:
    """In which a child process sees only this device."""
    if device.platform != "gpu":
        return {"JAX_PLATFORMS": device.platform}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    own = visible.split(",")[device.local_hardware_id] if visible else str(device.local_hardware_id)
    return {"CUDA_VISIBLE_DEVICES": own, "JAX_CUDA_VISIBLE_DEVICES": "all"}


def _cache_folder() -> Path | None:
    """That of JAX's compilation cache, if it is on this machine."""
    folder = jax.config.jax_compilation_cache_dir if jax.config.jax_enable_compilation_cache else None
    return Path(folder) if folder and "://" not in folder else None
