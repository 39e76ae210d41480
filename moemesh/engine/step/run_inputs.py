"""What the devices are told of a step's runs, beside the input of its forward pass."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from moemesh.engine.requests.request import Request
from moemesh.engine.scheduling.sequences import RowBatch
from moemesh.engine.step.inputs import ON_DEVICE, Bucket, Step, field_cutter

NO_PAGE = -1


class RunInput[A](NamedTuple):
    """One data row's fields, in their order after its `RowInput`. An entry that is in no run has the defaults."""

    offsets: A  # [sequences]: each entry's index in its run
    counts: A  # [sequences]: the guesses of its run
    slacks: A  # [sequences]: its run's `slack`
    next_tokens: A  # [sequences]: the token after a chunk that does not sample; otherwise `ON_DEVICE`
    pages: A  # [sequences, pages_ahead]: at a run's first entry, its pages from the one of its last query on
    window_pages: A | None  # likewise; None for a model without any
    # The runs after which the drafter guesses come first in these two.
    drafted_entries: A  # [sequences]: the first entry of each
    depths: A  # [sequences]: 0 for padding


@dataclass(frozen=True)
class RunLayout:
    """A bucket's packed input in a step whose runs the devices resolve: a `RowInput`, and then a `RunInput`."""

    bucket: Bucket
    most_guesses: int  # of the drafter; 0 without one
    page_size: int

    @property
    def pages_ahead(self) -> int:
        """How many pages a run can touch. Its slack, its guesses and the next ones can each be the most."""
        return (self.page_size + 3 * self.most_guesses) // self.page_size + 1

    @property
    def packed_length(self) -> int:
        tables = 1 + self.bucket.has_window
        return self.bucket.packed_length + (6 + tables * self.pages_ahead) * self.bucket.sequences

    def unpack[A: (np.ndarray, jax.Array)](self, packed: A) -> RunInput[A]:
        """As `Bucket.unpack`, for the fields that follow those."""
        take = field_cutter(packed, self.bucket.packed_length)
        sequences = self.bucket.sequences
        return RunInput(
            offsets=take(sequences),
            counts=take(sequences),
            slacks=take(sequences),
            next_tokens=take(sequences),
            pages=take(sequences, self.pages_ahead),
            window_pages=take(sequences, self.pages_ahead) if self.bucket.has_window else None,
            drafted_entries=take(sequences),
            depths=take(sequences),
        )


def pack_runs(step: Step, layout: RunLayout, packed_step: np.ndarray) -> np.ndarray:
    """int32 [rows, layout.packed_length]: what `pack_step` gave, and then the runs."""
    packed = np.zeros((len(step), layout.packed_length), np.int32)
    packed[:, : layout.bucket.packed_length] = packed_step
    for row, batch in zip(packed, step, strict=True):
        _fill_runs(layout.unpack(row), batch, layout)
    return packed


def pack_cuts(step: Step, bucket: Bucket) -> np.ndarray | None:
    """int32 [rows, sequences]: how many of the last guesses of each entry's run may not be kept. None if all may."""
    if all(len(run.guesses) == run.count for batch in step for run in batch.runs):
        return None
    packed = np.zeros((len(step), bucket.sequences), np.int32)
    for row, batch in zip(packed, step, strict=True):
        for column, chunk in enumerate(batch.chunks, len(batch.decodes)):
            if chunk.run is not None:
                row[column] = chunk.run.count - len(chunk.run.guesses)
    return packed


def _fill_runs(inputs: RunInput[np.ndarray], batch: RowBatch[Request], layout: RunLayout) -> None:
    inputs.next_tokens[:] = ON_DEVICE
    inputs.pages[:] = NO_PAGE
    if inputs.window_pages is not None:
        inputs.window_pages[:] = NO_PAGE

    entries = slice(len(batch.decodes), len(batch.decodes) + len(batch.chunks))
    runs = [chunk.run for chunk in batch.chunks]
    inputs.offsets[entries] = [chunk.offset for chunk in batch.chunks]
    inputs.counts[entries] = [0 if run is None else run.count for run in runs]
    inputs.slacks[entries] = [0 if run is None else run.slack for run in runs]

    drafted = 0
    for column, chunk in enumerate(batch.chunks, entries.start):
        if chunk.run is None or chunk.offset:
            continue
        request = chunk.sequence
        if not chunk.samples and chunk.stop < len(request.tokens):
            inputs.next_tokens[column] = request.tokens[chunk.stop]
        if chunk.run.depth:
            inputs.drafted_entries[drafted] = column
            inputs.depths[drafted] = chunk.run.depth
            drafted += 1

        first_page = (chunk.stop - 1) // layout.page_size
        ahead = slice(first_page, first_page + layout.pages_ahead)
        pages = request.pages[ahead]
        inputs.pages[column, : len(pages)] = pages
        if inputs.window_pages is not None:
            window_pages = request.window_pages[ahead]
            inputs.window_pages[column, : len(window_pages)] = window_pages
