"""Memory for the weights, which a thread gets from Linux while the rest of a start leaves a core idle.

A page's first use, for which the kernel clears it, costs as much as reading weights into it, and in some virtual
machines several times as much. This imports no JAX, so that it can begin before that import.
"""

import mmap
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import numpy as np

from moemesh.importing import RESERVE_THREAD

HUGE_PAGE_BYTES = 2**21
CHUNK_BYTES = 2**27  # touched in one call without the GIL, which an importing thread is slow to give back


class Reserve:
    """A mapping whose first `size` bytes are touched in the background, until the first `take`."""

    def __init__(self, size: int) -> None:
        length = 2 * size + HUGE_PAGE_BYTES  # what is never touched is free, and `size` is only an estimate
        self._map = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # the kernel has no huge pages
            self._map.madvise(mmap.MADV_HUGEPAGE)
        self._bytes = np.frombuffer(self._map, np.uint8)
        self._next = -self._bytes.ctypes.data % HUGE_PAGE_BYTES  # where the part that is not taken starts
        self._touched = self._next  # and where the touched part ends
        self._must_stop = False
        self._thread = threading.Thread(target=self._touch, args=(self._next + size,), name=RESERVE_THREAD)
        self._thread.start()

    @property
    def spare_bytes(self) -> int:
        """Those that the system counts as used, though they hold nothing yet."""
        return max(self._touched - self._next, 0)

    def take(self, size: int) -> np.ndarray | None:
        """uint8 [size], all zeros, whose memory is freed with it. None if it is small, or if there is no room."""
        length = size + -size % HUGE_PAGE_BYTES
        if size < HUGE_PAGE_BYTES or self._next + length > len(self._map):
            return None
        self._stop()
        array = np.frombuffer(self._map, np.uint8, size, self._next)
        weakref.finalize(array, self._map.madvise, mmap.MADV_DONTNEED, self._next, length).atexit = False
        self._next += length
        return array

    def close(self) -> None:
        """Frees all that has not been taken."""
        self._stop()
        if self.spare_bytes:
            self._map.madvise(mmap.MADV_DONTNEED, self._next)
        self._next = len(self._map)

    def _touch(self, end: int) -> None:
        while self._touched < end and not self._must_stop:
            stop = min(self._touched + CHUNK_BYTES, end)
            self._bytes[self._touched : stop : mmap.PAGESIZE] = 0
            self._touched = stop

    def _stop(self) -> None:
        self._must_stop = True
        self._thread.join()


current_reserve: ContextVar[Reserve | None] = ContextVar("current_reserve", default=None)


@contextmanager
def reserving(size: int) -> Iterator[None]:
    """Gives the shards that this thread reads inside the `with` block a reserve, unless `size` is 0."""
    try:
        reserve = Reserve(size) if size else None
    except OSError:  # as under a limit on the address space
        reserve = None
    token = current_reserve.set(reserve)
    try:
        yield
    finally:
        current_reserve.reset(token)
        if reserve is not None:
            reserve.close()
