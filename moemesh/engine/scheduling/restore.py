"""The return of one sequence's prefix from the host, into pages that are set aside for it."""

from collections import deque
from typing import NamedTuple

from moemesh.engine.cache.host_pool import HostEntry
from moemesh.engine.hosts.host_copies import EntryKind
from moemesh.engine.scheduling.data_row import DataRow
from moemesh.engine.scheduling.host_match import HostMatch, HostPools
from moemesh.engine.scheduling.sequences import Sequence


class Load(NamedTuple):
    entry: HostEntry
    target: int  # a page, a window page or a request slot


class Restore[S: Sequence]:
    """It holds the pages for all the sequence's tokens, so those that go ahead of it cannot take its room.

    It also holds what it builds on, in the row and on the host. The row must have room for the sequence.

    Args:
        earlier: the sequences that got their room in the row before it.
    """

    def __init__(self, sequence: S, row: DataRow[S], pools: HostPools, found: HostMatch, earlier: set[S]) -> None:
        self.sequence = sequence
        self.row = row
        self.tokens = found.tokens
        self.entries = found.entries
        self.unwritten = len(self.entries)
        self.is_over = False
        self._earlier = earlier
        self._pools = pools
        self._found = found
        for entry in self.entries:  # first, since what the row evicts for it displaces other entries
            pools[entry.kind].acquire(entry)

        path = found.path
        position = found.tokens.stop
        allocation = row.pages.allocate(sequence.cache_namespace, list(path))
        self._allocation = allocation
        row.pages.reserved.add(allocation)
        if row.windows is not None:
            row.windows.reserve(allocation, position)
        row.pages.extend(allocation, -(-sequence.length // row.pages.page_size) - len(path))

        self._state_slot = None if found.state is None else row.request_slots.reserve()
        self.unfetched: dict[EntryKind, deque[Load]] = {kind: deque() for kind in pools}
        loads = [*map(Load, found.pages, allocation.own_pages)]
        loads += [Load(entry, allocation.window_pages[index]) for index, entry in found.windows.items()]
        if found.state is not None and self._state_slot is not None:
            loads.append(Load(found.state, self._state_slot))
        for load in loads:
            self.unfetched[load.entry.kind].append(load)

    def comes_after(self, running: S) -> bool:
        """Whether it is less urgent than a running sequence, or as urgent and newer."""
        if self.sequence.priority == running.priority:
            return running in self._earlier
        return self.sequence.priority > running.priority

    def untouched(self, kind: EntryKind) -> list[int]:
        """Those of its pages or slots of one kind that no order so far will write."""
        targets = [load.target for load in self.unfetched[kind]]
        return targets + self._allocation.own_pages[len(self._found.pages) :] if kind == "page" else targets

    def finish(self) -> None:
        """Puts the prefix in the row's cache, as the one used last. All its entries must have been written."""
        row = self.row
        found = self._found
        allocation = self._allocation
        tokens = self.sequence.tokens
        position = found.tokens.stop
        full_pages = len(found.path) + len(found.pages) - found.ends_in_partial_page
        row.pages.publish(allocation, tokens, full_pages * row.pages.page_size, is_ending=True)
        if found.ends_in_partial_page:
            row.pages.replace_partial_page(allocation, tokens, position)

        last = (position - 1) // row.pages.page_size
        if self._state_slot is not None:
            end = allocation.path[last]
            row.request_slots.end_reservation(self._state_slot, end if end.state_slot is None else None)
            self._state_slot = None
        if row.windows is not None:
            row.windows.publish(allocation, last + 1)
            row.windows.keep(allocation.path, position)
        self.release()

    def take_back_its_turn(self) -> None:
        """Once its sequence has started, makes that older than those that went ahead of it."""
        running = self.row.running
        for other in list(running):
            if other is not self.sequence and other not in self._earlier:
                running[other] = running.pop(other)

    def release(self) -> None:
        """Lets go of everything. Fetches that are under way will write nothing."""
        row = self.row
        self.is_over = True
        if self._state_slot is not None:
            row.request_slots.end_reservation(self._state_slot, None)
        if row.windows is not None:
            row.windows.end_reservation(self._allocation)
        row.pages.reserved.remove(self._allocation)
        row.pages.release(self._allocation)
        for entry in reversed(self.entries):  # so that a page outlives those after it
            self._pools[entry.kind].release(entry)
