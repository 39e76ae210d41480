"""Batches the host cache's saves and fetches into orders, and limits the bytes that are under way."""

from collections import deque
from collections.abc import Callable, Collection
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np

from moemesh.engine.cache.host_pool import HostEntry
from moemesh.engine.cache.host_sizes import HostCacheSizes
from moemesh.engine.hosts.host_copies import NO_ENTRY, EntryKind, FetchFromHost, HostCopy, SaveToHost, WriteFetched
from moemesh.engine.scheduling.host_saves import RowSaves
from moemesh.engine.scheduling.restore import Load, Restore

type _Loads = list[list[tuple[Restore, Load]]]  # one batch for each row


class _Copy(NamedTuple):
    ticket: int
    kind: EntryKind
    loads: _Loads  # of a fetch


class HostTransfers:
    """Each order moves one batch in every row, so bytes are counted for one device.

    Args:
        is_done: whether the save or the fetch with a ticket is over. Its orders must have been carried out.
    """

    def __init__(self, sizes: HostCacheSizes, rows: list[RowSaves], is_done: Callable[[int], bool]) -> None:
        self._sizes = sizes
        self._rows = rows
        self._is_done = is_done
        self._tickets = count()
        self._saves: deque[_Copy] = deque()  # under way, oldest first
        self._fetches: deque[_Copy] = deque()

    def write_fetched(self) -> list[HostCopy]:
        """Notes the copies that are done, and returns the orders that put what was fetched in its place."""
        while self._saves and self._is_done(self._saves[0].ticket):
            self._saves.popleft()

        orders: list[HostCopy] = []
        while self._fetches and self._is_done(self._fetches[0].ticket):
            ticket, kind, loads = self._fetches.popleft()
            targets = [[NO_ENTRY if restore.is_over else load.target for restore, load in batch] for batch in loads]
            orders.append(WriteFetched(ticket, kind, self._padded(kind, targets)))
            for restore, _ in chain(*loads):
                restore.unwritten -= 1
        return orders

    def is_backed_up(self, restores: Collection[Restore]) -> bool:
        """Whether one more start could evict more than can be saved. The end of a copy will then change that."""
        saving = self._bytes(self._saves)
        if "state" in self._sizes.pools:  # the step's size limits the pages that it evicts, but not the states
            states = max(map(len, self._urgent("state", restores)))
            saving += states * self._sizes.pools["state"].batch_bytes
        return saving >= self._sizes.backlog_bytes

    def start_copies(self, restores: Collection[Restore]) -> tuple[list[HostCopy], list[HostEntry]]:
        """Returns the orders that must precede the scheduled step, and the entries that it will destroy unsaved."""
        if not restores and not any(any(row.unsaved.values()) for row in self._rows):
            return [], []
        fetches = self._choose_fetches(restores)
        sources = {load.entry for _, loads in fetches for _, load in chain(*loads)}
        needs_saves = any(sources & unsaved.keys() for row in self._rows for unsaved in row.unsaved.values())

        # A fetch goes first if it can, since a request waits for it.
        orders = [] if needs_saves else self._start_fetches(fetches)
        lost: list[HostEntry] = []
        for kind in self._sizes.pools:
            orders += self._save_urgent(kind, restores, sources, lost)
        if needs_saves:
            orders += self._start_fetches(fetches)
        for kind in self._sizes.pools:
            orders += self._save_more(kind)
        return orders, lost

    def _choose_fetches(self, restores: Collection[Restore]) -> list[tuple[EntryKind, _Loads]]:
        """Takes batches for the oldest restores, while there is room for them and for the saves that they force."""
        sizes = self._sizes
        fetching = self._bytes(self._fetches)
        saving = self._bytes(self._saves)
        fetches: list[tuple[EntryKind, _Loads]] = []
        for kind, unfetched in chain.from_iterable(restore.unfetched.items() for restore in restores):
            pool = sizes.pools[kind]
            while unfetched:
                if fetching + pool.batch_bytes > sizes.fetch_bytes or saving >= sizes.backlog_bytes:
                    return fetches
                loads = [_take_loads(row, restores, kind, pool.batch) for row in self._rows]
                fetches.append((kind, loads))
                fetching += pool.batch_bytes
                saving += pool.batch_bytes * self._batches_forced_by(kind, loads)
        return fetches

    def _batches_forced_by(self, kind: EntryKind, loads: _Loads) -> int:
        """About one for the pages that a fetch will overwrite, and one if its own entries are not saved yet."""
        entries = {load.entry for _, load in chain(*loads)}
        unsaved = [row.unsaved[kind] for row in self._rows]
        return any(unsaved) + any(entries & each.keys() for each in unsaved)

    def _start_fetches(self, fetches: list[tuple[EntryKind, _Loads]]) -> list[HostCopy]:
        orders: list[HostCopy] = []
        for kind, loads in fetches:
            ticket = next(self._tickets)
            self._fetches.append(_Copy(ticket, kind, loads))
            sources = [[load.entry.index for _, load in batch] for batch in loads]
            orders.append(FetchFromHost(ticket, kind, self._padded(kind, sources)))
        return orders

    def _urgent(self, kind: EntryKind, restores: Collection[Restore]) -> list[list[HostEntry]]:
        """For each row, the entries that this step or a fetch that has started may overwrite."""
        urgent = []
        for row in self._rows:
            untouched = chain.from_iterable(restore.untouched(kind) for restore in restores if restore.row is row.row)
            urgent.append(row.urgent(kind, untouched))
        return urgent

    def _save_urgent(
        self, kind: EntryKind, restores: Collection[Restore], sources: set[HostEntry], lost: list[HostEntry]
    ) -> list[HostCopy]:
        """Saves what is about to be overwritten or fetched. What finds no room is added to `lost`."""
        pool = self._sizes.pools[kind]
        queues = []
        for row, urgent in zip(self._rows, self._urgent(kind, restores), strict=True):
            fetched = [entry for entry in row.unsaved[kind] if entry in sources] if sources else []
            queues.append(list(dict.fromkeys(fetched + urgent)))

        orders: list[HostCopy] = []
        while any(queues) and self._bytes(self._saves) + pool.batch_bytes <= self._sizes.save_bytes:
            orders.append(self._save(kind, [queue[: pool.batch] for queue in queues]))
            queues = [queue[pool.batch :] for queue in queues]
        for row, queue in zip(self._rows, queues, strict=True):
            lost += [entry for entry in queue if row.unsaved[kind].pop(entry, None) is not None]
        return orders

    def _save_more(self, kind: EntryKind) -> list[HostCopy]:
        """Saves what could still wait, but never so much that a request would have to."""
        pool = self._sizes.pools[kind]
        orders: list[HostCopy] = []
        while any(row.unsaved[kind] for row in self._rows):
            if self._saves and self._bytes(self._saves) + pool.batch_bytes > self._sizes.backlog_bytes // 2:
                break
            orders.append(self._save(kind, [[] for _ in self._rows]))
        return orders

    def _save(self, kind: EntryKind, batches: list[list[HostEntry]]) -> SaveToHost:
        """Saves these of each row, and fills the rest of its batch with others that will have to be saved."""
        size = self._sizes.pools[kind].batch
        chosen = []
        for row, batch in zip(self._rows, batches, strict=True):
            unsaved = row.unsaved[kind]
            indices = {entry: unsaved.pop(entry) for entry in batch if entry in unsaved}
            if kind == "page" and len(indices) + len(unsaved) < size:
                row.save_ahead(size - len(indices) - len(unsaved), among=2 * size)
            indices |= {entry: unsaved.pop(entry) for entry in list(islice(unsaved, size - len(indices)))}
            chosen.append(indices)

        # Only now, since an entry that was made for one row may have displaced another row's.
        chosen = [{entry: index for entry, index in each.items() if not entry.is_dropped} for each in chosen]
        ticket = next(self._tickets)
        self._saves.append(_Copy(ticket, kind, []))
        device_indices = self._padded(kind, [list(each.values()) for each in chosen])
        host_indices = self._padded(kind, [[entry.index for entry in each] for each in chosen])
        return SaveToHost(ticket, kind, device_indices, host_indices)

    def _padded(self, kind: EntryKind, rows: list[list[int]]) -> np.ndarray:
        """int32 [rows, batch]"""
        padded = np.full((len(rows), self._sizes.pools[kind].batch), NO_ENTRY, np.int32)
        for padded_row, row in zip(padded, rows, strict=True):
            padded_row[: len(row)] = row
        return padded

    def _bytes(self, copies: deque[_Copy]) -> int:
        return sum(self._sizes.pools[copy.kind].batch_bytes for copy in copies)


def _take_loads(row: RowSaves, restores: Collection[Restore], kind: EntryKind, size: int) -> list[tuple[Restore, Load]]:
    """Takes a row's next batch from its restores."""
    batch: list[tuple[Restore, Load]] = []
    for restore in restores:
        unfetched = restore.unfetched[kind]
        while restore.row is row.row and unfetched and len(batch) < size:
            batch.append((restore, unfetched.popleft()))
    return batch
