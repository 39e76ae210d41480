"""Finds a compiled program again without tracing it.

JAX's compilation cache knows a program by its lowered text, which takes tracing and lowering to make. An entry here
has a key that needs neither. It holds what JAX looked up, and all else that makes a `Compiled` of the executable. So
the executable is stored once, and the same switches, limit and pruning apply to both.

An entry is a pickle. It comes from the same folder as the machine code, and is trusted as far.
"""

import io
import logging
import pickle
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax._src import compilation_cache
from jax.stages import Compiled, Lowered

from moemesh.errors import one_line
from moemesh.kernels.usage import Usage

if TYPE_CHECKING:
    from jaxlib.xla_client import Client

VERSION = 1
JAX_HIT_EVENT = "/jax/compilation_cache/cache_hits"
LOAD_EVENT = "/moemesh/traced_program_load_duration"  # for `jax.monitoring`, which hears of no lowering then

type Lookup = tuple[Any, ...]  # the arguments of JAX's `get_executable_and_time`

_look_up: Any = getattr(compilation_cache, "get_executable_and_time", None)  # without it, nothing is kept
_lookups: ContextVar[list[Lookup] | None] = ContextVar("lookups", default=None)

logger = logging.getLogger(__name__)


class TracedProgram(NamedTuple):
    compiled: Compiled
    usage: Usage  # what tracing it recorded


class TracedPrograms:
    """The entries for one client's devices. No failure here is more than a miss."""

    def __init__(self, client: "Client") -> None:
        self._client = client

    @property
    def is_on(self) -> bool:
        return compilation_cache.is_persistent_cache_enabled() and compilation_cache.is_cache_used(self._client)

    def get(self, key: str) -> TracedProgram | None:
        start = time.perf_counter()
        try:
            program = self._read(_file_name(key))
        except Exception as error:  # unpickling can raise anything
            logger.debug("The traced program %s is not used: %s", key, one_line(error))
            return None
        if program is not None:
            jax.monitoring.record_event(JAX_HIT_EVENT)
            jax.monitoring.record_event_duration_secs(LOAD_EVENT, time.perf_counter() - start)
        return program

    def put(self, key: str, program: TracedProgram, lookup: Lookup) -> None:
        try:
            self._write(_file_name(key), program, lookup)
        except Exception as error:
            logger.debug("The traced program %s is not kept: %s", key, one_line(error))

    def _read(self, name: str) -> TracedProgram | None:
        entry = self._store().get(name)
        if entry is None:
            return None
        content = io.BytesIO(zlib.decompress(entry))  # which checks a checksum
        if content.readline() != f"{name}\n".encode():
            raise ValueError("it was written for another key")

        lookup = _Unpickler(content, self._client, executable=None).load()
        executable, _ = _look_up(*lookup)
        if executable is None:  # it has been pruned
            return None
        rest = _Unpickler(content, self._client, executable).load()
        unloaded, constants, arguments, in_tree, out_tree, usage = rest
        compiled = Compiled(unloaded.load(), constants, in_tree.unflatten(arguments), out_tree, no_kwargs=False)
        return TracedProgram(compiled, usage)

    def _write(self, name: str, program: TracedProgram, lookup: Lookup) -> None:
        if not compilation_cache.is_executable_in_cache(self._client, lookup[0]):
            raise ValueError("JAX has not stored its executable")  # its settings decide, and only process 0 writes
        compiled = program.compiled
        unloaded = compiled._executable._unloaded_executable  # type: ignore[attr-defined]  # noqa: SLF001
        constants = compiled._params.const_args  # noqa: SLF001
        has_arrays = not all(isinstance(constant, np.ndarray) for constant in constants)
        if has_arrays or unloaded.host_callbacks or unloaded.keepalive or unloaded.mut:
            raise ValueError("it refers to objects of this process")
        constants = [np.asarray(constant) for constant in constants]  # JAX's subclass is not pickled whole

        arguments, in_tree = jax.tree.flatten(compiled.args_info)
        content = io.BytesIO()
        content.write(f"{name}\n".encode())
        for part in (lookup, (unloaded, constants, arguments, in_tree, compiled.out_tree, program.usage)):
            _Pickler(content, self._client, unloaded.xla_executable).dump(part)
        self._store().put(name, zlib.compress(content.getvalue()))

    def _store(self) -> Any:
        return compilation_cache._get_cache(self._client)  # noqa: SLF001


def needs_its_lowering(lowered: Lowered) -> bool:
    """JAX loads LAPACK as it lowers a call of it. In a process that has not done so, the call would crash."""
    return "custom_call @lapack_" in lowered.as_text()


@contextmanager
def noting_lookups() -> Iterator[list[Lookup]]:
    """Gives what this thread asks of JAX's compilation cache inside the `with` block. JAX has no hook for that."""
    if _look_up is not None:
        compilation_cache.get_executable_and_time = _note_and_look_up
    lookups: list[Lookup] = []
    token = _lookups.set(lookups)
    try:
        yield lookups
    finally:
        _lookups.reset(token)


def _note_and_look_up(*arguments: Any, **keywords: Any) -> Any:
    lookups = _lookups.get()
    if lookups is not None and not keywords:
        lookups.append(arguments)
    return _look_up(*arguments, **keywords)


def _file_name(key: str) -> str:
    return f"moemesh_traced_v{VERSION}-{key}"


class _Pickler(pickle.Pickler):
    """Leaves out what belongs to a process."""

    def __init__(self, content: io.BytesIO, client: "Client", executable: object) -> None:
        super().__init__(content)
        self._client = client
        self._executable = executable

    def persistent_id(self, value: object) -> str | int | None:
        if value is self._executable:
            return "executable"
        if value is self._client:
            return "client"
        return value.id if isinstance(value, jax.Device) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: io.BytesIO, client: "Client", executable: object) -> None:
        super().__init__(content)
        devices = {device.id: device for device in client.devices()}
        self._own = {"executable": executable, "client": client, **devices}

    def persistent_load(self, name: str | int) -> object:
        return self._own[name]
