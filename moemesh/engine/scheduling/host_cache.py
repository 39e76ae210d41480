"""The host cache as the scheduler sees it: what the data rows evict goes there, and comes back for a sequence."""

from collections import Counter
from collections.abc import Callable, Iterator

from moemesh.engine.cache.host_pool import HostEntry, HostPool
from moemesh.engine.cache.host_sizes import HostCacheSizes
from moemesh.engine.hosts.host_copies import HostCopy
from moemesh.engine.scheduling.data_row import DataRow
from moemesh.engine.scheduling.host_match import HostMatch, HostPools
from moemesh.engine.scheduling.host_saves import RowSaves
from moemesh.engine.scheduling.host_transfers import HostTransfers
from moemesh.engine.scheduling.restore import Restore
from moemesh.engine.scheduling.sequences import Sequence


class HostCache[S: Sequence]:
    """It only keeps the books, and makes orders. A sequence stays in the queue while its prefix comes back.

    Args:
        groups: for each row, the number of the pools that it uses.
        is_done: as in `HostTransfers`.
    """

    def __init__(
        self, sizes: HostCacheSizes, rows: list[DataRow[S]], groups: list[int], is_done: Callable[[int], bool]
    ) -> None:
        self.groups: list[HostPools] = [
            {kind: HostPool(kind, size.entries) for kind, size in sizes.pools.items()} for _ in set(groups)
        ]
        self.pools_of = {row: self.groups[group] for row, group in zip(rows, groups, strict=True)}
        self.restoring: Counter[DataRow[S]] = Counter()  # the sequences for which each row keeps room
        self._saves = [RowSaves(row, self.pools_of[row]) for row in rows]
        self._transfers = HostTransfers(sizes, self._saves, is_done)
        self._restores: dict[S, Restore[S]] = {}  # oldest first
        self._followers: dict[S, Restore[S]] = {}  # those that need what another's restore brings
        self._restored: dict[S, tuple[DataRow[S], range]] = {}  # the tokens that came back for one yet to start
        self._writes: list[HostCopy] = []

    @property
    def is_backed_up(self) -> bool:
        """Whether no sequence may start, or begin a restore, until more has been saved."""
        return self._transfers.is_backed_up(self._restores.values())

    def keeps_waiting(self, sequence: S) -> bool:
        """Whether a sequence's prefix is on its way."""
        followed = self._followers.get(sequence)
        if followed is not None and followed.is_over:
            del self._followers[sequence]
        return sequence in self._restores or sequence in self._followers

    def begin_step(self) -> None:
        self._writes = self._transfers.write_fetched()

    def end_step(self) -> list[HostCopy]:
        """The orders that must precede the step that has been scheduled, and its copies between request slots."""
        copies, lost = self._transfers.start_copies(self._restores.values())
        if lost:
            self._drop(lost)
        return self._writes + copies

    def restore(self, sequence: S, row: DataRow[S], found: HostMatch) -> None:
        """Starts bringing a prefix to a row that has room for its sequence, unless some of it is coming already."""
        in_row = [restore for restore in self._restores.values() if restore.row is row]
        first = found.entries[0]
        followed = next((restore for restore in in_row if first in restore.entries), None) if first.readers else None
        if followed is not None:
            self._followers[sequence] = followed
            return
        earlier = {*row.running, *(restore.sequence for restore in in_row)}
        self._restores[sequence] = Restore(sequence, row, self.pools_of[row], found, earlier)
        self.restoring[row] += 1

    def finish_restores(self, row: DataRow[S]) -> Iterator[Restore[S]]:
        """Yields each restore that is complete, just after its prefix has joined the row's cache and freed its room."""
        for restore in [restore for restore in self._restores.values() if restore.row is row and not restore.unwritten]:
            self._unlist(restore)
            restore.finish()
            self._restored[restore.sequence] = row, restore.tokens
            yield restore

    def give_way(self, row: DataRow[S], running: S) -> S | None:
        """Gives up the row's least urgent restore, if that comes after a running sequence. Returns whose it was."""
        in_row = [restore for restore in reversed(self._restores.values()) if restore.row is row]
        restore = max(in_row, key=lambda restore: restore.sequence.priority, default=None)
        if restore is None or not restore.comes_after(running):
            return None
        self._cancel(restore)
        return restore.sequence

    def take_restored_tokens(self, sequence: S, row: DataRow[S], cached_tokens: int) -> int:
        """How many of a starting sequence's cached tokens came back from the host for it."""
        restored_in, tokens = self._restored.pop(sequence, (None, range(0)))
        return len(range(tokens.start, min(tokens.stop, cached_tokens))) if restored_in is row else 0

    def remove(self, sequence: S) -> None:
        self._followers.pop(sequence, None)
        self._restored.pop(sequence, None)
        if sequence in self._restores:
            self._cancel(self._restores[sequence])

    def flush(self) -> None:
        """Forgets every entry, and all that is on its way in either direction. It must precede the rows' flush."""
        for restore in list(self._restores.values()):
            self._cancel(restore)
        self._restored.clear()
        for saves in self._saves:
            saves.clear()
        for pools in self.groups:
            for pool in pools.values():
                pool.clear()

    def check_integrity(self) -> None:
        """Asserts that each entry's readers are the restores."""
        restores = self._restores.values()
        assert +self.restoring == Counter(restore.row for restore in restores)
        for pools in self.groups:
            read = [entry for restore in restores if self.pools_of[restore.row] is pools for entry in restore.entries]
            for kind, pool in pools.items():
                pool.check_integrity([entry for entry in read if entry.kind == kind])

    def _drop(self, lost: list[HostEntry]) -> None:
        """Forgets entries that were never filled, with the restores that counted on them."""
        unfilled = {entry for entry in lost if not entry.is_dropped}
        for restore in list(self._restores.values()):
            if not unfilled.isdisjoint(restore.entries):
                self._cancel(restore)
        for pools in self.groups:
            for entry in lost:
                if pools[entry.kind].entries.get(entry.prefix) is entry:
                    pools[entry.kind].drop(entry)

    def _cancel(self, restore: Restore[S]) -> None:
        self._unlist(restore)
        restore.release()

    def _unlist(self, restore: Restore[S]) -> None:
        del self._restores[restore.sequence]
        self.restoring[restore.row] -= 1
