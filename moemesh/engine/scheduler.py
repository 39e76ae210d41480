"""Continuous batching: which tokens of which sequences each step runs, and who owns which pages."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the sampled tokens that have reached the host
    max_length: int  # nothing is sampled once the sequence is this long
    in_flight: int = field(default=0, init=False)  # tokens that launched steps will sample
    cached: int = field(default=0, init=False)  # tokens whose cache entries launched steps will have written
    pages: list[int] = field(default_factory=list, init=False)
    seat: int = field(default=-1, init=False)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.in_flight

    @property
    def tokens_to_run(self) -> int:
        """The last token that a sequence may sample is never run."""
        return 0 if self.in_flight and self.length == self.max_length else self.length - self.cached


class Chunk[S: Sequence](NamedTuple):
    """The tokens of one sequence in one step."""

    sequence: S
    start: int
    stop: int
    samples: bool  # whether the step's draw is the sequence's next token


class Row[S: Sequence]:
    """One data row of the mesh, with the sequences whose cache it holds."""

    def __init__(self, pages: int, seats: int) -> None:
        self.running: dict[S, None] = {}  # oldest first
        self.free_pages = list(reversed(range(pages)))
        self.free_seats = list(reversed(range(seats)))

    def release(self, sequence: S) -> None:
        del self.running[sequence]
        self.free_pages += reversed(sequence.pages)
        self.free_seats.append(sequence.seat)
        sequence.pages, sequence.seat, sequence.cached = [], -1, 0


class Scheduler[S: Sequence]:
    """First come, first served. When pages run out the newest sequence gives up its own, and is run again later.

    `schedule` may run one step ahead of `record`. Every sequence must fit an empty row.
    """

    def __init__(self, *, rows: int, pages: int, page_size: int, seats: int, step_tokens: int) -> None:
        self.pages, self.page_size, self.seats, self.step_tokens = pages, page_size, seats, step_tokens
        self.rows = [Row[S](pages, seats) for _ in range(rows)]
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.preemptions = 0

    def __contains__(self, sequence: S) -> bool:
        return sequence in self.waiting or any(sequence in row.running for row in self.rows)

    @property
    def running(self) -> list[S]:
        return [sequence for row in self.rows for sequence in row.running]

    @property
    def is_idle(self) -> bool:
        return not self.waiting and not any(row.running for row in self.rows)

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        """Frees whatever the sequence holds. Steps run in order, so one in flight is not disturbed."""
        self.waiting.pop(sequence, None)
        for row in self.rows:
            if sequence in row.running:
                row.release(sequence)

    def schedule(self) -> list[list[Chunk[S]]]:
        """The next step's chunks for each row. The step counts as launched."""
        step = [self._continue_running(row) for row in self.rows]
        budgets = [self.step_tokens - sum(chunk.stop - chunk.start for chunk in chunks) for chunks in step]
        while self.waiting:
            sequence = next(iter(self.waiting))
            with_room = [i for i, row in enumerate(self.rows) if budgets[i] and self._has_room(row, sequence)]
            # A preempted sequence waits for its last token, which its old seat held, to reach the host.
            if sequence.in_flight or not with_room:
                break
            index = min(with_room, key=lambda i: len(self.rows[i].running))
            row = self.rows[index]
            del self.waiting[sequence]
            row.running[sequence], sequence.seat = None, row.free_seats.pop()
            step[index].append(self._take_chunk(row, sequence, budgets[index]))
            budgets[index] -= sequence.cached
        return step

    def record(self, sequence: S, token: int) -> None:
        sequence.tokens.append(token)
        sequence.in_flight -= 1

    def check_integrity(self) -> None:
        """Asserts that each page and each seat is either free or held by exactly one sequence."""
        for row in self.rows:
            pages = row.free_pages + [page for sequence in row.running for page in sequence.pages]
            assert sorted(pages) == list(range(self.pages))
            assert sorted(row.free_seats + [sequence.seat for sequence in row.running]) == list(range(self.seats))
        assert not any(sequence.pages or sequence.cached for sequence in self.waiting)

    def _continue_running(self, row: Row[S]) -> list[Chunk[S]]:
        # Only the newest sequence can be in its prefill, so the decodes are served first.
        chunks, budget = [], self.step_tokens
        for sequence in list(row.running):
            if not budget or sequence not in row.running or not sequence.tokens_to_run:
                continue
            while sequence in row.running and self._pages_lacking(sequence) > len(row.free_pages):
                self._preempt(row, next(reversed(row.running)))
            if sequence in row.running:
                chunks.append(self._take_chunk(row, sequence, budget))
                budget -= chunks[-1].stop - chunks[-1].start
        return chunks

    def _preempt(self, row: Row[S], sequence: S) -> None:
        row.release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _has_room(self, row: Row[S], sequence: S) -> bool:
        # A spare page for each running sequence keeps a newcomer from being preempted at once.
        return bool(row.free_seats) and self._pages_lacking(sequence) + len(row.running) <= len(row.free_pages)

    def _pages_lacking(self, sequence: S) -> int:
        return -(-sequence.length // self.page_size) - len(sequence.pages)

    def _take_chunk(self, row: Row[S], sequence: S, budget: int) -> Chunk[S]:
        sequence.pages += [row.free_pages.pop() for _ in range(self._pages_lacking(sequence))]
        start, stop = sequence.cached, sequence.cached + min(sequence.tokens_to_run, budget)
        samples = stop == sequence.length < sequence.max_length
        sequence.cached = stop
        sequence.in_flight += samples
        return Chunk(sequence, start, stop, samples)
