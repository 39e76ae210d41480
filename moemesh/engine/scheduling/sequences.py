"""A sequence as the scheduler sees it, and the two forms that its work takes in a step."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

NO_REQUEST_SLOT = -1


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # the prompt, then the sampled tokens that have reached the host
    max_length: int  # nothing is sampled once the sequence is this long
    cache_space: Hashable = field(default=(), init=False)  # as in `Lease`
    runs_ahead: bool = field(default=True, init=False)  # whether it may run a token that the host has not seen
    is_held: bool = field(default=False, init=False)  # it keeps its place, but does not run, ahead or otherwise
    is_over: bool = field(default=False, init=False)  # it has been removed
    # These two mean nothing while it is in a `DecodeBatch`, which sets them as it leaves.
    in_flight: int = field(default=0, init=False)  # tokens that launched steps will sample
    cached: int = field(default=0, init=False)  # tokens whose cache entries launched steps will have written
    reused: int | None = field(default=None, init=False)  # tokens that it found cached; None until it has started
    pages: list[int] = field(default_factory=list, init=False)
    request_slot: int = field(default=NO_REQUEST_SLOT, init=False)
    drafts: list[int] = field(default_factory=list, init=False)  # guesses of the tokens that follow `tokens`
    stops_to_save: list[int] = field(default_factory=list, init=False)  # where its recurrent state is worth keeping

    @property
    def is_regular(self) -> bool:
        """Whether it will always run ahead, and never be held or have drafts, so that it can join a `DecodeBatch`."""
        return False

    @property
    def length(self) -> int:
        return len(self.tokens) + self.in_flight

    @property
    def tokens_to_run(self) -> int:
        """The last token that a sequence may sample is never run."""
        must_wait = self.is_held or (
            self.in_flight and (self.length == self.max_length or self.drafts or not self.runs_ahead)
        )
        return 0 if must_wait else self.length - self.cached

    def record(self, token: int) -> None:
        self.tokens.append(token)
        self.in_flight -= 1


@dataclass(slots=True)
class Chunk[S: Sequence]:
    """The tokens of one sequence in one step."""

    sequence: S
    start: int
    stop: int
    samples: bool  # whether the step's draw is the sequence's next token
    draft: int | None = None  # its one token, if that is only a guess


@dataclass(slots=True)
class Decodes[S: Sequence]:
    """Sequences that each run the token that they drew last, and draw the next. The shortest come first."""

    sequences: list[S]
    request_slots: np.ndarray  # int [sequences]
    positions: np.ndarray  # of the token
    pages: np.ndarray  # that hold that position

    def __len__(self) -> int:
        return len(self.sequences)


@dataclass(slots=True)
class Work[S: Sequence]:
    """What one data row runs in one step."""

    decodes: Decodes[S]
    chunks: list[Chunk[S]]

    @property
    def sequences(self) -> list[S]:
        return self.decodes.sequences + [chunk.sequence for chunk in self.chunks]

    @property
    def tokens(self) -> int:
        return len(self.decodes) + sum(chunk.stop - chunk.start for chunk in self.chunks)
