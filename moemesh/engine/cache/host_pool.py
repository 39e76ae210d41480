"""Which entries of evicted prefixes the host has, and at which index of its arrays."""

from collections import OrderedDict
from dataclasses import dataclass

from moemesh.engine.cache.prefix_cache import PrefixId
from moemesh.engine.hosts.host_copies import EntryKind


@dataclass(eq=False, slots=True)
class HostEntry:
    """A prefix's last page, or its last window page, or the recurrent state at its end."""

    kind: EntryKind
    prefix: PrefixId
    index: int
    readers: int = 0  # restores that need it
    is_dropped: bool = False  # if so, its index is another's


class HostPool:
    """The entries of one kind. When it is full, the least recently used that nobody reads makes room."""

    def __init__(self, kind: EntryKind, count: int) -> None:
        self.kind = kind
        self.count = count
        self.entries: dict[PrefixId, HostEntry] = {}
        self._unread: OrderedDict[HostEntry, None] = OrderedDict()  # least recently used first
        self._free: list[int] = []  # with all from `len(entries) + len(_free)` on, which have never been used

    def add(self, prefix: PrefixId) -> HostEntry | None:
        """Makes an entry, which the caller must fill. Returns None if there is one already, or all are being read."""
        if prefix in self.entries:
            self._touch(self.entries[prefix])
            return None
        if len(self.entries) == self.count:
            if not self._unread:
                return None
            self.drop(next(iter(self._unread)))

        index = self._free.pop() if self._free else len(self.entries)
        entry = HostEntry(self.kind, prefix, index)
        self.entries[prefix] = entry
        self._unread[entry] = None
        return entry

    def acquire(self, entry: HostEntry) -> None:
        """Counts one more reader of an entry, which keeps its index from being reused."""
        self._unread.pop(entry, None)
        entry.readers += 1

    def release(self, entry: HostEntry) -> None:
        entry.readers -= 1
        if not entry.readers:
            self._unread[entry] = None

    def drop(self, entry: HostEntry) -> None:
        """Forgets an entry that nobody reads."""
        del self._unread[entry]
        del self.entries[entry.prefix]
        self._free.append(entry.index)
        entry.is_dropped = True

    def clear(self) -> None:
        """Forgets every entry. Nobody may be reading any."""
        assert len(self._unread) == len(self.entries)
        self.entries = {}
        self._unread.clear()
        self._free.clear()

    def check_integrity(self, read: list[HostEntry]) -> None:
        """Asserts that indices and readers add up. `read` has each entry once for each of its readers."""
        entries = self.entries.values()
        indices = sorted(self._free + [entry.index for entry in entries])
        assert indices == list(range(len(indices))) and len(indices) <= self.count
        assert set(read) <= set(entries)
        assert all(entry.readers == read.count(entry) for entry in entries)
        assert self._unread.keys() == {entry for entry in entries if not entry.readers}

    def _touch(self, entry: HostEntry) -> None:
        if not entry.readers:
            self._unread.move_to_end(entry)
