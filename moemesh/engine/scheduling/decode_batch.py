"""Most running sequences do the same thing at every step. Kept in arrays, they cost no Python until a page fills."""

import numpy as np

from moemesh.engine.scheduling.sequences import Decodes, Sequence


class DecodeBatch[S: Sequence]:
    """The sequences of one data row that decode at every step, from the token that the devices drew last."""

    def __init__(self, request_slots: int, page_size: int) -> None:
        self._page_size = page_size
        self.members: set[S] = set()
        # All by request slot.
        self._sequences = np.full(request_slots, None, object)
        self._is_taken = np.zeros(request_slots, bool)
        self._positions = np.zeros(request_slots, np.int32)  # that the next step runs
        self._pages = np.zeros(request_slots, np.int32)
        self._limits = np.zeros(
            request_slots, np.int32
        )  # the first position that is past its page, or is not to be run

    def join(self, sequence: S) -> None:
        """All its tokens but the last must be cached or about to be, and a launched step must have drawn that one."""
        request_slot = sequence.request_slot
        self.members.add(sequence)
        self._sequences[request_slot] = sequence
        self._is_taken[request_slot] = True
        self._positions[request_slot] = sequence.cached
        self.turn_page(sequence)

    def turn_page(self, sequence: S) -> None:
        self._pages[sequence.request_slot] = sequence.pages[-1]
        self._limits[sequence.request_slot] = min(len(sequence.pages) * self._page_size, sequence.max_length - 1)

    def leave(self, sequence: S) -> None:
        request_slot = sequence.request_slot
        self.members.remove(sequence)
        self._sequences[request_slot] = None
        self._is_taken[request_slot] = False
        sequence.cached = int(self._positions[request_slot])
        sequence.in_flight = sequence.cached + 1 - len(sequence.tokens)

    def due(self) -> list[tuple[S, int]]:
        """Those that must `turn_page` or `leave` before the next step, with their positions."""
        (request_slots,) = np.nonzero(self._is_taken & (self._positions == self._limits))
        return list(zip(self._sequences[request_slots].tolist(), self._positions[request_slots].tolist(), strict=True))

    def advance(self) -> Decodes[S]:
        (request_slots,) = np.nonzero(self._is_taken)
        request_slots = request_slots[self._positions[request_slots].argsort(kind="stable")]
        decodes = Decodes[S](
            self._sequences[request_slots].tolist(),
            request_slots,
            self._positions[request_slots],
            self._pages[request_slots],
        )
        self._positions += self._is_taken
        return decodes
