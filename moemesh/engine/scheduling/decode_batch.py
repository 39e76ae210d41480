"""Most running sequences do the same thing at every step. Kept in arrays, they cost no Python until a page fills."""

import numpy as np

from moemesh.engine.scheduling.sequences import Decodes, Sequence


class DecodeBatch[S: Sequence]:
    """The sequences of one data row that decode at every step, from the token that the devices sampled last."""

    def __init__(self, request_slots: int, page_size: int, *, has_window: bool) -> None:
        self.members: set[S] = set()
        self._page_size = page_size
        # Each of these is indexed by request slot.
        self._sequences = np.full(request_slots, None, object)
        self._is_taken = np.zeros(request_slots, bool)
        self._positions = np.zeros(request_slots, np.int32)  # the one that the next step runs
        self._pages = np.zeros(request_slots, np.int32)  # the one that holds that position
        self._window_pages = np.zeros(request_slots, np.int32) if has_window else None  # likewise
        self._limits = np.zeros(request_slots, np.int32)  # the first position that is past its page, or is not to run

    def join(self, sequence: S) -> None:
        """Adds a sequence. Launched steps must have computed all its tokens but the last, and sampled that one."""
        request_slot = sequence.request_slot
        self.members.add(sequence)
        self._sequences[request_slot] = sequence
        self._is_taken[request_slot] = True
        self._positions[request_slot] = sequence.computed_tokens
        self.use_page(sequence, (sequence.computed_tokens - 1) // self._page_size)

    def use_page(self, sequence: S, index: int) -> None:
        """Has a member write to one of its pages. It may have further ones, which it was given for guesses."""
        self._pages[sequence.request_slot] = sequence.pages[index]
        if self._window_pages is not None:
            self._window_pages[sequence.request_slot] = sequence.window_pages[index]
        self._limits[sequence.request_slot] = min((index + 1) * self._page_size, sequence.max_length - 1)

    def leave(self, sequence: S) -> None:
        """Removes a member, and brings its own counts of tokens up to date."""
        request_slot = sequence.request_slot
        self.members.remove(sequence)
        self._sequences[request_slot] = None
        self._is_taken[request_slot] = False
        sequence.computed_tokens = int(self._positions[request_slot])
        sequence.tokens_in_flight = sequence.computed_tokens + 1 - len(sequence.tokens)

    def at_limit(self) -> list[tuple[S, int]]:
        """The members that must get a new page or leave before the next step, with their positions."""
        (request_slots,) = np.nonzero(self._is_taken & (self._positions == self._limits))
        sequences = self._sequences[request_slots].tolist()
        positions = self._positions[request_slots].tolist()
        return list(zip(sequences, positions, strict=True))

    def advance(self) -> Decodes[S]:
        """Returns the next step's decodes, and moves every member on by one position."""
        (request_slots,) = np.nonzero(self._is_taken)
        shortest_first = self._positions[request_slots].argsort(kind="stable")
        request_slots = request_slots[shortest_first]
        decodes = Decodes[S](
            self._sequences[request_slots].tolist(),
            request_slots,
            self._positions[request_slots],
            self._pages[request_slots],
            None if self._window_pages is None else self._window_pages[request_slots],
        )
        self._positions += self._is_taken
        return decodes
