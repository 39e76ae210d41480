"""The prefix cache: a radix tree of the full pages that one data row's sequences have written."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class RadixNode:
    """One full page. Its ancestors hold the tokens before it."""

    parent: "RadixNode | None" = None
    key: Hashable = None  # its namespace and its tokens
    page: int = -1
    users: int = 0  # running sequences that read it
    state_slot: int | None = None  # the request slot that holds the recurrent state as it is after this page
    children: dict[Hashable, "RadixNode"] = field(default_factory=dict)


class PrefixCache:
    """A node that nobody uses is *idle*. It stays in the tree until its page is needed.

    Only sequences of the same *namespace* share pages, and those whose namespace is None share nothing.

    Args:
        state_slots: the request slots that are set aside for the recurrent states of cached prefixes.
    """

    def __init__(self, page_size: int, state_slots: range) -> None:
        self.root = RadixNode()
        self._page_size = page_size
        self._state_slots = state_slots
        self._free_state_slots = list(state_slots)
        # Both have the least recently used first. Children are released before parents, so the first idle is a leaf.
        self.idle: OrderedDict[RadixNode, None] = OrderedDict()
        self._with_state: OrderedDict[RadixNode, None] = OrderedDict()

    def match(self, namespace: Hashable, tokens: list[int]) -> list[RadixNode]:
        """The path of cached pages that these tokens start with."""
        path = []
        node = self.root
        for key in self.page_keys(namespace, tokens, 0, len(tokens)):
            if key not in node.children:
                break
            node = node.children[key]
            path.append(node)
        return path

    def page_keys(self, namespace: Hashable, tokens: list[int], first_page: int, stop: int) -> Iterator[Hashable]:
        """Yields the key of each full page of `tokens[:stop]`, from `first_page` on."""
        if namespace is None:
            return
        size = self._page_size
        for start in range(first_page * size, stop - size + 1, size):
            yield (namespace, *tokens[start : start + size])

    def acquire(self, node: RadixNode) -> None:
        """Counts one more user of a node, which keeps it from being evicted."""
        self.idle.pop(node, None)
        node.users += 1

    def release(self, path: list[RadixNode]) -> None:
        """Counts one user fewer for each node of a path."""
        for node in reversed(path):
            node.users -= 1
            if not node.users:
                self.idle[node] = None

    def evict(self) -> int:
        """Removes the idle node that was used least recently, and returns its page."""
        node, _ = self.idle.popitem(last=False)
        assert node.parent is not None and not node.children
        del node.parent.children[node.key]
        self._drop_state(node)
        return node.page

    def state_slot(self, node: RadixNode) -> int:
        """The request slot for a node's recurrent state. If it has none, it may take the least recently used."""
        if node.state_slot is None:
            if not self._free_state_slots:
                oldest = next(iter(self._with_state))
                self._drop_state(oldest)
            node.state_slot = self._free_state_slots.pop()
        self._with_state[node] = None
        self._with_state.move_to_end(node)
        return node.state_slot

    def start_new_tree(self) -> None:
        """Makes every present node unreachable by `match`. Those in use stay valid for their users."""
        self.root = RadixNode()

    def check_integrity(self, used: list[RadixNode]) -> None:
        """Asserts that users and state slots add up. `used` has each node once for each of its users."""
        assert all(node.users == used.count(node) for node in (*used, *self.idle))
        taken = [node.state_slot for node in self._with_state if node.state_slot is not None]
        assert sorted(self._free_state_slots + taken) == list(self._state_slots)

    def _drop_state(self, node: RadixNode) -> None:
        if node.state_slot is not None:
            self._free_state_slots.append(node.state_slot)
            del self._with_state[node]
            node.state_slot = None
