"""Compiles each program once, when it is first needed."""

import time
from collections.abc import Callable
from typing import Any

import jax

from moemesh.engine.step.programs import Programs
from moemesh.kernels.selection import OPERATIONS
from moemesh.progress import bar_class

UNUSED = "unused"


class Compiler:
    def __init__(self, programs: Programs, progress: bool | None) -> None:
        self.programs = programs
        self._progress = progress
        self.seconds = 0.0
        self.compiled: dict[str, jax.stages.Compiled] = {}

    def get(self, name: str, lower: Callable[..., jax.stages.Lowered], *arguments: Any) -> jax.stages.Compiled:
        if name not in self.compiled:
            start = time.perf_counter()
            with bar_class(self._progress)(desc=f"Compiling {name}", total=2, unit="stage") as bar:
                lowered = lower(*arguments)
                bar.update()
                self.compiled[name] = self.programs.compile(lowered)
            self.seconds += time.perf_counter() - start
        return self.compiled[name]

    def kernels_run(self) -> dict[str, str]:
        """The version of each operation in the programs so far. Where shapes decide among several, "+" joins them."""
        return {name: "+".join(sorted(self.programs.usage.get(name, [UNUSED]))) for name in OPERATIONS}
