"""Continuous batching: which tokens of which sequences each step runs, and in which data row."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from moemesh.engine.cache.prefix_cache import Lease, Prefix, PrefixCache
from moemesh.engine.scheduling.decode_batch import DecodeBatch
from moemesh.engine.scheduling.sequences import NO_REQUEST_SLOT, Chunk, Sequence, Work

TOKENS_PER_NEIGHBOUR = 64  # a row that has this many more tokens cached is worth one more running sequence


class RequestSlotCopy(NamedTuple):
    """Before a step, the devices give a request slot the recurrent state of another, and its first pages."""

    source: int
    target: int
    pages: list[int]


class Row[S: Sequence]:
    """One data row of the mesh, with the sequences whose cache it holds."""

    def __init__(self, pages: PrefixCache, request_slots: int) -> None:
        self.pages = pages
        self.free_request_slots = list(reversed(range(request_slots)))
        self.running: dict[S, Lease] = {}  # oldest first
        self.decode_batch = DecodeBatch[S](request_slots, pages.page_size)  # some of those
        self.copies: list[RequestSlotCopy] = []  # that precede the step just scheduled
        self.saves: list[RequestSlotCopy] = []  # that follow it

    def release(self, sequence: S) -> None:
        if sequence in self.decode_batch.members:
            self.decode_batch.leave(sequence)
        lease = self.running.pop(sequence)
        self.pages.publish(lease, sequence.tokens, sequence.cached, is_ending=True)
        self.pages.release(lease)
        self.free_request_slots.append(sequence.request_slot)
        sequence.pages = []
        sequence.request_slot = NO_REQUEST_SLOT
        sequence.cached = 0


class _Offer[S: Sequence](NamedTuple):
    """What a row has cached of a waiting sequence."""

    row: Row[S]
    path: list[Prefix]
    cached: int  # the tokens that need not run. Any further ones in `path` are written again, as they were


class Scheduler[S: Sequence]:
    """First come, first served. When pages run out the newest sequence gives up its own, and is run again later.

    `schedule` may run one step ahead of `Sequence.record`. Every sequence must fit an empty row. A model with recurrent
    layers has `saved_states`: further request slots, from which alone it can resume a prefix.
    """

    def __init__(
        self, *, rows: int, pages: int, page_size: int, request_slots: int, step_tokens: int, saved_states: int = 0
    ) -> None:
        self.page_size = page_size
        self.request_slots = request_slots
        self.step_tokens = step_tokens
        self._is_recurrent = saved_states
        self.rows = [
            Row[S](PrefixCache(pages, page_size, range(request_slots, request_slots + saved_states)), request_slots)
            for _ in range(rows)
        ]
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.preemptions = 0
        self.prompt_tokens = self.reused_tokens = 0  # of the sequences that have started
        self._homes: dict[S, Row[S]] = {}

    def __contains__(self, sequence: S) -> bool:
        return sequence in self._homes or sequence in self.waiting

    @property
    def running(self) -> list[S]:
        return list(self._homes)

    @property
    def sequences(self) -> list[S]:
        return [*self._homes, *self.waiting]

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        """Frees whatever the sequence holds. Steps run in order, so one in flight is not disturbed."""
        sequence.is_over = True
        self.waiting.pop(sequence, None)
        if row := self._homes.pop(sequence, None):
            row.release(sequence)

    def preempt(self, sequence: S) -> None:
        self._homes.pop(sequence).release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def flush_prefixes(self) -> None:
        for row in self.rows:
            row.pages.flush()

    def schedule(self, lets_start: Callable[[S], bool] = lambda sequence: True) -> list[Work[S]]:
        """The next step's work for each row. The step counts as launched, after each row's `copies`."""
        for row in self.rows:
            row.copies = row.saves
            row.saves = []
        step = {}
        budgets = {}
        for row in self.rows:
            step[row], budgets[row] = self._continue_running(row)
        admitted = []
        for sequence in self.waiting:
            if sequence.is_held or not lets_start(sequence):
                continue  # it keeps its place, and those behind it go ahead
            # A preempted sequence waits for its last token, which its old request slot held, to reach the host.
            if sequence.in_flight:
                break
            offer = self._best_offer(sequence, [row for row in self.rows if budgets[row] and row.free_request_slots])
            if offer is None or not self._admit(sequence, offer):
                break
            admitted.append(sequence)
            chunk = self._take_chunk(offer.row, sequence, budgets[offer.row])
            step[offer.row].chunks.append(chunk)
            budgets[offer.row] -= chunk.stop - chunk.start
        for sequence in admitted:
            del self.waiting[sequence]
        for row, work in step.items():
            for chunk in work.chunks:
                if chunk.samples and chunk.sequence.is_regular:
                    row.decode_batch.join(chunk.sequence)
            self._add_drafts(row, work, budgets[row])
        return list(step.values())

    def confirm(self, chunk: Chunk[S]) -> bool:
        """Whether a guess was right. If so, the draw after it is the next token to record."""
        sequence = chunk.sequence
        if is_right := (len(sequence.tokens), sequence.tokens[-1]) == (chunk.stop, chunk.draft):
            sequence.in_flight, sequence.cached = 1, chunk.stop if sequence in self._homes else 0
        return is_right

    def check_integrity(self) -> None:
        """Asserts that each page and each request slot is accounted for exactly once."""
        for row in self.rows:
            row.pages.check_integrity(row.running.values())
            assert row.decode_batch.members <= row.running.keys()
            assert sorted(row.free_request_slots + [sequence.request_slot for sequence in row.running]) == list(
                range(self.request_slots)
            )
        assert not any(sequence.pages or sequence.cached for sequence in self.waiting)

    def _continue_running(self, row: Row[S]) -> tuple[Work[S], int]:
        """The work, and the tokens left over. Oldest first: prefills are the newest, so decodes come before them."""
        decode_batch = row.decode_batch
        for sequence, position in decode_batch.due():
            if position + 1 < sequence.max_length and row.pages.available:
                row.pages.extend(row.running[sequence], 1)
                decode_batch.turn_page(sequence)
            else:
                decode_batch.leave(sequence)
        chunks = []
        budget = self.step_tokens - len(decode_batch.members)
        for sequence in [sequence for sequence in row.running if sequence not in decode_batch.members]:
            if not budget or sequence not in row.running or not sequence.tokens_to_run:
                continue
            while sequence in row.running and self._pages_lacking(sequence) > row.pages.available:
                self.preempt(next(reversed(row.running)))
            if sequence in row.running:
                chunks.append(chunk := self._take_chunk(row, sequence, budget))
                budget -= chunk.stop - chunk.start
        return Work(decode_batch.advance(), chunks), budget

    def _add_drafts(self, row: Row[S], work: Work[S], budget: int) -> None:
        """Guesses take only the room that is left over."""
        chunks = work.chunks
        room = min(budget, self.request_slots - len(work.decodes) - len(work.chunks))
        for chunk in [chunk for chunk in chunks if chunk.sequence.drafts and chunk.stop - chunk.start == chunk.samples]:
            sequence = chunk.sequence
            stop = chunk.stop
            places = (len(sequence.pages) + row.pages.available) * self.page_size
            drafts = sequence.drafts[: min(room, places - stop, sequence.max_length - stop - 1)]
            row.pages.extend(row.running[sequence], -(-(stop + len(drafts)) // self.page_size) - len(sequence.pages))
            chunks += [Chunk(sequence, at, at + 1, True, draft) for at, draft in enumerate(drafts, stop)]
            room -= len(drafts)

    def _best_offer(self, sequence: S, rows: list[Row[S]]) -> _Offer[S] | None:
        offers = []
        for row in rows:
            path = row.pages.find(sequence.cache_space, sequence.tokens)
            needed = self._pages_lacking(sequence) - sum(prefix.users > 0 for prefix in path)
            # A spare page for each running sequence keeps a newcomer from being preempted at once.
            if needed + len(row.running) <= row.pages.available:
                offers.append(_Offer(row, path, self._resume_point(sequence, path)))
        return min(offers, key=lambda o: len(o.row.running) * TOKENS_PER_NEIGHBOUR - o.cached, default=None)

    def _resume_point(self, sequence: S, path: list[Prefix]) -> int:
        """The last token always runs, for its logits."""
        if not self._is_recurrent:
            return min(len(path) * self.page_size, sequence.length - 1)
        usable = enumerate(path[: (sequence.length - 1) // self.page_size], 1)
        return self.page_size * max((count for count, prefix in usable if prefix.state is not None), default=0)

    def _admit(self, sequence: S, offer: _Offer[S]) -> bool:
        """False if the state that it would resume from is saved only after this step."""
        row, path, cached = offer
        source = (
            row.pages.state_slot(path[cached // self.page_size - 1])
            if self._is_recurrent and cached
            else NO_REQUEST_SLOT
        )
        if any(save.target == source for save in row.saves):
            return False
        self._homes[sequence] = row
        row.running[sequence] = row.pages.lease(sequence.cache_space, path)
        sequence.pages = row.running[sequence].pages
        sequence.request_slot = row.free_request_slots.pop()
        sequence.cached = cached
        if cached:
            row.copies.append(RequestSlotCopy(source, sequence.request_slot, list(sequence.pages)))
        if sequence.reused is None:
            sequence.reused = cached
            self.reused_tokens += cached
            self.prompt_tokens += len(sequence.tokens)
        if self._is_recurrent and sequence.cache_space is not None:
            # Where it parts from an earlier prompt, and where the next turn of its conversation will.
            last = (sequence.length - 1) // self.page_size
            stops = {count * self.page_size for count in (min(len(path), last), last)}
            sequence.stops_to_save = sorted(stop for stop in stops if stop > cached)
        return True

    def _pages_lacking(self, sequence: S) -> int:
        return -(-sequence.length // self.page_size) - len(sequence.pages)

    def _take_chunk(self, row: Row[S], sequence: S, budget: int) -> Chunk[S]:
        lease = row.running[sequence]
        start = sequence.cached
        length = sequence.length
        if length > len(lease.pages) * self.page_size:
            row.pages.extend(lease, self._pages_lacking(sequence))
        sequence.cached = stop = min(length, start + budget, *sequence.stops_to_save[:1])
        if stop - start > 1 or sequence.stops_to_save:
            # A step writes each layer's entries before it reads them, so others can share them even in this one.
            row.pages.publish(lease, sequence.tokens, stop)
        if sequence.stops_to_save and stop == sequence.stops_to_save[0]:
            count = sequence.stops_to_save.pop(0) // self.page_size
            if count <= len(lease.path):
                row.saves.append(
                    RequestSlotCopy(sequence.request_slot, row.pages.state_slot(lease.path[count - 1]), [])
                )
        samples = stop == length < sequence.max_length
        sequence.in_flight += samples
        return Chunk(sequence, start, stop, samples)
