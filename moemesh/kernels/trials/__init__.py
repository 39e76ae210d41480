"""Inputs on which each operation's fast version is compared with its XLA version, and timed."""

import importlib
import pkgutil
from collections.abc import Iterator

from moemesh.kernels.trials.trial import Trial


def trial_modules() -> list[str]:
    """Each has `trials(scale)`. A scale of 1 is enough to check a kernel, and 16 to keep a GPU busy."""
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return [module.__name__ for module in modules if hasattr(module, "trials")]


def trials(scale: int) -> Iterator[Trial]:
    for name in trial_modules():
        yield from importlib.import_module(name).trials(scale)
