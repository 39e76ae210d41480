"""Adds runs of guesses to a data row's batch. They take only the tokens, entries and pages that are left over."""

from moemesh.engine.cache.page_pool import Allocation, PagePool
from moemesh.engine.cache.window_pool import WindowPool
from moemesh.engine.scheduling.sequences import Chunk, RowBatch, Run, Sequence


class RunPlanner[S: Sequence]:
    """A part of a `DataRow`, whose pools it draws on.

    Args:
        entries: the most that a step's batch can have, counting each sequence that runs and each guess.
    """

    def __init__(self, pages: PagePool, windows: WindowPool | None, running: dict[S, Allocation], entries: int) -> None:
        self.entries = entries
        self.depth: int | None = None  # the most guesses that the drafter makes for a sequence; None without a drafter
        self._pages = pages
        self._windows = windows
        self._running = running

    def depth_of(self, sequence: S) -> int:
        return min(self.depth, sequence.most_guesses) if self.depth else 0

    def add_runs(self, batch: RowBatch[S], budget: int) -> None:
        """Makes a run of each chunk that needs one. Where room is short, they share it evenly."""
        wishes = [(self._wished_guesses(chunk), chunk) for chunk in batch.chunks if self._may_need_run(chunk)]
        if not wishes:
            return

        room = min(budget, self.entries - len(batch.decodes) - len(batch.chunks))
        wishes.sort(key=lambda wish: wish[0])
        for served, (wished, chunk) in enumerate(wishes):
            share = -(-room // (len(wishes) - served))  # rounded up
            chunk.run = self._plan_run(chunk, min(wished, share))
            if chunk.run is not None:
                batch.runs.append(chunk.run)
                room -= chunk.run.count
        batch.chunks = [entry for chunk in batch.chunks for entry in _with_guesses(chunk)]

    def _may_need_run(self, chunk: Chunk[S]) -> bool:
        sequence = chunk.sequence
        if self.depth is None:
            return bool(sequence.drafts) and chunk.is_decode
        return bool(sequence.most_guesses or sequence.guesses_in_flight or sequence.guesses_on_device)

    def _wished_guesses(self, chunk: Chunk[S]) -> int:
        sequence = chunk.sequence
        if self.depth is None:
            return len(sequence.drafts)
        return min(sequence.guesses_on_device, self.depth_of(sequence))

    def _plan_run(self, chunk: Chunk[S], count: int) -> Run[S] | None:
        """Gives a chunk the pages for up to `count` guesses, and for the drafter's next ones."""
        sequence = chunk.sequence
        allocation = self._running[sequence]
        slack = sequence.guesses_in_flight
        stop = chunk.stop + slack  # at the most
        # The host cannot wait to see which of a drafter's guesses are kept, so the token after them has its page too.
        spare = int(self.depth is not None)

        page_size = self._pages.page_size
        reach = min((len(allocation.pages) + self._pages.available) * page_size, sequence.max_length)
        window_reach = reach if self._windows is None else self._windows.reach(allocation)
        count = min(count, min(reach, window_reach) - stop - spare, sequence.max_length - stop - 1)
        count = max(count, 0)
        stop += count

        depth = 0
        if chunk.samples:
            still_useful = sequence.max_length - chunk.stop - 2
            depth = max(min(self.depth_of(sequence), reach - stop, still_useful), 0)
        sequence.guesses_on_device = depth

        written = stop + spare if count else stop
        pages_needed = -(-max(written, stop + depth) // page_size)  # rounded up
        self._pages.extend(allocation, pages_needed - len(allocation.pages))
        if self._windows is not None:
            self._windows.extend(allocation, written)

        is_drafters_prompt = self.depth is not None and not chunk.is_decode
        if not (count or slack or depth or is_drafters_prompt):
            return None
        return Run(sequence, sequence.request_slot, count, slack, depth)


def _with_guesses[S: Sequence](chunk: Chunk[S]) -> list[Chunk[S]]:
    """A chunk, and then one for each guess of its run."""
    run = chunk.run
    if run is None:
        return [chunk]
    positions = range(chunk.stop, chunk.stop + run.count)
    return [chunk, *(Chunk(chunk.sequence, at, at + 1, True, run, at - chunk.start) for at in positions)]
