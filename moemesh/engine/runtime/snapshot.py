"""Tells whether any of many objects has changed, far sooner than reading them again would."""

import gc
import operator
import os
from collections.abc import Sequence
from contextvars import ContextVar
from types import FunctionType

import numpy as np


class Snapshot:
    """What some objects, and their dicts and closures, refer to directly. It covers the environment too."""

    def __init__(self, objects: Sequence[object]) -> None:
        dicts = {id(value): value for value in gc.get_referents(*objects) if type(value) is dict}
        cells = [cell for value in objects if type(value) is FunctionType for cell in value.__closure__ or ()]
        self._watched = [*objects, *dicts.values(), *cells]
        self._arrays = [value for value in objects if isinstance(value, np.ndarray)]
        self._variables = [value for value in objects if type(value) is ContextVar]
        self._referents = self._read_referents()
        self._values = self._read_values()

    @property
    def is_current(self) -> bool:
        referents = self._read_referents()
        if len(referents) != len(self._referents) or not all(map(operator.is_, referents, self._referents)):
            return False
        return self._read_values() == self._values

    def _read_referents(self) -> list[object]:
        return gc.get_referents(*self._watched) + [variable.get(None) for variable in self._variables]

    def _read_values(self) -> object:
        return [array.tobytes() for array in self._arrays], dict(os.environ)
