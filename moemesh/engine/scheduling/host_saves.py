"""What one data row has evicted, and the devices have yet to read for the host.

A page is evicted when it is handed out, which for a long prompt is many steps before it is written. So it need only
be saved before that step, and the bytes that must be saved between two steps are those that one step writes.
"""

from collections.abc import Iterable
from itertools import islice

from moemesh.engine.cache.host_pool import HostEntry
from moemesh.engine.cache.prefix_cache import RadixNode
from moemesh.engine.hosts.host_copies import EntryKind
from moemesh.engine.scheduling.data_row import DataRow
from moemesh.engine.scheduling.host_match import HostPools


class RowSaves:
    """Hears of the row's evictions, and gives each an entry on the host at once."""

    def __init__(self, row: DataRow, pools: HostPools) -> None:
        self.row = row
        self.pools = pools
        # For each kind, the page or request slot that still holds each entry. The oldest come first.
        self.unsaved: dict[EntryKind, dict[HostEntry, int]] = {kind: {} for kind in pools}
        row.pages.on_eviction = self._evict_node
        if "state" in pools:
            row.request_slots.on_eviction = self._evict_state
        if row.windows is not None:
            row.windows.on_eviction = self._evict_window_page

    def urgent(self, kind: EntryKind, untouched: Iterable[int]) -> list[HostEntry]:
        """The entries that the step which is being scheduled may overwrite. It leaves `untouched` ones alone."""
        unsaved = self.unsaved[kind]
        for entry in [entry for entry in unsaved if entry.is_dropped]:
            del unsaved[entry]
        if not unsaved:
            return []
        safe = self._not_written(kind, untouched)
        return [entry for entry, index in unsaved.items() if index not in safe]

    def save_ahead(self, count: int, among: int) -> list[HostEntry]:
        """Makes entries for up to `count` of the next pages to be evicted, which will then cost no launch."""
        entries: list[HostEntry] = []
        for node in islice(self.row.pages.prefix_cache.idle, among):
            if len(entries) == count:
                break
            if node.prefix not in self.pools["page"].entries:
                entries += self._add("page", node, node.page)
        return entries

    def clear(self) -> None:
        for unsaved in self.unsaved.values():
            unsaved.clear()

    def _not_written(self, kind: EntryKind, untouched: Iterable[int]) -> set[int]:
        row = self.row
        if kind == "state":
            return {*untouched, *row.request_slots.free} - {copy.target for copy in row.request_slots.copies}
        if kind == "window":
            assert row.windows is not None
            return {*untouched, *row.windows.free}

        safe = {*untouched, *row.pages.free}
        for sequence in row.running.keys() - row.decode_batch.members:
            if sequence.computed_tokens < len(sequence.tokens) - 1:  # in the middle of its prompt
                safe.update(sequence.pages[sequence.computed_tokens // row.pages.page_size + 2 :])
        return safe

    def _evict_node(self, node: RadixNode) -> None:
        self._add("page", node, node.page)
        if node.state_slot is not None:
            self._evict_state(node)
        self._evict_window_page(node)

    def _evict_state(self, node: RadixNode) -> None:
        request_slot = self.row.request_slots.holder_before_step(node)
        if request_slot is None:
            return
        self._add("state", node, request_slot)
        is_partial = len(node.key) <= self.row.pages.page_size
        if is_partial:  # such a page is always restored with its state
            self._add("page", node, node.page)
            self._evict_window_page(node)

    def _evict_window_page(self, node: RadixNode) -> None:
        if node.window_page is not None and node.keeps_window_page:
            self._add("window", node, node.window_page)

    def _add(self, kind: EntryKind, node: RadixNode, index: int) -> list[HostEntry]:
        """Returns the entry, if one is made."""
        prefix = node.prefix
        if prefix.generation != self.row.pages.prefix_cache.root.prefix.generation:
            return []  # its sequence started before a flush
        entry = self.pools[kind].add(prefix)
        if entry is None:
            return []
        self.unsaved[kind][entry] = index
        return [entry]
