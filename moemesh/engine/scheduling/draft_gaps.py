"""The tokens that the model has run and its draft model has not.

A draft model does not run while nothing is guessed, nor on a prefix that was cached then. It catches up on a sequence
before it next guesses for it. A gap that is overlooked only makes its guesses worse.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from moemesh.engine.scheduling.sequences import Chunk, RowBatch, Run, Sequence


class DraftGaps[S: Sequence](ABC):
    """Those of one data row."""

    def __init__(self) -> None:
        self._is_guessing = True  # if so, a long prompt is followed chunk by chunk, and not all at its end

    def after_step(self, batch: RowBatch[S]) -> list[Chunk[S]]:
        """Notes what a settled step writes. Returns what the draft model must run now, in order, before it guesses."""
        if batch.decodes or any(chunk.samples for chunk in batch.chunks):
            self._is_guessing = any(run.depth for run in batch.runs)
        return self._follow(batch)

    @abstractmethod
    def _follow(self, batch: RowBatch[S]) -> list[Chunk[S]]: ...

    def _must_catch_up(self, chunk: Chunk[S]) -> bool:
        if chunk.run is None or chunk.offset or chunk.sequence.is_finished:
            return False
        return chunk.run.depth > 0 or (self._is_guessing and not chunk.samples)


class PageGaps[S: Sequence](DraftGaps[S]):
    """For a draft model that has only pages. Knows which of them lack some of its entries."""

    def __init__(self, pages: int, page_size: int) -> None:
        super().__init__()
        self._has_gap = np.zeros(pages, bool)
        self._page_size = page_size

    def _follow(self, batch: RowBatch[S]) -> list[Chunk[S]]:
        self._has_gap[batch.decodes.pages] = True
        to_run: list[Chunk[S]] = []
        for chunk in batch.chunks:
            run = chunk.run
            if run is not None and run.count and run.depth:  # it guessed these tokens, and so has run them
                if chunk.start % self._page_size == 0:
                    self._has_gap[self._pages_of(chunk)] = False
                continue

            if run is None or not (run.depth and chunk.is_decode):  # a first guess runs the token before it too
                self._has_gap[self._pages_of(chunk)] = True
            if self._must_catch_up(chunk):
                to_run += self._close_gaps(chunk.sequence, chunk.stop)
        return to_run

    def _pages_of(self, chunk: Chunk[S]) -> list[int]:
        """There are none if its sequence has ended since the step was launched."""
        return chunk.sequence.pages[chunk.start // self._page_size : (chunk.stop - 1) // self._page_size + 1]

    def _close_gaps(self, sequence: S, stop: int) -> Iterator[Chunk[S]]:
        """A chunk for each stretch of pages with gaps, up to the position `stop`."""
        pages = np.array(sequence.pages[: (stop - 1) // self._page_size + 1], int)
        edges = np.flatnonzero(np.diff(self._has_gap[pages], prepend=False, append=False)) * self._page_size
        self._has_gap[pages] = False
        for first, last in edges.reshape(-1, 2).tolist():
            yield Chunk(sequence, first, min(last, stop), samples=False)


class _Progress[S: Sequence](NamedTuple):
    """How far the states in one request slot have come."""

    pages: list[int]  # the sequence's own list, which it replaces whenever it starts again
    stop: int
    run: Run[S] | None  # if the draft model guessed after this, it also took in the tokens that were sampled


class StateGaps[S: Sequence](DraftGaps[S]):
    """For a draft model with recurrent layers. No prefix keeps its states, so it runs every sequence from its start."""

    def __init__(self) -> None:
        super().__init__()
        self._progress: dict[int, _Progress[S]] = {}  # by request slot

    def _follow(self, batch: RowBatch[S]) -> list[Chunk[S]]:
        to_run = []
        for chunk in filter(self._must_catch_up, batch.chunks):
            sequence = chunk.sequence
            start = self._tokens_taken_in(sequence)
            if start < chunk.stop:
                to_run.append(Chunk(sequence, start, chunk.stop, samples=False))
            run = chunk.run if chunk.samples else None
            self._progress[sequence.request_slot] = _Progress(sequence.pages, chunk.stop, run)
        return to_run

    def _tokens_taken_in(self, sequence: S) -> int:
        progress = self._progress.get(sequence.request_slot)
        if progress is None or progress.pages is not sequence.pages:
            return 0
        if progress.run is None:
            return progress.stop
        return progress.stop + (progress.run.kept or 0) + 1


def in_launches[S: Sequence](chunks: list[Chunk[S]], tokens: int, entries: int) -> list[list[Chunk[S]]]:
    """Cuts chunks into batches of at most so many tokens and entries, and keeps their order."""
    launches: list[list[Chunk[S]]] = []
    room = 0
    for chunk in chunks:
        start = chunk.start
        while start < chunk.stop:
            if not room or len(launches[-1]) == entries:
                launches.append([])
                room = tokens
            stop = min(chunk.stop, start + room)
            launches[-1].append(Chunk(chunk.sequence, start, stop, samples=False))
            room -= stop - start
            start = stop
    return launches
