"""One data row's pages of the KV cache. Each is free, or owned by one sequence, or held by the prefix cache."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field

from moemesh.engine.cache.prefix_cache import PrefixCache, RadixNode, page_key


@dataclass(eq=False)
class Allocation:
    """The pages of one sequence. The first of them are the shared ones of `path`, and the rest are its own."""

    root: RadixNode  # of the tree as it was when the sequence started, so that a flush also hides its later pages
    namespace: Hashable
    path: list[RadixNode]
    pages: list[int]
    # `WindowPool` keeps these. The list is indexed like `pages`, but the sequence holds only those from the start on.
    window_pages: list[int] = field(default_factory=list)
    window_start: int = 0

    @property
    def own_pages(self) -> list[int]:
        return self.pages[len(self.path) :]


class PagePool:
    """Hands out page numbers. When none is free, it evicts an idle one from the prefix cache."""

    def __init__(self, count: int, page_size: int, on_removal: Callable[[RadixNode], None]) -> None:
        self.count = count
        self.page_size = page_size
        self.prefix_cache = PrefixCache(page_size, on_removal)
        self.on_eviction: Callable[[RadixNode], None] | None = None  # hears of a node before it makes room
        self.reserved: set[Allocation] = set()  # of sequences that wait for the host cache
        self._free = list(reversed(range(count)))

    @property
    def free(self) -> Collection[int]:
        return self._free

    @property
    def available(self) -> int:
        """The number of pages that no sequence uses, whether or not they still hold a prefix."""
        return len(self._free) + len(self.prefix_cache.idle)

    def allocate(self, namespace: Hashable, path: list[RadixNode]) -> Allocation:
        """Starts a sequence's allocation with the cached pages that it matched."""
        for node in path:
            self.prefix_cache.acquire(node)
        pages = [node.page for node in path]
        return Allocation(self.prefix_cache.root, namespace, path, pages)

    def extend(self, allocation: Allocation, count: int) -> None:
        """Adds pages to an allocation. That many must be `available`."""
        for _ in range(count):
            page = self._free.pop() if self._free else self._evict()
            allocation.pages.append(page)

    def publish(self, allocation: Allocation, tokens: list[int], written: int, *, is_ending: bool = False) -> None:
        """Puts the full pages of the first `written` tokens in the prefix cache, for other sequences to share.

        Another sequence may have published the same tokens meanwhile. The devices go on reading our page, so only an
        allocation that is ending can swap it for theirs.
        """
        path = allocation.path
        stop = min(written, len(tokens))
        for key in self.prefix_cache.page_keys(allocation.namespace, tokens, len(path), stop):
            parent = path[-1] if path else allocation.root
            page = allocation.pages[len(path)]
            if key not in parent.children:
                parent.children[key] = RadixNode(parent, key, page)
            elif is_ending:
                self._free.append(page)
            else:
                return
            node = parent.children[key]
            self.prefix_cache.acquire(node)
            path.append(node)

    def publish_partial_page(self, allocation: Allocation, tokens: list[int], written: int) -> RadixNode | None:
        """Adds the tokens after an ending allocation's path to the prefix cache, as a node that it returns.

        Returns None if their page is not the allocation's own, or if the cache has them already.
        """
        path = allocation.path
        key = page_key(allocation.namespace, tokens[len(path) * self.page_size : written])
        if len(path) != written // self.page_size or key in path[-1].children:
            return None
        node = RadixNode(path[-1], key, allocation.pages[len(path)])
        path[-1].children[key] = node
        self.prefix_cache.acquire(node)
        path.append(node)
        return node

    def replace_partial_page(self, allocation: Allocation, tokens: list[int], written: int) -> None:
        """As `publish_partial_page`, but any node that has the same tokens makes way."""
        key = page_key(allocation.namespace, tokens[len(allocation.path) * self.page_size : written])
        old = allocation.path[-1].children.get(key)
        if old is not None:
            del self.prefix_cache.idle[old]
            self.prefix_cache.remove(old)
            self._free.append(old.page)
        self.publish_partial_page(allocation, tokens, written)

    def own_partial_page(self, allocation: Allocation) -> None:
        """Takes the partial page that ends an allocation's path out of the prefix cache, to go on writing in it."""
        self.prefix_cache.remove(allocation.path.pop())

    def release(self, allocation: Allocation) -> None:
        """Frees an allocation's own pages. Its published ones stay cached."""
        self._free += reversed(allocation.own_pages)
        self.prefix_cache.release(allocation.path)

    def flush(self) -> None:
        """Empties the prefix cache. What running sequences publish later will not be found either."""
        self.prefix_cache.start_new_tree()
        while self.prefix_cache.idle:
            self._free.append(self.prefix_cache.evict())

    def check_integrity(self, allocations: Collection[Allocation]) -> None:
        """Asserts that each page is accounted for exactly once."""
        used_nodes = []
        own_pages = []
        for allocation in (*allocations, *self.reserved):
            used_nodes += allocation.path
            own_pages += allocation.own_pages
        cached_pages = [node.page for node in (*set(used_nodes), *self.prefix_cache.idle)]
        assert sorted(self._free + own_pages + cached_pages) == list(range(self.count))
        self.prefix_cache.check_integrity(used_nodes)

    def _evict(self) -> int:
        if self.on_eviction is not None:
            self.on_eviction(next(iter(self.prefix_cache.idle)))
        return self.prefix_cache.evict()
