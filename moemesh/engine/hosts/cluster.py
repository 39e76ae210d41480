"""The processes of a job on many hosts. Process 0 leads: it tells the others each thing that the devices do.

JAX's collectives carry the model's data. The orders travel over sockets of their own, because a follower may
wait hours for the next, and because a socket that closes shows at once which process has gone.
"""

import functools
import io
import json
import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from queue import SimpleQueue
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state  # only it tells what JAX has detected, before a backend starts

from moemesh import checks
from moemesh.errors import InputError, MoemeshError, brief, one_line

JOIN_SECONDS = 600
SILENCE_SECONDS = 30  # after which JAX takes a host that does not answer for dead, and ends the job
GRACE_SECONDS = 3  # for callers to hear of a lost process before this one ends
KEY_BYTES = 32

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hosts:
    """What the user said of the job."""

    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    detect_cluster: bool = False

    def __post_init__(self) -> None:
        given = [value is not None for value in (self.coordinator, self.num_processes, self.process_id)]
        if not checks.flag("detect_cluster", self.detect_cluster) and any(given) and not all(given):
            raise InputError("coordinator, num_processes and process_id go together, unless detect_cluster is set")
        host, _, port = str(self.coordinator).rpartition(":")
        if self.coordinator is not None and not (host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 2**16):
            raise InputError(f"coordinator must be HOST:PORT, of process 0, not {brief(self.coordinator)}")
        count = 4096 if self.num_processes is None else checks.integer("num_processes", self.num_processes, 1, 4096)
        if self.process_id is not None:
            checks.integer("process_id", self.process_id, 0, count - 1)

    def join(self) -> int:
        """Waits for all the processes, and returns their number. The caller may have joined them already."""
        if (self.coordinator or self.detect_cluster) and not jax.distributed.is_initialized():
            self._initialize()
        if global_state.num_processes > 1:
            # Collectives are matched by their program's fingerprint, which would cover the caller's stack.
            jax.config.update("jax_traceback_in_locations_limit", 0)
        return global_state.num_processes

    def _initialize(self) -> None:
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        try:
            jax.distributed.initialize(
                self.coordinator,
                self.num_processes,
                self.process_id,
                cluster_detection_method=None if self.detect_cluster else "deactivate",
                initialization_timeout=JOIN_SECONDS,
                heartbeat_timeout_seconds=SILENCE_SECONDS,
                shutdown_timeout_seconds=JOIN_SECONDS,
                coordinator_bind_address=self.coordinator if _is_loopback(str(self.coordinator)) else None,
            )
        except (RuntimeError, ValueError, KeyError, ImportError) as error:
            raise InputError(
                f"cannot join the other processes (this must precede any use of JAX): {one_line(error)}"
            ) from error


class Cluster:
    """With one process it has no peers, and does nothing."""

    def __init__(self, process: int = 0, peers: dict[int, Connection] | None = None) -> None:
        self.process = process
        self._peers = peers or {}
        self.on_loss: Callable[[str], None] = lambda reason: None  # called on another thread
        self._inboxes = {peer: SimpleQueue[Any]() for peer in self._peers}
        self._sending = threading.Lock()
        self._losing = threading.Lock()
        self._is_closed = False
        for peer in self._peers:
            threading.Thread(target=self._listen, args=(peer,), name="moemesh-cluster", daemon=True).start()

    @classmethod
    def connect(cls) -> "Cluster":
        """Joins the processes of `jax.distributed`, if there are several."""
        if jax.process_count() == 1:
            return cls()
        from jax.experimental.multihost_utils import broadcast_one_to_all

        coordinator = str(global_state.coordinator_address)
        process = jax.process_index()
        host = coordinator.rpartition(":")[0]
        is_loopback = _is_loopback(coordinator)
        listener = None
        invitation = np.zeros(1 + KEY_BYTES, np.int32)
        if process == 0:
            key = secrets.token_bytes(KEY_BYTES)
            count = jax.process_count()
            listener = Listener(("127.0.0.1" if is_loopback else "0.0.0.0", 0), backlog=count, authkey=key)
            invitation[:] = [listener.address[1], *key]
        port, *key_bytes = broadcast_one_to_all(invitation).tolist()
        if listener is None:
            leader = Client(("127.0.0.1" if is_loopback else host, port), authkey=bytes(key_bytes))
            leader.send_bytes(_encode(process))
            return cls(process, {0: _without_delay(leader)})
        followers: dict[int, Connection] = {}
        with listener:
            while len(followers) < count - 1:
                with suppress(AuthenticationError, EOFError, OSError):  # a stranger
                    follower = listener.accept()
                    followers[_decode(follower.recv_bytes())] = _without_delay(follower)
        return cls(0, dict(sorted(followers.items())))

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.fail(error)

    @property
    def is_alone(self) -> bool:
        return not self._peers

    def send(self, message: Any) -> None:
        """From the leader to every follower, or from a follower to the leader. It may hold NumPy arrays."""
        if self._peers:
            self._send("message", message)

    def receive(self) -> Any:
        """The leader's next message; None once it has closed."""
        return self._inboxes[0].get()

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, on every process."""
        if self.process:
            self.send(value)
            return self.receive()
        values = [value, *(inbox.get() for inbox in self._inboxes.values())]
        self.send(values)
        return values

    def replies_to(self, ticket: int) -> dict[int, Any]:
        """What each follower sends as [ticket, reply]. Earlier replies, that nobody waited for, are dropped."""
        inboxes = self._inboxes.items()
        return {peer: next(reply for own, reply in iter(inbox.get, None) if own == ticket) for peer, inbox in inboxes}

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._send("close", None)

    def fail(self, error: BaseException) -> None:
        """Ends the job, since the devices of the other processes would wait for this one's for ever."""
        if self._peers:
            threading.Thread(target=self._lose, args=(f"process {self.process} failed: {one_line(error)}",)).start()

    def _send(self, kind: str, content: Any) -> None:
        encoded = _encode([kind, content])
        with self._sending:
            for connection in self._peers.values():
                with suppress(OSError):  # the thread that listens to this peer reports it
                    connection.send_bytes(encoded)

    def _listen(self, peer: int) -> None:
        try:
            while (message := _decode(self._peers[peer].recv_bytes()))[0] == "message":
                self._inboxes[peer].put(message[1])
        except (EOFError, OSError):
            message = "lost", f"process {peer} has died; see its log"
        if message[0] == "close":
            self._inboxes[peer].put(None)
        elif not self._is_closed:
            self._lose(message[1])

    def _lose(self, reason: str) -> None:
        """A collective that lacks a member never returns, so the only way on is a new job."""
        if self._losing.acquire(blocking=False):
            logger.critical("error: the job is ending, because %s", reason)
            self._send("lost", reason)
            self.on_loss(reason)
            time.sleep(GRACE_SECONDS)
            os._exit(1)


def everywhere[Method: Callable[..., Any]](method: Method) -> Method:
    """Marks a method that every process must run, in the same order. Its arguments are JSON values and arrays."""

    @functools.wraps(method)
    def order(self: Any, *arguments: Any) -> Any:
        if self.cluster.process == 0:
            self.cluster.send([type(self).__name__, method.__name__, *arguments])
        return method(self, *arguments)

    return order  # type: ignore[return-value]


def check_agreement(cluster: Cluster, settings: dict[str, str]) -> None:
    """Processes that differ in these would run different programs, and hang."""
    first, *others = cluster.gather(settings)
    for process, theirs in enumerate(others, start=1):
        if differing := [name for name in first if first[name] != theirs.get(name)]:
            raise MoemeshError(f"processes 0 and {process} differ in {', '.join(differing)}; start all of them alike")


@contextmanager
def outlasting_sigterm() -> Iterator[None]:
    """A launcher signals every process, but a follower must go on while process 0 finishes its requests."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, signal.SIG_IGN) if is_main else None
    try:
        yield
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def _is_loopback(address: str) -> bool:
    """By its spelling: a host may resolve its own name to loopback, and yet be reached from outside."""
    return address.startswith(("127.", "localhost:", "[::1]:"))


def _without_delay(connection: Connection) -> Connection:
    with socket.socket(fileno=os.dup(connection.fileno())) as same:
        same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _encode(message: Any) -> bytes:
    """A line of JSON, then the bytes of the arrays that it mentions. Nothing is pickled."""
    arrays: list[np.ndarray] = []

    def mention(array: np.ndarray) -> dict[str, Any]:
        arrays.append(array)
        return {"__array__": [array.dtype.name, array.shape]}

    return b"".join([json.dumps(message, default=mention).encode(), b"\n", *(array.tobytes() for array in arrays)])


def _decode(encoded: bytes) -> Any:
    stream = io.BytesIO(encoded)

    def restore(fields: dict[str, Any]) -> Any:
        if "__array__" not in fields:
            return fields
        array = np.empty(*reversed(fields["__array__"]))
        stream.readinto(array.reshape(-1).view(np.uint8).data)
        return array

    return json.loads(stream.readline(), object_hook=restore)
