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
from typing import Any, NamedTuple, Self

from moemesh.errors import MoemeshError, one_line

START_SECONDS = 300
LOG_BYTES = 4000
ONLY_THE_MEMORY_IN_USE = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # for children that share a GPU


class ChildError(MoemeshError):
    """A call in a child raised, crashed or hung."""

    def __init__(self, message: str, log: str) -> None:
        super().__init__(message)
        self.log = log  # the end of what the child printed


class _Request(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[object, ...]
    creates: bool  # whether the function makes the child's object; otherwise it is a method of that object


class _Reply(NamedTuple):
    result: Any = None  # whatever the method returned
    problem: str | None = None  # what it raised instead


class Child[State]:
    """Holds one object in another process, and calls its methods there. Classes and arguments must be picklable."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        """Starts the process, with these variables added to its environment."""
        self._connection, child_end = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does it)
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({child_end.fileno()})"],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[child_end.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
            )

    def create[*Arguments](self, constructor: Callable[[*Arguments], State], *arguments: *Arguments) -> None:
        """Makes the child's object."""
        self._ask(_Request(constructor, arguments, creates=True), START_SECONDS)

    def call[*Arguments, T](
        self, method: Callable[[State, *Arguments], T], *arguments: *Arguments, seconds: float
    ) -> T:
        """Calls a method of the child's object. If that takes longer than `seconds`, the child is ended."""
        return self._ask(_Request(method, arguments, creates=False), seconds).result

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

    def _ask(self, request: _Request, seconds: float) -> _Reply:
        try:
            self._connection.send(request)
            if not self._connection.poll(seconds):
                self._process.kill()
                self._process.wait()
                raise ChildError(f"hung for {seconds:g} s", self._read_log())
            reply: _Reply = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ChildError(f"crashed ({cause})", self._read_log()) from None
        if reply.problem is not None:
            raise ChildError(f"failed ({reply.problem})", self._read_log())
        return reply

    def _read_log(self) -> str:
        descriptor = self._log.fileno()
        size = os.fstat(descriptor).st_size
        start = max(size - LOG_BYTES, 0)
        return os.pread(descriptor, LOG_BYTES, start).decode(errors="replace")


def serve(descriptor: int) -> None:
    """Runs in the child, and answers the parent's requests until it closes the connection."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    state = None
    with suppress(EOFError):
        while True:
            request: _Request = connection.recv()
            try:
                if request.creates:
                    state = request.function(*request.arguments)
                    connection.send(_Reply())
                else:
                    result = request.function(state, *request.arguments)
                    connection.send(_Reply(result))
            except Exception as error:  # lowering, the assembler and the driver each have their own
                traceback.print_exc()
                connection.send(_Reply(problem=one_line(error)))


def _exit_with_parent() -> None:
    """The parent writes nothing to this pipe, which closes however the parent ends."""
    os.read(0, 1)
    os._exit(1)
