"""One data row's pages, and the prefix cache: a tree of the full pages that sequences have written."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Prefix:
    """A full page. Its ancestors hold the tokens before it."""

    parent: "Prefix | None" = None
    key: Hashable = None
    page: int = -1
    users: int = 0
    state: int | None = None  # the request slot that holds the recurrent state as it is after this page
    children: dict[Hashable, "Prefix"] = field(default_factory=dict)


@dataclass(eq=False)
class Lease:
    """The pages of one sequence. The first of them are those of `path`, and the rest are its own."""

    root: Prefix
    space: Hashable  # only sequences of the same space share pages; None shares nothing
    path: list[Prefix]
    pages: list[int]


class PrefixCache:
    """A page that nobody uses stays in the tree until another is needed, so it counts as available."""

    def __init__(self, count: int, page_size: int, state_slots: range) -> None:
        self.count = count
        self.page_size = page_size
        self._state_slots = state_slots
        self._free = list(reversed(range(count)))
        self._free_states = list(state_slots)
        self._root = Prefix()
        # Both least recently used first. A lease lets go of children before parents, so the first is a leaf.
        self.idle: OrderedDict[Prefix, None] = OrderedDict()
        self._with_state: OrderedDict[Prefix, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self.idle)

    def find(self, space: Hashable, tokens: list[int]) -> list[Prefix]:
        """The pages that these tokens start with."""
        path = []
        prefix = self._root
        for key in self._keys(space, tokens, 0, len(tokens)):
            if key not in prefix.children:
                break
            path.append(prefix := prefix.children[key])
        return path

    def lease(self, space: Hashable, path: list[Prefix]) -> Lease:
        for prefix in path:
            self._use(prefix)
        return Lease(self._root, space, path, [prefix.page for prefix in path])

    def extend(self, lease: Lease, count: int) -> None:
        for _ in range(count):
            if not self._free:
                self._evict()
            lease.pages.append(self._free.pop())

    def publish(self, lease: Lease, tokens: list[int], written: int, *, is_ending: bool = False) -> None:
        """Offers others the full pages of the first `written` tokens.

        Another sequence may have written the same page meanwhile. The devices go on reading ours, so only a lease
        that is ending can swap it for theirs.
        """
        for key in self._keys(lease.space, tokens, len(lease.path), min(written, len(tokens))):
            parent = lease.path[-1] if lease.path else lease.root
            index = len(lease.path)
            if key not in parent.children:
                parent.children[key] = Prefix(parent, key, lease.pages[index])
            elif is_ending:
                self._free.append(lease.pages[index])
            else:
                return
            lease.path.append(self._use(parent.children[key]))

    def release(self, lease: Lease) -> None:
        self._free += reversed(lease.pages[len(lease.path) :])
        for prefix in reversed(lease.path):
            prefix.users -= 1
            if not prefix.users:
                self.idle[prefix] = None

    def state_slot(self, prefix: Prefix) -> int:
        """The request slot of a prefix's recurrent state. If it has none, it may take the least recently used."""
        if prefix.state is None:
            if not self._free_states:
                self._drop_state(next(iter(self._with_state)))
            prefix.state = self._free_states.pop()
        self._with_state[prefix] = None
        self._with_state.move_to_end(prefix)
        return prefix.state

    def flush(self) -> None:
        """Nothing that is cached now, or that a present lease publishes, will be found again."""
        self._root = Prefix()
        while self.idle:
            self._evict()

    def check_integrity(self, leases: Iterable[Lease]) -> None:
        leases = list(leases)
        used = [prefix for lease in leases for prefix in lease.path]
        own = [page for lease in leases for page in lease.pages[len(lease.path) :]]
        assert sorted(self._free + own + [prefix.page for prefix in (*set(used), *self.idle)]) == [*range(self.count)]
        assert all(prefix.users == used.count(prefix) for prefix in (*used, *self.idle))
        states = [prefix.state for prefix in self._with_state if prefix.state is not None]
        assert sorted(self._free_states + states) == list(self._state_slots)

    def _keys(self, space: Hashable, tokens: list[int], first_page: int, stop: int) -> Iterator[Hashable]:
        size = self.page_size
        starts = () if space is None else range(first_page * size, stop - size + 1, size)
        return ((space, *tokens[start : start + size]) for start in starts)

    def _use(self, prefix: Prefix) -> Prefix:
        self.idle.pop(prefix, None)
        prefix.users += 1
        return prefix

    def _evict(self) -> None:
        prefix, _ = self.idle.popitem(last=False)
        assert prefix.parent is not None and not prefix.children
        del prefix.parent.children[prefix.key]
        self._drop_state(prefix)
        self._free.append(prefix.page)

    def _drop_state(self, prefix: Prefix) -> None:
        if prefix.state is not None:
            self._free_states.append(prefix.state)
            del self._with_state[prefix]
            prefix.state = None
