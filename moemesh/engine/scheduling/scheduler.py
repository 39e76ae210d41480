"""Continuous batching: which tokens of which sequences each step runs, and in which data row."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import filterfalse
from operator import attrgetter

from moemesh.engine.cache.window_pool import WindowPool
from moemesh.engine.hosts.host_copies import HostCopy
from moemesh.engine.scheduling.data_row import DataRow
from moemesh.engine.scheduling.host_cache import HostCache
from moemesh.engine.scheduling.placing import RowPlan, best_row
from moemesh.engine.scheduling.request_slots import RequestSlotCopy
from moemesh.engine.scheduling.resuming import PrefixMatch
from moemesh.engine.scheduling.sequences import RowBatch, Sequence
from moemesh.engine.scheduling.waiting_queue import WaitingQueue

DISPLACING_GAP = 10  # a waiting sequence displaces one whose priority is higher by more than this, as in SGLang
_PRIORITY = attrgetter("priority")


class Scheduler[S: Sequence]:
    """Lower priorities go first, and equal ones are first come, first served.

    When a row's pages run out its least urgent sequence is preempted, and is recomputed later. Among equals that is
    the newest.

    `schedule` may run one step ahead of `Sequence.append_token`. Every sequence must fit an empty row: all its full
    pages, and the window pages that one query sees. All the sizes but `rows` are those of one `DataRow`.
    """

    def __init__(
        self,
        *,
        rows: int,
        pages: int,
        page_size: int,
        request_slots: int,
        step_tokens: int,
        saved_states: int = 0,
        window: int | None = None,
        window_pages: int = 0,
    ) -> None:
        self.page_size = page_size
        self.request_slots = request_slots
        self.step_tokens = step_tokens
        self.rows: list[DataRow[S]] = []
        for _ in range(rows):
            windows = None if window is None else WindowPool(window_pages, page_size, window)
            self.rows.append(DataRow(pages, page_size, request_slots, saved_states, windows))
        self.waiting = WaitingQueue[S]()
        self.host_cache: HostCache[S] | None = None  # its owner may set it, before the first step
        self.host_copies: list[HostCopy] = []  # which must precede the step that was scheduled last, and its `copies`
        self._row_of: dict[S, DataRow[S]] = {}  # for each running sequence
        self._priorities: Counter[int] = Counter()  # of the running and the waiting ones

        self.preemptions = 0
        self.prompt_tokens = 0  # of the sequences that have started
        self.cached_tokens = 0  # of those, the ones that the prefix cache had
        self.host_cached_tokens = 0  # and of those, the ones that came back from the host

    def __contains__(self, sequence: S) -> bool:
        return sequence in self._row_of or sequence in self.waiting

    @property
    def running(self) -> list[S]:
        return list(self._row_of)

    @property
    def sequences(self) -> list[S]:
        """The running ones, then the waiting ones."""
        return [*self._row_of, *self.waiting]

    @property
    def copies(self) -> list[list[RequestSlotCopy]]:
        """Each row's copies, which must precede the step that was scheduled last."""
        return [row.request_slots.copies for row in self.rows]

    @property
    def total_host_pages(self) -> int:
        return sum(pools["page"].count for pools in self.host_cache.groups) if self.host_cache else 0

    @property
    def cached_host_pages(self) -> int:
        return sum(len(pools["page"].entries) for pools in self.host_cache.groups) if self.host_cache else 0

    def add(self, sequence: S) -> None:
        self.waiting.add(sequence)
        self._priorities[sequence.priority] += 1

    def remove(self, sequence: S) -> None:
        """Frees whatever the sequence holds. Steps run in order, so one in flight is not disturbed."""
        sequence.is_finished = True
        if sequence not in self:
            return
        self._uncount(sequence)
        self.waiting.discard(sequence)
        if self.host_cache is not None:
            self.host_cache.remove(sequence)
        row = self._row_of.pop(sequence, None)
        if row is not None:
            row.release(sequence)

    def preempt(self, sequence: S) -> None:
        """Frees a running sequence's pages, and puts it before the waiting ones of its priority."""
        row = self._row_of.pop(sequence)
        row.release(sequence)
        self.waiting.add(sequence, goes_first=True)
        self.preemptions += 1

    def hasten(self, awaited: Iterable[S]) -> None:
        """Gives these the most urgent priority that any sequence has. Called before each step, it lets none starve."""
        if len(self._priorities) < 2:
            return
        best = min(self._priorities)
        lagging = {sequence for sequence in awaited if sequence.priority > best and sequence in self}
        if not lagging:
            return

        for sequence in filter(lagging.__contains__, self.sequences):  # in their own order
            is_waiting = sequence in self.waiting
            self.waiting.discard(sequence)
            self._uncount(sequence)
            sequence.priority = best
            self._priorities[best] += 1
            if is_waiting:
                self.waiting.add(sequence, goes_first=sequence.has_started)

    def flush_prefixes(self) -> None:
        if self.host_cache is not None:
            self.host_cache.flush()
        for row in self.rows:
            row.pages.flush()

    def schedule(self, may_start: Callable[[S], bool] = lambda sequence: True) -> list[RowBatch[S]]:
        """Returns each row's batch for the next step, and counts it as launched. The `copies` must precede it."""
        if self.host_cache is not None:
            self.host_cache.begin_step()
        if len(self._priorities) > 1:
            self._displace(may_start)
        plans = [self._schedule_running(row, may_start) for row in self.rows]
        self._schedule_waiting(plans, may_start)

        for plan in plans:
            plan.row.finish_batch(plan.batch, plan.budget)
        if self.host_cache is not None:
            self.host_copies = self.host_cache.end_step()
        return [plan.batch for plan in plans]

    def check_integrity(self) -> None:
        """Asserts that each page and each request slot is accounted for exactly once."""
        for row in self.rows:
            row.check_integrity()
        if self.host_cache is not None:
            self.host_cache.check_integrity()
        assert not any(sequence.pages or sequence.computed_tokens for sequence in self.waiting)
        assert dict(self._priorities) == Counter(map(_PRIORITY, self.sequences))

    def _uncount(self, sequence: S) -> None:
        self._priorities[sequence.priority] -= 1
        if not self._priorities[sequence.priority]:
            del self._priorities[sequence.priority]

    def _is_ready(self, sequence: S, may_start: Callable[[S], bool]) -> bool:
        """Whether a waiting sequence needs only room. If not it keeps its place, and those behind it go ahead."""
        if sequence.is_held or not may_start(sequence):
            return False
        return self.host_cache is None or not self.host_cache.keeps_waiting(sequence)

    def _displace(self, may_start: Callable[[S], bool]) -> None:
        """If no row has room for the head of the queue, preempts far less urgent sequences in one, until it has.

        They then wait behind it, so none can take that room back.
        """
        urgent = next((sequence for sequence in self.waiting if self._is_ready(sequence, may_start)), None)
        if urgent is None or urgent.tokens_in_flight:
            return

        choices = []  # a row, and those that may be displaced in it, with the least urgent last
        for row in self.rows:
            victims = [sequence for sequence in row.running if sequence.priority > urgent.priority + DISPLACING_GAP]
            if victims and row.may_fit_without(urgent, victims):
                choices.append((row, sorted(victims, key=_PRIORITY)))
        if not choices or any(row.has_room_for(urgent) for row in self.rows):
            return

        row, victims = max(choices, key=lambda choice: choice[1][-1].priority)
        while victims and not row.has_room_for(urgent):
            self.preempt(victims.pop())

    def _schedule_running(self, row: DataRow[S], may_start: Callable[[S], bool]) -> RowPlan[S]:
        """Schedules a row's running sequences. Of equals the oldest go first, but no prompt keeps a decode waiting."""
        row.begin_step()
        if self.host_cache is not None:
            self._admit_restored(self.host_cache, row, may_start)
        row.extend_decodes()
        batched = row.decode_batch.members
        budget = self.step_tokens - len(batched)

        chunks = []
        unbatched = list(filterfalse(batched.__contains__, row.running))  # no Python runs for each of hundreds
        if len(self._priorities) > 1:
            unbatched.sort(key=_PRIORITY)  # so that whoever is preempted has no chunk in this step yet
        for index, sequence in enumerate(unbatched):
            to_run = sequence.tokens_to_run if budget and sequence in row.running else 0
            if not to_run:
                continue
            while sequence in row.running and row.lacks_pages(sequence):
                self._free_pages(row)  # in the end, this sequence's own
            if sequence in row.running:
                reserved = _decodes_among(unbatched[index + 1 :], sequence.priority) if to_run > 1 else 0
                chunk = row.take_chunk(sequence, max(budget - reserved, 1))
                chunks.append(chunk)
                budget -= chunk.stop - chunk.start

        batch = RowBatch(row.decode_batch.advance(), chunks)
        return RowPlan(row, batch, budget)

    def _free_pages(self, row: DataRow[S]) -> None:
        """Preempts a row's least urgent sequence, the newest among equals. That may be one whose restore has begun."""
        victim = max(reversed(row.running), key=_PRIORITY)
        restoring = None if self.host_cache is None else self.host_cache.give_way(row, victim)
        if restoring is None:
            self.preempt(victim)
        else:  # it goes before any that went ahead of it and were preempted, or they could do so for ever
            self.waiting.discard(restoring)
            self.waiting.add(restoring, goes_first=True)

    def _admit_restored(self, host_cache: HostCache[S], row: DataRow[S], may_start: Callable[[S], bool]) -> None:
        """Starts the sequences whose prefixes are back, in the room that was kept for them, with none to spare."""
        for restore in host_cache.finish_restores(row):
            sequence = restore.sequence
            if self._is_ready(sequence, may_start) and self._admit(sequence, row, row.look_up(sequence)):
                self.waiting.discard(sequence)
                restore.take_back_its_turn()

    def _schedule_waiting(self, plans: list[RowPlan[S]], may_start: Callable[[S], bool]) -> None:
        """Starts sequences from the head of the queue, or their restores, until one does not fit."""
        started = []
        for sequence in self.waiting:
            if not self._is_ready(sequence, may_start):
                continue
            if sequence.tokens_in_flight:
                break  # it was preempted, and its last token, which its old request slot held, must reach the host
            best = best_row(sequence, plans, self.request_slots, self.host_cache)
            if best is None:
                break

            plan, match, on_host = best
            if self.host_cache is not None and on_host is not None:
                self.host_cache.restore(sequence, plan.row, on_host)
                continue
            if not self._admit(sequence, plan.row, match):
                break
            chunk = plan.row.take_chunk(sequence, plan.budget)
            plan.batch.chunks.append(chunk)
            plan.budget -= chunk.stop - chunk.start
            started.append(sequence)

        for sequence in started:
            self.waiting.discard(sequence)

    def _admit(self, sequence: S, row: DataRow[S], match: PrefixMatch) -> bool:
        """Makes a waiting sequence one of a row's. Returns False if it has to wait."""
        if not row.admit(sequence, match):
            return False
        self._row_of[sequence] = row

        from_host = self.host_cache.take_restored_tokens(sequence, row, match.cached_tokens) if self.host_cache else 0
        if not sequence.has_started:
            sequence.cached_tokens = match.cached_tokens
            self.cached_tokens += match.cached_tokens
            self.host_cached_tokens += from_host
            self.prompt_tokens += len(sequence.tokens)
        return True


def _decodes_among(sequences: Iterable[Sequence], priority: int) -> int:
    """How many of this priority have one token to run. They follow a prompt if they went ahead of its restore."""
    return sum(sequence.priority == priority and sequence.tokens_to_run == 1 for sequence in sequences)
