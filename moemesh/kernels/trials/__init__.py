"""Inputs on which each operation's fast version is compared with its XLA version, and timed."""

import importlib
import logging
import pkgutil
from collections.abc import Iterator
from typing import Any

import jax

from moemesh.errors import one_line
from moemesh.kernels.selection import XLA, Kernels
from moemesh.kernels.trials.trial import Trial

logger = logging.getLogger(__name__)


def failing_kernels(kernels: Kernels, device: Any) -> list[str]:
    """The operations whose fast version does not run, or disagrees, on a small input."""
    failed: list[str] = []
    with jax.default_device(device), jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        for trial in trials(scale=1):
            version = getattr(kernels, trial.operation)
            if version == XLA or trial.operation in failed:
                continue
            try:
                error = trial.error(version)
                problem = None if error <= trial.tolerance else f"differs from its XLA version by {error:.2g}"
            except Exception as failure:  # lowering, the assembler and the driver each have their own
                problem = f"failed ({one_line(failure)})"
            if problem:
                logger.warning("The %s kernel %s on %s; XLA replaces it.", trial.operation, problem, trial.case)
                failed.append(trial.operation)
    return failed


def trials(scale: int) -> Iterator[Trial]:
    """Those of each module here. A scale of 1 is enough to check a kernel, and 16 to keep a GPU busy."""
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        if hasattr(module, "trials"):
            yield from module.trials(scale)
