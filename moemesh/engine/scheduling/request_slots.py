"""One data row's request slots. Each is free, or a running sequence's, or holds the state of a cached prefix."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import NamedTuple

from moemesh.engine.cache.prefix_cache import RadixNode


class RequestSlotCopy(NamedTuple):
    """Before a step, the devices give a request slot the recurrent state of another, and its first pages."""

    source: int  # `NO_REQUEST_SLOT` if there is no state to copy
    target: int
    pages: list[int]
    window_pages: list[int]


class RequestSlots:
    """Any slot that no sequence runs in can hold a saved recurrent state, until a slot is needed and none is free."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.copies: list[RequestSlotCopy] = []  # to be made before the step that was scheduled last
        self.on_eviction: Callable[[RadixNode], None] | None = None  # hears of a node before its state makes room
        self._reserved: set[int] = set()  # for states that come back from the host cache
        self._saves: list[RequestSlotCopy] = []  # to be made after it
        self._free = list(reversed(range(count)))
        self._with_state: OrderedDict[RadixNode, None] = OrderedDict()  # least recently used first

    @property
    def free(self) -> Collection[int]:
        return self._free

    def begin_step(self) -> None:
        """Starts a step's copies with those that save the recurrent states that the step before it reached."""
        self.copies = self._saves
        self._saves = []

    def take(self) -> int:
        """Hands out a slot. If none is free, the least recently used state gives up its own."""
        if not self._free:
            oldest = next(iter(self._with_state))
            if self.on_eviction is not None:
                self.on_eviction(oldest)
            self.forget(oldest)
        return self._free.pop()

    def reserve(self) -> int:
        """As `take`, for a sequence that does not run yet."""
        request_slot = self.take()
        self._reserved.add(request_slot)
        return request_slot

    def end_reservation(self, request_slot: int, end: RadixNode | None) -> None:
        self._reserved.remove(request_slot)
        self.release(request_slot, end)

    def release(self, request_slot: int, end: RadixNode | None) -> None:
        """Takes a slot back. Its state stays in it for `end`, if that is given: the node of the last tokens run."""
        if end is None:
            self._free.append(request_slot)
        else:
            end.state_slot = request_slot
            self._with_state[end] = None

    def save(self, request_slot: int, node: RadixNode) -> None:
        """Has the state that a slot reaches in this step copied for a node, unless that has it already."""
        if node.state_slot is None:
            node.state_slot = self.take()
            self._saves.append(RequestSlotCopy(request_slot, node.state_slot, [], []))
            self._with_state[node] = None
        self._with_state.move_to_end(node)

    def use_state(self, node: RadixNode) -> int | None:
        """The slot that has a node's state, which counts as used. None if it is saved only after this step."""
        self._with_state.move_to_end(node)
        is_pending = any(save.target == node.state_slot for save in self._saves)
        return None if is_pending else node.state_slot

    def holder_before_step(self, node: RadixNode) -> int | None:
        """The slot that has a node's state before this step's copies. None if the step has yet to compute it."""
        request_slot = node.state_slot
        if any(save.target == request_slot for save in self._saves):
            return None
        for copy in reversed(self.copies):
            if copy.target == request_slot:
                request_slot = copy.source
        return request_slot

    def forget(self, node: RadixNode) -> None:
        """Frees the slot of a node's state, if it has one."""
        if node.state_slot is None:
            return
        self._saves = [save for save in self._saves if save.target != node.state_slot]
        self._free.append(node.state_slot)
        del self._with_state[node]
        node.state_slot = None

    def check_integrity(self, running: list[int]) -> None:
        """Asserts that each slot is accounted for exactly once."""
        saved = [node.state_slot for node in self._with_state if node.state_slot is not None]
        assert sorted([*self._free, *running, *saved, *self._reserved]) == list(range(self.count))
