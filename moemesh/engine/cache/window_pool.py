"""One data row's pages for the windowed layers. A sequence holds only those that its next queries can see."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator

from moemesh.engine.cache.page_pool import Allocation
from moemesh.engine.cache.prefix_cache import RadixNode


def pages_behind(window: int, page_size: int) -> int:
    """How many pages before its own a query can see, which is most for the first query of a page."""
    return -(-(window - 1) // page_size)  # rounded up


class WindowPool:
    """Hands out window pages, and takes them back as their sequences move on.

    A page that is full is *published* in the node of the prefix cache that has the same tokens, and sequences that
    resume there share it. When the last gives it back, it is *idle*, and stays until it is needed or its node goes.

    Args:
        window: the longest of any layer, in tokens.
    """

    def __init__(self, count: int, page_size: int, window: int) -> None:
        self.count = count
        self.on_eviction: Callable[[RadixNode], None] | None = None  # hears of a node before its page makes room
        self._reserved: set[Allocation] = set()  # of sequences that wait for the host cache
        self._page_size = page_size
        self._behind = pages_behind(window, page_size)
        self._free = list(reversed(range(count)))
        self._users = [0] * count  # for each page, the sequences that hold it
        self._node_of: dict[int, RadixNode] = {}  # for each published page
        # The idle pages, least recently used first. Those that a likely resume point needs outlive all the others.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._idle_and_kept: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        """The number of pages that no sequence holds, whether or not they are still published."""
        return len(self._free) + len(self._idle) + len(self._idle_and_kept)

    @property
    def free(self) -> Collection[int]:
        return self._free

    def lacking(self, path: list[RadixNode], position: int) -> Iterator[int]:
        """Yields the index of each page that a query at `position` sees, and that a path, perhaps shorter, lacks."""
        for index in reversed(self._seen_from(position)):
            if index >= len(path) or path[index].window_page is None:
                yield index

    def can_resume(self, path: list[RadixNode], position: int) -> bool:
        """Whether a cached prefix still has the window pages that a query at `position` sees."""
        return all(path[index].window_page is not None for index in reversed(self._seen_from(position)))

    def pages_to_start(self, path: list[RadixNode], position: int, length: int) -> int:
        """How many available pages a sequence needs, to resume a prefix at `position` and run on to `length`."""
        seen = self._seen_from(position)
        shared_with_running = sum(self._users[page] > 0 for page in _published(path, seen))
        all_at_once = self._pages_for(length) - seen.start - shared_with_running
        return min(all_at_once, self._behind + 1)  # with that many it can go on page by page

    def resume(self, allocation: Allocation, position: int) -> None:
        """Starts an allocation with the cached pages that a query at `position` sees."""
        seen = self._seen_from(position)
        allocation.window_start = seen.start
        allocation.window_pages += [0] * seen.start
        for page in _published(allocation.path, seen):
            self._leave_idle(page)
            self._users[page] += 1
            allocation.window_pages.append(page)

    def reserve(self, allocation: Allocation, position: int) -> None:
        """As `resume`, with a blank page in the place of each that is `lacking`."""
        lacking = sorted(self.lacking(allocation.path, position))
        self.resume(allocation, position)
        for index in lacking:
            allocation.window_pages.insert(index, self._take())
        self._reserved.add(allocation)

    def end_reservation(self, allocation: Allocation) -> None:
        self._reserved.remove(allocation)
        self.release(allocation)

    def reach(self, allocation: Allocation) -> int:
        """The length up to which an allocation could be extended now."""
        return (len(allocation.window_pages) + self.available) * self._page_size

    def extend(self, allocation: Allocation, length: int) -> None:
        """Gives an allocation the pages that it lacks for `length` tokens, which must be within its `reach`."""
        for _ in range(len(allocation.window_pages), self._pages_for(length)):
            allocation.window_pages.append(self._take())

    def publish(self, allocation: Allocation, written_pages: int) -> None:
        """Publishes those of an allocation's first pages that it still holds, in the nodes that have none."""
        for index in range(allocation.window_start, min(written_pages, len(allocation.path))):
            node = allocation.path[index]
            if node.window_page is None:
                node.window_page = allocation.window_pages[index]
                self._node_of[node.window_page] = node

    def slide(self, allocation: Allocation, position: int) -> None:
        """Takes back the pages that no query sees from `position` on. Steps run in order, so one in flight is safe."""
        first_seen = self._seen_from(position).start
        self.publish(allocation, first_seen)
        self._take_back(allocation, first_seen)

    def release(self, allocation: Allocation) -> None:
        """Takes back all of an allocation's pages."""
        self._take_back(allocation, len(allocation.window_pages))

    def keep(self, path: list[RadixNode], position: int) -> None:
        """Marks a likely resume point. One page more is kept, as the next prompt often parts a few tokens sooner."""
        seen = self._seen_from(position)
        for node in path[max(seen.start - 1, 0) : seen.stop]:
            node.keeps_window_page = True
            if node.window_page is not None and self._leave_idle(node.window_page):
                self._idle_and_kept[node.window_page] = None

    def forget(self, node: RadixNode) -> None:
        """Takes a node's window page from it. The page is then free, unless a sequence holds it."""
        page = node.window_page
        if page is None:
            return
        node.window_page = None
        del self._node_of[page]
        if self._leave_idle(page):
            self._free.append(page)

    def check_integrity(self, allocations: Collection[Allocation]) -> None:
        """Asserts that each page is accounted for exactly once, and that only published ones are shared or idle."""
        users: Counter[int] = Counter()
        for allocation in (*allocations, *self._reserved):
            users.update(allocation.window_pages[allocation.window_start :])
        idle = [*self._idle, *self._idle_and_kept]
        assert sorted([*self._free, *idle, *users]) == list(range(self.count))
        assert self._users == [users[page] for page in range(self.count)]

        shared = [page for page, count in users.items() if count > 1]
        assert {*idle, *shared} <= self._node_of.keys() <= {*idle, *users}
        assert all(node.window_page == page for page, node in self._node_of.items())

    def _seen_from(self, position: int) -> range:
        """The pages with earlier tokens that the queries in the page of `position` see, as indices in a sequence."""
        first = max(position // self._page_size - self._behind, 0)
        return range(first, self._pages_for(position))

    def _pages_for(self, length: int) -> int:
        return -(-length // self._page_size)  # rounded up

    def _take(self) -> int:
        """Hands out a page. If none is free, an idle one is evicted."""
        if not self._free:
            oldest = self._node_of[next(iter(self._idle or self._idle_and_kept))]
            if self.on_eviction is not None:
                self.on_eviction(oldest)
            self.forget(oldest)
        page = self._free.pop()
        self._users[page] = 1
        return page

    def _take_back(self, allocation: Allocation, stop: int) -> None:
        """Takes back the pages that an allocation holds among its first `stop`."""
        for page in allocation.window_pages[allocation.window_start : stop]:
            allocation.window_start += 1
            self._users[page] -= 1
            if self._users[page]:
                continue
            node = self._node_of.get(page)
            if node is None:
                self._free.append(page)
            elif node.keeps_window_page:
                self._idle_and_kept[page] = None
            else:
                self._idle[page] = None

    def _leave_idle(self, page: int) -> bool:
        """Takes a published page out of the idle ones. Returns whether it was one."""
        self._idle.pop(page, None)
        self._idle_and_kept.pop(page, None)
        return not self._users[page]


def _published(path: list[RadixNode], indices: range) -> list[int]:
    """The window pages of some of a path's nodes."""
    nodes = path[indices.start : indices.stop]
    return [node.window_page for node in nodes if node.window_page is not None]
