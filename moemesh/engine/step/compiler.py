"""Compiles each program once, when it is first needed, unless an earlier start has kept it."""

import hashlib
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jax.stages import Compiled, Lowered

from moemesh.engine.runtime.fingerprint import Fingerprints, StandIns, without
from moemesh.engine.runtime.surroundings import surroundings
from moemesh.engine.runtime.traced_programs import TracedProgram, TracedPrograms, needs_its_lowering, noting_lookups
from moemesh.engine.step.programs import Programs
from moemesh.errors import one_line
from moemesh.kernels.selection import MOSAIC_VERSIONS, OPERATIONS
from moemesh.kernels.usage import Usage, recording
from moemesh.model.quantization import Quantization
from moemesh.progress import bar_class

UNUSED = "unused"

logger = logging.getLogger(__name__)


class _Key(NamedTuple):
    objects: str  # the fingerprint of all that tracing reads
    surroundings: str

    @property
    def digest(self) -> str:
        return hashlib.sha256((self.objects + self.surroundings).encode()).hexdigest()


class Compiler:
    """Keeps an engine's compiled programs, each under the name that its progress bar shows."""

    def __init__(self, programs: Programs, progress: bool | None) -> None:
        self.programs = programs
        self.compiled: dict[str, Compiled] = {}
        self.seconds = 0.0  # spent on lowering and compiling, or on loading instead
        self.is_compiling = False
        self._progress = progress
        self._traced = TracedPrograms(programs.mesh.devices.flat[0].client)
        # Only GPU kernels are imported as they are traced. A kept one too needs what their import sets up.
        has_gpu_kernels = any(version in MOSAIC_VERSIONS for version in programs.kernels.versions.values())
        self._fingerprints = Fingerprints(programs, stand_ins=_AS_TRACED, follows_imports=has_gpu_kernels)

    def get[*Arguments](self, name: str, lower: Callable[[*Arguments], Lowered], *arguments: *Arguments) -> Compiled:
        """The program of this name. The first call makes it from `lower(*arguments)`.

        It is kept for later starts under a hash of all that `lower` and `arguments` lead to. If that includes an
        array on the devices, a lock or the like, it is traced at every start, and a debug line in the log says why.
        """
        if name not in self.compiled:
            start = time.perf_counter()
            self.is_compiling = True
            try:
                with bar_class(self._progress)(desc=f"Compiling {name}", total=2, unit="stage") as bar:
                    program = self._find_or_compile(name, partial(lower, *arguments), bar.update)
                for operation, versions in program.usage.items():
                    self.programs.usage.setdefault(operation, set()).update(versions)
                self.compiled[name] = program.compiled
            finally:
                self.seconds += time.perf_counter() - start
                self.is_compiling = False
        return self.compiled[name]

    def kernels_run(self) -> dict[str, str]:
        """The version of each operation in the programs so far. Where shapes decide among several, "+" joins them."""
        kernels = {}
        for operation in OPERATIONS:
            versions = self.programs.usage.get(operation, [UNUSED])
            kernels[operation] = "+".join(sorted(versions))
        return kernels

    def _find_or_compile(
        self, name: str, lower: Callable[[], Lowered], on_lowered: Callable[[], object]
    ) -> TracedProgram:
        key = self._key(name, lower)
        kept = None if key is None else self._traced.get(key.digest)
        if kept is not None:
            return kept

        usage: Usage = {}
        with recording(usage):
            lowered = lower()
        on_lowered()
        with noting_lookups() as lookups:
            program = TracedProgram(self.programs.compile(lowered), usage)
        if key is not None and len(lookups) == 1 and self._can_be_skipped(name, lower, lowered, key):
            self._traced.put(key.digest, program, lookups[0])
        return program

    def _key(self, name: str, lower: Callable[[], Lowered]) -> _Key | None:
        """None if the program is not to be kept."""
        try:
            if not self._traced.is_on:
                return None
            return _Key(self._fingerprints.of(lower), surroundings(self.programs.mesh.devices.flatten().tolist()))
        except Exception as error:
            logger.debug("Tracing %s cannot be saved, because of %s", name, one_line(error))
            return None

    def _can_be_skipped(self, name: str, lower: Callable[[], Lowered], lowered: Lowered, before: _Key) -> bool:
        """If tracing has an effect on the side, a start that skipped it would lack that."""
        if needs_its_lowering(lowered):
            logger.debug("Tracing %s cannot be saved, because it calls LAPACK", name)
            return False
        after = self._key(name, lower)
        if after is None or after.objects != before.objects:
            logger.debug("Tracing %s cannot be saved, because what it reads changed meanwhile", name)
            return False
        return True


# What programs depend on, of the objects that also hold other things.
_AS_TRACED: StandIns = {
    Compiler: lambda compiler: compiler.programs,
    Programs: lambda programs: without(programs, "usage"),
    # Up to half a million tensors, which are read only as the model is built, to choose its formats.
    Quantization: lambda quantization: without(quantization, "tensors"),
}
