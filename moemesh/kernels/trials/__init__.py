"""Inputs on which each operation's fast version is compared with its XLA version, and timed."""

import importlib
import pkgutil
from collections.abc import Iterator

from moemesh.kernels.trials.trial import Trial


def trial_modules() -> list[str]:
    """The modules here that have `trials(scale)`. A scale of 1 is enough to check a kernel, and 16 to fill a GPU."""
    names = []
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        if hasattr(module, "trials"):
            names.append(module.__name__)
    return names


def trials(scale: int) -> Iterator[Trial]:
    """The trials of all operations."""
    for name in trial_modules():
        yield from importlib.import_module(name).trials(scale)
