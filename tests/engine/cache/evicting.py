"""Moves an engine's prefixes to the host, and holds up its copies."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np

from moemesh.engine.cache.host_arrays import HostArrays
from tests.support import wait_until


def worker_of(engine):
    return engine._core._worker


def evict_everything(engine):
    """As a prompt would that fills each row, but without running one."""
    worker = worker_of(engine)

    def evict():
        worker.loop.finish_step_in_flight()
        for row in worker.scheduler.rows:
            row.begin_step()
            allocation = row.pages.allocate(None, [])
            row.pages.extend(allocation, row.pages.available)
            row.pages.release(allocation)

    wait_until(lambda: worker.call(lambda: worker.loop._in_flight is None))
    worker.call(evict)
    engine.stats()  # a turn lies between any two calls, so the saves have been launched


def spoil_devices(engine):
    """Fills every array of an idle engine's state with NaN, or with a wrong token or page."""
    runner = worker_of(engine).runner

    def spoilt(array):
        value = np.nan if jnp.issubdtype(array.dtype, jnp.floating) else 1
        return jax.device_put(np.full(array.shape, value, array.dtype), array.sharding, may_alias=False)

    def spoil():
        runner._state = jax.tree.map(spoilt, runner._state)

    worker_of(engine).call(spoil)


@contextmanager
def held_up(method):
    """Copies of one direction ("fetch" or "finish_save") wait until the block ends. Yields an event: one has begun."""
    has_begun = threading.Event()
    may_go_on = threading.Event()
    copy = getattr(HostArrays, method)

    def slow_copy(*arguments):
        has_begun.set()
        may_go_on.wait()
        return copy(*arguments)

    with patch.object(HostArrays, method, slow_copy):
        try:
            yield has_begun
        finally:
            may_go_on.set()
