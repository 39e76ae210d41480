"""Imports the engine, and with it JAX and Flax, without the work that a start does not need."""

import gc
import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

RESERVE_THREAD = "moemesh-reserve"  # it runs beside these imports, and imports nothing
FROZEN_BY_PYTHON = 1000  # Python 3.12 starts with a few hundred frozen objects. More are the caller's


class _PostponedOptax(ModuleType):
    """Stands for optax while Flax is imported, and imports it when Flax first needs it."""

    # As it is imported, Flax names only these, in annotations.
    GradientTransformation = object
    OptState = object

    def __getattr__(self, name: str) -> object:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def import_lightly(name: str) -> ModuleType:
    """Flax would import optax, which only training uses, and IPython, only to learn that it is not running."""
    if name in sys.modules:
        return importlib.import_module(name)  # which waits, if another thread is still importing it

    stand_ins = {"optax": _PostponedOptax("optax"), "IPython": None}  # None makes an import fail
    added = {package: module for package, module in stand_ins.items() if package not in sys.modules}
    if _has_other_threads():  # which would get a stand-in, if they imported either meanwhile
        added = {}
    sys.modules.update(added)  # type: ignore[arg-type]
    try:
        with collector_paused():
            return importlib.import_module(name)
    finally:
        for package, module in added.items():
            if package in sys.modules and sys.modules[package] is module:
                del sys.modules[package]


def _has_other_threads() -> bool:
    others = set(threading.enumerate()) - {threading.current_thread()}
    return any(thread.name != RESERVE_THREAD for thread in others)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Imports make little garbage, but the collector would walk all their objects, several times over."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if gc.get_freeze_count() < FROZEN_BY_PYTHON:
            gc.freeze()
            gc.unfreeze()  # which leaves them all in the oldest generation, without a walk
        gc.enable()
