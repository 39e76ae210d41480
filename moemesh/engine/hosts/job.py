"""Joins this process to a job on many hosts, through `jax.distributed`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax
from jax._src.distributed import global_state  # only it tells what JAX has detected, before a backend starts

from moemesh.errors import InputError, one_line

JOIN_SECONDS = 600
SILENCE_SECONDS = 30  # after which JAX takes a host that does not answer for dead, and ends the job


@dataclass(frozen=True)
class Hosts:
    """The arguments of `load` that say how to find the job's other processes."""

    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    detect_cluster: bool = False

    def join(self) -> int:
        """Waits for all the processes, and returns their number. The caller may have joined them already."""
        is_distributed = bool(self.coordinator) or self.detect_cluster
        if is_distributed and not jax.distributed.is_initialized():
            self._initialize()
        if global_state.num_processes > 1:
            # Collectives are matched by their program's fingerprint, which would cover the caller's stack.
            jax.config.update("jax_traceback_in_locations_limit", 0)
        return global_state.num_processes

    def _initialize(self) -> None:
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        bind_address = self.coordinator if is_loopback(str(self.coordinator)) else None
        try:
            jax.distributed.initialize(
                self.coordinator,
                self.num_processes,
                self.process_id,
                cluster_detection_method=None if self.detect_cluster else "deactivate",
                initialization_timeout=JOIN_SECONDS,
                heartbeat_timeout_seconds=SILENCE_SECONDS,
                shutdown_timeout_seconds=JOIN_SECONDS,
                coordinator_bind_address=bind_address,
            )
        except (RuntimeError, ValueError, KeyError, ImportError) as error:
            raise InputError(
                f"cannot join the other processes (this must precede any use of JAX): {one_line(error)}"
            ) from error


def coordinator_address() -> str:
    """HOST:PORT of process 0, in a job that has been joined."""
    return str(global_state.coordinator_address)


def is_loopback(address: str) -> bool:
    """Judges by the spelling, since a host may resolve its own name to loopback and yet be reached from outside."""
    return address.startswith(("127.", "localhost:", "[::1]:"))


@contextmanager
def outlasting_sigterm() -> Iterator[None]:
    """Ignores SIGTERM. A launcher signals every process, but a follower must go on while process 0 finishes."""
    previous = None
    if threading.current_thread() is threading.main_thread():
        previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        yield
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)
