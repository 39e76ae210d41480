"""How much further a waiting sequence could resume with what the host has, and which entries that takes."""

from dataclasses import dataclass

from moemesh.engine.cache.host_pool import HostEntry, HostPool
from moemesh.engine.cache.prefix_cache import PrefixId, RadixNode, page_key
from moemesh.engine.hosts.host_copies import EntryKind
from moemesh.engine.scheduling.data_row import DataRow
from moemesh.engine.scheduling.resuming import PrefixMatch
from moemesh.engine.scheduling.sequences import Sequence

type HostPools = dict[EntryKind, HostPool]  # of one group of data rows


@dataclass(frozen=True)
class HostMatch:
    """It holds only until the row or the host's pools change."""

    path: list[RadixNode]  # the full pages that the row has
    tokens: range  # those that need not run, thanks to the host
    pages: list[HostEntry]  # which follow `path`
    windows: dict[int, HostEntry]  # by their index in the sequence
    state: HostEntry | None
    ends_in_partial_page: bool = False

    @property
    def entries(self) -> list[HostEntry]:
        return [*self.pages, *self.windows.values(), *([self.state] if self.state else [])]


class HostLookup:
    """Looks up one sequence, for any number of rows. The rules are those of `ResumePoints`, over both tiers."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._prefixes: dict[int, PrefixId] = {}  # by the index of their last page, so that no row hashes it again

    def find(self, row: DataRow, pools: HostPools, match: PrefixMatch) -> HostMatch | None:
        """Returns None if the host adds nothing to what the row has, which is `match`."""
        sequence = self._sequence
        if sequence.cache_namespace is None or not any(pool.entries for pool in pools.values()):
            return None
        size = row.pages.page_size
        path = match.path[:-1] if match.ends_in_partial_page else match.path
        pages = self._pages_after(row, path, pools["page"])
        matched = (len(path) + len(pages)) * size
        most = sequence.length - 1  # its last token always runs

        if pools.keys() == {"page"}:
            tokens = range(match.cached_tokens, min(matched, most))
            return HostMatch(path, tokens, pages, {}, None) if tokens else None

        if "state" in pools and matched:
            last_full = pages[-1].prefix if pages else path[-1].prefix
            for position in range(min(matched + size - 1, most), max(matched, match.cached_tokens), -1):
                key = page_key(sequence.cache_namespace, sequence.tokens[matched:position])
                partial = pools["page"].entries.get(last_full.then(key))
                found = partial and _resume(row, pools, path, [*pages, partial], match.cached_tokens, position)
                if found:
                    return found

        for position in range(min(matched, most // size * size), match.cached_tokens, -size):
            found = _resume(row, pools, path, pages, match.cached_tokens, position)
            if found:
                return found
        return None

    def _pages_after(self, row: DataRow, path: list[RadixNode], pool: HostPool) -> list[HostEntry]:
        """The host's full pages that continue a path."""
        sequence = self._sequence
        size = row.pages.page_size
        prefix = (path[-1] if path else row.pages.prefix_cache.root).prefix
        pages = []
        for index in range(len(path), len(sequence.tokens) // size):
            if index not in self._prefixes:
                tokens = sequence.tokens[index * size : (index + 1) * size]
                self._prefixes[index] = prefix.then(page_key(sequence.cache_namespace, tokens))
            prefix = self._prefixes[index]
            if prefix not in pool.entries:
                break
            pages.append(pool.entries[prefix])
        return pages


def _resume(
    row: DataRow, pools: HostPools, path: list[RadixNode], pages: list[HostEntry], cached: int, position: int
) -> HostMatch | None:
    """What resuming at `position` takes from the host. None if a state or a window page is in neither tier."""

    def on_host(kind: EntryKind, index: int) -> HostEntry | None:
        prefix = path[index].prefix if index < len(path) else pages[index - len(path)].prefix
        return pools[kind].entries.get(prefix)

    size = row.pages.page_size
    last = (position - 1) // size
    state = None
    if "state" in pools and (last >= len(path) or path[last].state_slot is None):
        state = on_host("state", last)
        if state is None:
            return None

    windows = {}
    for index in () if row.windows is None else row.windows.lacking(path, position):
        entry = on_host("window", index)
        if entry is None:
            return None
        windows[index] = entry

    needed_pages = pages[: max(last + 1 - len(path), 0)]
    return HostMatch(path, range(cached, position), needed_pages, windows, state, position % size > 0)
