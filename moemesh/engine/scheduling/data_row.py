"""One data row of the mesh: the sequences that run in it, with their pages and request slots.

The scheduler decides who runs. A row gives those sequences their pages and request slots, and takes them back.
"""

from typing import NamedTuple

from moemesh.engine.cache.page_pool import Allocation, PagePool
from moemesh.engine.cache.prefix_cache import RadixNode
from moemesh.engine.scheduling.decode_batch import DecodeBatch
from moemesh.engine.scheduling.sequences import NO_REQUEST_SLOT, Chunk, RowBatch, Sequence


class RequestSlotCopy(NamedTuple):
    """Before a step, the devices give a request slot the recurrent state of another, and its first pages."""

    source: int  # `NO_REQUEST_SLOT` if there is no state to copy
    target: int
    pages: list[int]


class PrefixMatch(NamedTuple):
    """What a row has cached of a waiting sequence."""

    path: list[RadixNode]
    cached_tokens: int  # those that need not run. Any further ones in `path` are written again, as they were


class DataRow[S: Sequence]:
    """A sequence stays in one row while it runs, because its cache is on that row's devices.

    Args:
        saved_states: further request slots, for the recurrent states of cached prefixes. Only a model with recurrent
            layers has any, and it can resume a prefix from those alone.
    """

    def __init__(self, pages: int, page_size: int, request_slots: int, saved_states: int) -> None:
        self.pages = PagePool(pages, page_size, range(request_slots, request_slots + saved_states))
        self.free_request_slots = list(reversed(range(request_slots)))
        self.running: dict[S, Allocation] = {}  # oldest first
        self.decode_batch = DecodeBatch[S](request_slots, page_size)  # those of `running` that only decode
        self.copies: list[RequestSlotCopy] = []  # to be made before the step that was scheduled last
        self._saves: list[RequestSlotCopy] = []  # to be made after it
        self._page_size = page_size
        self._request_slots = request_slots
        self._is_recurrent = saved_states > 0

    def begin_step(self) -> None:
        """Starts scheduling a step. Its first copies save the recurrent states that the step before it reached."""
        self.copies = self._saves
        self._saves = []

    def extend_decodes(self) -> None:
        """Gives a new page to each member of the decode batch that has filled its last one.

        A member leaves the batch instead if it has reached its `max_length`, or if no page is available.
        """
        for sequence, position in self.decode_batch.at_limit():
            if position + 1 < sequence.max_length and self.pages.available:
                self.pages.extend(self.running[sequence], 1)
                self.decode_batch.use_last_page(sequence)
            else:
                self.decode_batch.leave(sequence)

    def pages_lacking(self, sequence: S) -> int:
        """How many more pages a sequence needs for all its present tokens."""
        pages_needed = -(-sequence.length // self._page_size)  # rounded up
        return pages_needed - len(sequence.pages)

    def match(self, sequence: S) -> PrefixMatch | None:
        """Looks a waiting sequence up in the prefix cache. Returns None if the row has too few pages for the rest."""
        path = self.pages.prefix_cache.match(sequence.cache_namespace, sequence.tokens)
        shared_with_running = sum(node.users > 0 for node in path)
        needed = self.pages_lacking(sequence) - shared_with_running
        # A spare page for each running sequence keeps a newcomer from being preempted at once.
        if needed + len(self.running) > self.pages.available:
            return None
        return PrefixMatch(path, self._resume_point(sequence, path))

    def admit(self, sequence: S, match: PrefixMatch) -> bool:
        """Gives a sequence a request slot and its cached pages.

        Returns False instead if the state that it would resume from is saved only after this step.
        """
        source = NO_REQUEST_SLOT
        if self._is_recurrent and match.cached_tokens:
            last_node = match.path[match.cached_tokens // self._page_size - 1]
            source = self.pages.prefix_cache.state_slot(last_node)
            if any(save.target == source for save in self._saves):
                return False

        allocation = self.pages.allocate(sequence.cache_namespace, match.path)
        self.running[sequence] = allocation
        sequence.pages = allocation.pages  # the same list, which grows with the allocation
        sequence.request_slot = self.free_request_slots.pop()
        sequence.computed_tokens = match.cached_tokens

        if match.cached_tokens:
            self.copies.append(RequestSlotCopy(source, sequence.request_slot, list(sequence.pages)))
        if self._is_recurrent and sequence.cache_namespace is not None:
            sequence.save_points = self._save_points(sequence, match)
        return True

    def take_chunk(self, sequence: S, budget: int) -> Chunk[S]:
        """Schedules up to `budget` of a sequence's next tokens. The pages that it lacks must be available."""
        allocation = self.running[sequence]
        length = sequence.length
        if length > len(allocation.pages) * self._page_size:
            self.pages.extend(allocation, self.pages_lacking(sequence))

        start = sequence.computed_tokens
        stop = min(length, start + budget)
        if sequence.save_points:
            stop = min(stop, sequence.save_points[0])
        sequence.computed_tokens = stop

        if stop - start > 1 or sequence.save_points:
            # A step writes each layer's entries before it reads them, so others can share them even in this one.
            self.pages.publish(allocation, sequence.tokens, stop)
        if sequence.save_points and stop == sequence.save_points[0]:
            self._save_state(sequence)

        samples = stop == length and length < sequence.max_length
        if samples:
            sequence.tokens_in_flight += 1
        return Chunk(sequence, start, stop, samples)

    def add_drafts(self, batch: RowBatch[S], budget: int) -> None:
        """Adds a chunk for each guessed token of the batch's decodes. Guesses take only the room that is left over."""
        room = min(budget, self._request_slots - len(batch.decodes) - len(batch.chunks))
        with_drafts = [chunk for chunk in batch.chunks if chunk.sequence.drafts]
        for chunk in with_drafts:
            is_decode = chunk.samples and chunk.stop - chunk.start == 1
            if is_decode:
                drafts = self._draft_chunks(chunk.sequence, chunk.stop, room)
                batch.chunks += drafts
                room -= len(drafts)

    def release(self, sequence: S) -> None:
        """Frees a sequence's request slot and pages. Its full pages stay in the prefix cache."""
        if sequence in self.decode_batch.members:
            self.decode_batch.leave(sequence)
        allocation = self.running.pop(sequence)
        self.pages.publish(allocation, sequence.tokens, sequence.computed_tokens, is_ending=True)
        self.pages.release(allocation)
        self.free_request_slots.append(sequence.request_slot)

        sequence.pages = []
        sequence.request_slot = NO_REQUEST_SLOT
        sequence.computed_tokens = 0

    def check_integrity(self) -> None:
        """Asserts that each page and each request slot is accounted for exactly once."""
        self.pages.check_integrity(self.running.values())
        assert self.decode_batch.members <= self.running.keys()
        taken = [sequence.request_slot for sequence in self.running]
        assert sorted(self.free_request_slots + taken) == list(range(self._request_slots))

    def _resume_point(self, sequence: S, path: list[RadixNode]) -> int:
        """How many of a sequence's tokens need not run. The last always does, for its logits."""
        most = sequence.length - 1
        if not self._is_recurrent:
            return min(len(path) * self._page_size, most)

        usable = path[: most // self._page_size]
        while usable and usable[-1].state_slot is None:
            usable.pop()
        return len(usable) * self._page_size

    def _save_points(self, sequence: S, match: PrefixMatch) -> list[int]:
        """The lengths at which a sequence's recurrent state is worth saving.

        One is where its prompt parts from an earlier one. The other is its last full page, where the next turn of
        its conversation will.
        """
        full_pages = (sequence.length - 1) // self._page_size
        matched_pages = min(len(match.path), full_pages)
        points = {matched_pages * self._page_size, full_pages * self._page_size}
        return sorted(point for point in points if point > match.cached_tokens)

    def _save_state(self, sequence: S) -> None:
        """Has the state at a sequence's next save point copied after this step, if that page was published."""
        pages = sequence.save_points.pop(0) // self._page_size
        path = self.running[sequence].path
        if pages <= len(path):
            target = self.pages.prefix_cache.state_slot(path[pages - 1])
            self._saves.append(RequestSlotCopy(sequence.request_slot, target, []))

    def _draft_chunks(self, sequence: S, start: int, room: int) -> list[Chunk[S]]:
        """Schedules as many of a sequence's guesses as fit, from position `start` on."""
        reachable_length = (len(sequence.pages) + self.pages.available) * self._page_size
        count = min(room, reachable_length - start, sequence.max_length - start - 1)
        drafts = sequence.drafts[:count]

        pages_needed = -(-(start + len(drafts)) // self._page_size)  # rounded up
        self.pages.extend(self.running[sequence], pages_needed - len(sequence.pages))
        return [Chunk(sequence, at, at + 1, samples=True, draft=draft) for at, draft in enumerate(drafts, start)]
