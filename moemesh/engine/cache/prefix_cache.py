"""The prefix cache: a radix tree of the full pages that one data row's sequences have written."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

type PageKey = tuple[Hashable, *tuple[int, ...]]  # a namespace, and a page's tokens


class PrefixId(NamedTuple):
    """Names a prefix outside the tree, and alike in every data row."""

    generation: int  # how often the cache had been flushed when the sequence that wrote it started
    namespace: Hashable
    digest: bytes  # of all its tokens

    def then(self, key: PageKey) -> "PrefixId":
        """The prefix that is one page longer."""
        digest = blake2b(self.digest + array("q", key[1:]).tobytes(), digest_size=32).digest()
        return PrefixId(self.generation, key[0], digest)


@dataclass(eq=False, slots=True)
class RadixNode:
    """One page. Its ancestors hold the tokens before it.

    It is full, but for a leaf that has the recurrent state at the end of a reply: such a page is *partial*.
    """

    parent: "RadixNode | None" = None
    key: PageKey = (None,)
    page: int = -1
    users: int = 0  # running sequences that read it
    state_slot: int | None = None  # the request slot that holds the recurrent state as it is after this page
    window_page: int | None = None  # the page of the windowed layers that holds the same tokens
    keeps_window_page: bool = False  # whether a likely resume point needs that
    children: dict[PageKey, "RadixNode"] = field(default_factory=dict)
    known_prefix: PrefixId | None = None  # a root has it from the start, and other nodes once `prefix` is asked for

    @property
    def prefix(self) -> PrefixId:
        """The prefix that ends with this page."""
        unnamed = []
        node = self
        while node.known_prefix is None:
            assert node.parent is not None
            unnamed.append(node)
            node = node.parent
        prefix = node.known_prefix
        for node in reversed(unnamed):
            prefix = prefix.then(node.key)
            node.known_prefix = prefix
        return prefix


class PrefixCache:
    """A node that nobody uses is *idle*. It stays in the tree until its page is needed.

    Only sequences of the same *namespace* share pages, and those whose namespace is None share nothing.

    Args:
        on_removal: is told of each node that leaves the tree.
    """

    def __init__(self, page_size: int, on_removal: Callable[[RadixNode], None]) -> None:
        self.root = _root(generation=0)
        self._page_size = page_size
        self._on_removal = on_removal
        # The least recently used come first. Children are released before parents, so the first idle is a leaf.
        self.idle: OrderedDict[RadixNode, None] = OrderedDict()

    def match(self, namespace: Hashable, tokens: list[int]) -> list[RadixNode]:
        """The path of cached full pages that these tokens start with."""
        path = []
        node = self.root
        for key in self.page_keys(namespace, tokens, 0, len(tokens)):
            if key not in node.children:
                break
            node = node.children[key]
            path.append(node)
        return path

    def partial_pages(
        self, namespace: Hashable, path: list[RadixNode], tokens: list[int]
    ) -> Iterator[tuple[RadixNode, int]]:
        """Yields each partial page after `path` that `tokens` start with, and its length. The longest comes first."""
        if not path:
            return
        for length in range(len(tokens), 0, -1):
            node = path[-1].children.get(page_key(namespace, tokens[:length]))
            if node is not None:
                yield node, length

    def page_keys(self, namespace: Hashable, tokens: list[int], first_page: int, stop: int) -> Iterator[PageKey]:
        """Yields the key of each full page of `tokens[:stop]`, from `first_page` on."""
        if namespace is None:
            return
        size = self._page_size
        for start in range(first_page * size, stop - size + 1, size):
            yield page_key(namespace, tokens[start : start + size])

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
        self.remove(node)
        return node.page

    def remove(self, node: RadixNode) -> None:
        """Takes a leaf out of the tree."""
        assert node.parent is not None and not node.children
        del node.parent.children[node.key]
        self._on_removal(node)

    def start_new_tree(self) -> None:
        """Makes every present node unreachable by `match`. Those in use stay valid for their users."""
        self.root = _root(self.root.prefix.generation + 1)

    def check_integrity(self, used: list[RadixNode]) -> None:
        """Asserts that users add up. `used` has each node once for each of its users."""
        assert all(node.users == used.count(node) for node in (*used, *self.idle))


def page_key(namespace: Hashable, tokens: Sequence[int]) -> PageKey:
    """What tells a node from its parent's other children."""
    return (namespace, *tokens)


def _root(generation: int) -> RadixNode:
    return RadixNode(known_prefix=PrefixId(generation, None, bytes(32)))
