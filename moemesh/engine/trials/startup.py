"""Before a GPU kernel is used, it must match its XLA version on small inputs. One that has passed is remembered."""

import hashlib
import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import jax

from moemesh import kernels
from moemesh.engine.runtime.child_process import ChildError
from moemesh.engine.runtime.devices import NVIDIA_DRIVER
from moemesh.engine.trials.pool import TrialPool, TrialResult, spare_children
from moemesh.kernels.selection import XLA, Kernels, KernelVersion

MOST_CHILDREN = 4  # each takes about 1 GB of the GPU, of the 8% that this process leaves

logger = logging.getLogger(__name__)


def failing_kernels(versions: Mapping[str, str], device: jax.Device) -> list[str]:
    """Tries these operations, and returns those whose fast version crashes, hangs, does not compile or disagrees."""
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
    if not failed <= untried.keys():
        # A module could not make its inputs, and it may have had trials for any of the operations.
        return sorted(untried)
    return sorted(failed)


def without_kernels(chosen: Kernels, operations: Iterable[str]) -> Kernels:
    """The same choice of kernels, except that XLA takes these operations."""
    replaced: dict[str, KernelVersion] = dict.fromkeys(operations, XLA)
    return replace(chosen, static_loops=chosen.static_loops, **replaced)  # naming the other field lets mypy check it


class Passes:
    """The kernels that have passed on a machine: an empty file for each, beside the compiled programs."""

    def __init__(self, fingerprint: str) -> None:
        cache = _cache_folder()
        self._folder = None if cache is None else cache / "trials" / fingerprint

    def has(self, operation: str, version: str) -> bool:
        if self._folder is None:
            return False
        return os.path.exists(self._folder / f"{operation}.{version}")  # noqa: PTH110 (Path's version can raise)

    def add(self, versions: Mapping[str, str], results: Iterable[TrialResult]) -> None:
        """Remembers the operations that passed. `results` must be those of all their trials."""
        failed = {result.operation for result in results if result.problem}
        has_unknown_failures = not failed <= versions.keys()  # a module could not make its inputs
        if self._folder is None or has_unknown_failures:
            return
        with suppress(OSError):  # then the next start tries them again
            self._folder.mkdir(parents=True, exist_ok=True)
            for operation in versions.keys() - failed:
                (self._folder / f"{operation}.{versions[operation]}").touch()


def fingerprint(device: jax.Device) -> str:
    """A hash of all that a pass depends on: the kernels' source, JAX, the kind of GPU and its driver."""
    platform = (jax.__version__, device.device_kind, device.client.platform_version)
    digest = hashlib.sha256(repr(platform).encode())
    sources = sorted(Path(kernels.__file__).parent.rglob("*.py"))
    for path in [*sources, NVIDIA_DRIVER]:
        with suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def environment_for(device: jax.Device) -> dict[str, str]:
    """The environment variables with which a child process sees only this device."""
    if device.platform != "gpu":
        return {"JAX_PLATFORMS": device.platform}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    own = visible.split(",")[device.local_hardware_id] if visible else str(device.local_hardware_id)
    return {"CUDA_VISIBLE_DEVICES": own, "JAX_CUDA_VISIBLE_DEVICES": "all"}


def _cache_folder() -> Path | None:
    """The folder of JAX's compilation cache, if that is on and on this machine."""
    folder = jax.config.jax_compilation_cache_dir
    if not jax.config.jax_enable_compilation_cache or not folder or "://" in folder:
        return None
    return Path(folder)
