"""Carries out the orders that copy prefixes between this process's devices and its host memory."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import assert_never

import jax
from jax.stages import Compiled

from moemesh.engine.cache.buffers import DeviceState
from moemesh.engine.cache.host_arrays import HostArrays, row_groups
from moemesh.engine.cache.host_sizes import HostCacheSizes
from moemesh.engine.cache.moved_arrays import moved_arrays
from moemesh.engine.hosts.cluster import Cluster
from moemesh.engine.hosts.host_copies import EntryKind, FetchFromHost, HostCopy, SaveToHost, WriteFetched
from moemesh.engine.step.compiler import Compiler
from moemesh.engine.step.host_programs import batch_shapes, lower_read, lower_write
from moemesh.sharding.mesh import put

_NAMES: dict[EntryKind, str] = {"page": "pages", "window": "window pages", "state": "states"}


class HostStore:
    """The thread that launches steps only launches here too. Another does all the waiting and copying.

    That one takes the orders in turn, so a fetch sees every save before it, and none after it.
    """

    def __init__(self, sizes: HostCacheSizes, compiler: Compiler, cluster: Cluster) -> None:
        programs = compiler.programs
        self.sizes = sizes
        self.groups = row_groups(programs.mesh)
        self._compiler = compiler
        self._cluster = cluster
        self._moved = moved_arrays(programs.state_buffers)
        self.arrays: dict[EntryKind, HostArrays] = {}
        for kind, pool in sizes.pools.items():
            shapes = batch_shapes(programs, self._moved[kind], pool.batch)
            self.arrays[kind] = HostArrays(self._moved[kind], shapes, pool.entries, programs.mesh, programs.shape)

        self._copier = ThreadPoolExecutor(1, thread_name_prefix="moemesh-host-cache")
        helpers = min(len(programs.mesh.local_devices), os.cpu_count() or 1)  # a core cannot keep up with many links
        self._helpers = ThreadPoolExecutor(helpers, thread_name_prefix="moemesh-host-copy")
        self._latest: Future[None] | None = None
        self._unfinished: set[int] = set()  # tickets
        self._fetched: dict[int, list[jax.Array]] = {}  # by ticket
        self._errors: list[Exception] = []  # of the copies since the cache was last blank

    def is_done(self, ticket: int) -> bool:
        """In process 0, whether every process is through with a save or a fetch."""
        return ticket not in self._unfinished and self._cluster.followers_have_copied(ticket)

    def execute(self, order: HostCopy, state: DeviceState[jax.Array]) -> DeviceState[jax.Array]:
        """Returns the state after the order. Raises if an earlier copy failed, since its entries are then wrong."""
        if self._errors:
            raise self._errors[0]
        arrays = self.arrays[order.kind]
        by_row = self._compiler.programs.by_row
        match order:
            case SaveToHost():
                batches = self._read(order.kind)(state, put(order.device_indices, by_row))
                sent = arrays.start_save(batches, order.host_indices)
                self._submit(order.ticket, partial(arrays.finish_save, sent, order.host_indices, self._helpers))
            case FetchFromHost():
                self._submit(order.ticket, partial(self._fetch, order, self._fetched))
            case WriteFetched():
                fetched = self._fetched.pop(order.ticket, None)
                if order.device_indices.max() >= 0:
                    return self._write(order.kind)(state, put(order.device_indices, by_row), fetched)
            case _:
                assert_never(order)
        return state

    def warm_up(self) -> None:
        for kind in self.arrays:
            self._read(kind)
            self._write(kind)

    def forget(self) -> None:
        """Follows a flush. Whatever becomes of the copies that are under way no longer matters."""
        self._errors = []
        self._fetched = {}

    def free(self) -> None:
        """Follows a flush. Waits for the copies, and gives back their memory on the devices and all on the host."""
        if self._latest is not None:
            self._latest.result()
        self.forget()
        for arrays in self.arrays.values():
            arrays.free()

    def close(self) -> None:
        self.free()
        self._copier.shutdown()
        self._helpers.shutdown()

    def _submit(self, ticket: int, copy: Callable[[], None]) -> None:
        self._unfinished.add(ticket)
        self._latest = self._copier.submit(self._run, ticket, [copy], self._errors)

    def _run(self, ticket: int, copy: list[Callable[[], None]], errors: list[Exception]) -> None:
        try:
            copy.pop()()  # which lets go of its batches before anyone hears that it is done
        except Exception as error:
            errors.append(error)
        self._unfinished.discard(ticket)
        self._cluster.report_copied(ticket)

    def _fetch(self, order: FetchFromHost, fetched: dict[int, list[jax.Array]]) -> None:
        fetched[order.ticket] = self.arrays[order.kind].fetch(order.host_indices, self._helpers)

    def _read(self, kind: EntryKind) -> Compiled:
        arguments = (self._compiler.programs, self._moved[kind], self.sizes.pools[kind].batch)
        return self._compiler.get(f"the saving of {_NAMES[kind]}", lower_read, *arguments)

    def _write(self, kind: EntryKind) -> Compiled:
        arguments = (self._compiler.programs, self._moved[kind], self.sizes.pools[kind].batch)
        return self._compiler.get(f"the restoring of {_NAMES[kind]}", lower_write, *arguments)
