"""A child process, for work that may crash or hang.

After a bad access, a process cannot use its GPU again, and only the end of the process stops a kernel that hangs.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Concatenate, Self

from moemesh.errors import MoemeshError, one_line

START_SECONDS = 300
LOG_BYTES = 4000
ONLY_THE_MEMORY_IN_USE = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # for children that share a GPU


class ChildError(MoemeshError):
    """A call raised, crashed or hung."""

    def __init__(self, message: str, log: str) -> None:
        super().__init__(message)
        self.log = log  # the end of what the child printed


class Child[State]:
    """Holds one object in another process, and calls its methods there. Classes and arguments must be picklable."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does it)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
            )

    def create(self, kind: Callable[..., State], *arguments: Any) -> None:
        """Makes the object."""
        self._ask((True, kind, arguments), START_SECONDS)

    def call[T](self, method: Callable[Concatenate[State, ...], T], *arguments: Any, seconds: float) -> T:
        """If this takes longer than `seconds`, the child is ended."""
        return self._ask((False, method, arguments), seconds)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._connection.close()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask(self, message: tuple[Any, ...], seconds: float) -> Any:
        try:
            self._connection.send(message)
            if not self._connection.poll(seconds):
                self._process.kill()
                self._process.wait()
                raise ChildError(f"hung for {seconds:g} s", self._read_log())
            problem, result = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ChildError(f"crashed ({cause})", self._read_log()) from None
        if problem is not None:
            raise ChildError(f"failed ({problem})", self._read_log())
        return result

    def _read_log(self) -> str:
        start = max(os.fstat(self._log.fileno()).st_size - LOG_BYTES, 0)
        return os.pread(self._log.fileno(), LOG_BYTES, start).decode(errors="replace")


def serve(descriptor: int) -> None:
    """The child's side."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    state = None
    with suppress(EOFError):
        while True:
            creates, function, arguments = connection.recv()
            try:
                if creates:
                    state = function(*arguments)
                connection.send((None, None if creates else function(state, *arguments)))
            except Exception as error:  # lowering, the assembler and the driver each have their own
                traceback.print_exc()
                connection.send((one_line(error), None))


def _exit_with_parent() -> None:
    """The parent writes nothing to this pipe, which closes however the parent ends."""
    os.read(0, 1)
    os._exit(1)
