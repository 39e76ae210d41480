"""Most running sequences do the same thing at every step. Kept in arrays, they cost no Python until a page fills."""

import numpy as np

from moemesh.engine.scheduling.sequences import Decodes, Sequence


class Cohort[S: Sequence]:
    """The sequences of one data row that decode at every step, from the token that the devices drew last."""

    def __init__(self, seats: int, page_size: int) -> None:
        self._page_size = page_size
        self.members: set[S] = set()
        # All by seat.
        self._sequences, self._is_taken = np.full(seats, None, object), np.zeros(seats, bool)
        self._positions = np.zeros(seats, np.int32)  # that the next step runs
        self._pages = np.zeros(seats, np.int32)
        self._limits = np.zeros(seats, np.int32)  # the first position that is past its page, or is not to be run

    def join(self, sequence: S) -> None:
        """All its tokens but the last must be cached or about to be, and a launched step must have drawn that one."""
        seat = sequence.seat
        self.members.add(sequence)
        self._sequences[seat], self._is_taken[seat], self._positions[seat] = sequence, True, sequence.cached
        self.turn_page(sequence)

    def turn_page(self, sequence: S) -> None:
        self._pages[sequence.seat] = sequence.pages[-1]
        self._limits[sequence.seat] = min(len(sequence.pages) * self._page_size, sequence.max_length - 1)

    def leave(self, sequence: S) -> None:
        seat = sequence.seat
        self.members.remove(sequence)
        self._sequences[seat], self._is_taken[seat] = None, False
        sequence.cached = int(self._positions[seat])
        sequence.in_flight = sequence.cached + 1 - len(sequence.tokens)

    def due(self) -> list[tuple[S, int]]:
        """Those that must `turn_page` or `leave` before the next step, with their positions."""
        (seats,) = np.nonzero(self._is_taken & (self._positions == self._limits))
        return list(zip(self._sequences[seats].tolist(), self._positions[seats].tolist(), strict=True))

    def advance(self) -> Decodes[S]:
        (seats,) = np.nonzero(self._is_taken)
        seats = seats[self._positions[seats].argsort(kind="stable")]
        decodes = Decodes[S](self._sequences[seats].tolist(), seats, self._positions[seats], self._pages[seats])
        self._positions += self._is_taken
        return decodes
