"""The simulated engine with a host cache, whose copies take as long as a test likes."""

from collections import deque

from moemesh.engine.cache.host_sizes import HostCacheSizes, HostPoolSize
from moemesh.engine.hosts.host_copies import FetchFromHost, SaveToHost
from moemesh.engine.scheduling.host_cache import HostCache
from tests.engine.scheduling.simulation import PAGE_SIZE, Simulation


class HostSimulation(Simulation):
    """Each batch counts as one byte. Before each step, `copies_per_step` of the copies under way come to an end."""

    def __init__(self, *, host_entries=99, batch=2, backlog=99, spare=99, fetches=99, groups=None, **sizes):
        super().__init__(**sizes)
        scheduler = self.scheduler
        kinds = ["page"] + ["window"] * bool(sizes.get("window")) + ["state"] * bool(sizes.get("saved_states"))
        pools = {kind: HostPoolSize(host_entries, 1 if kind == "state" else batch, 1) for kind in kinds}
        self.sizes = HostCacheSizes(pools, backlog, backlog + spare, fetches)
        self.groups = groups or [0] * len(scheduler.rows)
        self.copies_per_step = 99
        self.under_way = deque()
        self._host = {}
        self._fetched = {}
        scheduler.host_cache = HostCache(self.sizes, scheduler.rows, self.groups, self._is_done)
        self._schedule = scheduler.schedule
        scheduler.schedule = self._schedule_and_copy

    def _schedule_and_copy(self):
        for _ in range(min(self.copies_per_step, len(self.under_way))):
            self._finish(*self.under_way.popleft())
        batches = self._schedule()
        for order in self.scheduler.host_copies:
            self.counts[type(order).__name__] += 1
            self._start(order)

        saves = sum(isinstance(order, SaveToHost) for order, _ in self.under_way)
        assert saves <= self.sizes.save_bytes
        assert len(self.under_way) - saves + len(self._fetched) <= self.sizes.fetch_bytes
        # The engine's thread sleeps after an empty step, until a copy ends.
        has_work = any(batch.token_count for batch in batches) or any(entries for entries, _ in self._in_flight)
        assert has_work or self.under_way or not self.scheduler.sequences
        return batches

    def _is_done(self, ticket):
        return all(order.ticket != ticket for order, _ in self.under_way)

    def _start(self, order):
        if isinstance(order, SaveToHost):
            read = {place: self._read_entry(order.kind, *place) for place in _places(order.device_indices).values()}
            self.under_way.append((order, read))
        elif isinstance(order, FetchFromHost):
            self.under_way.append((order, None))
        else:
            fetched = self._fetched.pop(order.ticket)
            for column, place in _places(order.device_indices).items():
                self._write_entry(order.kind, *place, fetched[column])

    def _finish(self, order, read):
        keys = {
            column: (order.kind, self.groups[row], index)
            for column, (row, index) in _places(order.host_indices).items()
        }
        if read is None:
            self._fetched[order.ticket] = {column: self._host.get(key) for column, key in keys.items()}
            return
        assert len(set(keys.values())) == len(keys)
        for column, place in _places(order.device_indices).items():
            self._host[keys[column]] = read[place]

    def _read_entry(self, kind, row, index):
        device = self._devices[row]
        if kind == "state":
            return device.states[index]
        places = (device.full if kind == "page" else device.windowed).places
        return [places.get((index, offset)) for offset in range(PAGE_SIZE)]

    def _write_entry(self, kind, row, index, entry):
        device = self._devices[row]
        if kind == "state":
            device.states[index] = entry
            return
        places = (device.full if kind == "page" else device.windowed).places
        places.update({(index, offset): value for offset, value in enumerate(entry)})


def _places(indices):
    """For each row and column that is not padding, the row and its index."""
    return {
        (row, column): (row, index)
        for row, batch in enumerate(indices.tolist())
        for column, index in enumerate(batch)
        if index >= 0
    }
