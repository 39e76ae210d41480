"""A sequence as the scheduler sees it, and the batch that the scheduler makes of sequences for each step."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

NO_REQUEST_SLOT = -1


@dataclass(eq=False, slots=True)
class Sequence:
    """The host launches a step before it reads the one before, so a sampled token is *in flight* for a while."""

    tokens: list[int]  # the prompt, then the sampled tokens that have reached the host
    max_length: int  # nothing is sampled once the sequence is this long

    # Its owner sets these.
    cache_namespace: Hashable = field(default=(), init=False)  # as in `PrefixCache`
    priority: int = field(default=0, init=False)  # lower goes first; once it is added, only the scheduler changes it
    runs_ahead: bool = field(default=True, init=False)  # whether it may run a token that is still in flight
    is_held: bool = field(default=False, init=False)  # if so it keeps its place, but does not run
    drafts: list[int] = field(default_factory=list, init=False)  # the host's guesses of the tokens that follow `tokens`

    # The scheduler sets these.
    is_finished: bool = field(default=False, init=False)  # it has been removed, for whatever reason
    cached_tokens: int | None = field(default=None, init=False)  # found in the prefix cache; None until it starts
    pages: list[int] = field(default_factory=list, init=False)
    window_pages: list[int] = field(default_factory=list, init=False)  # indexed alike; stale behind its window
    request_slot: int = field(default=NO_REQUEST_SLOT, init=False)
    save_points: list[int] = field(default_factory=list, init=False)  # lengths at which to keep its state and window

    guesses_on_device: int = field(default=0, init=False)  # that the launched steps' drafter will have made for it
    device_drafts: list[int] = field(default_factory=list, init=False)  # the latest such that have reached the host
    guesses_in_flight: int = field(default=0, init=False)  # that the devices may have kept, and the host has not taken

    # These two are stale while it is in a `DecodeBatch`, which sets them as it leaves. They count no guess in flight.
    tokens_in_flight: int = field(default=0, init=False)
    computed_tokens: int = field(default=0, init=False)  # whose cache entries the launched steps will have written

    @property
    def can_join_decode_batch(self) -> bool:
        """Whether it will always run ahead, and never be held or have drafts."""
        return False

    @property
    def most_guesses(self) -> int:
        """That a drafter on the devices may make for it at once."""
        return 0

    @property
    def has_started(self) -> bool:
        """Whether it has ever been scheduled, even if it has been preempted since."""
        return self.cached_tokens is not None

    @property
    def length(self) -> int:
        return len(self.tokens) + self.tokens_in_flight

    @property
    def tokens_to_run(self) -> int:
        """How many of its tokens the next step could run."""
        if self.is_held:
            return 0
        length = self.length
        if self.tokens_in_flight:
            is_last_token = length == self.max_length  # that one is sampled, but never run
            if is_last_token or self.drafts or not self.runs_ahead:
                return 0
        return length - self.computed_tokens

    def append_token(self, token: int) -> None:
        """Takes a sampled token that has reached the host."""
        self.tokens.append(token)
        self.tokens_in_flight -= 1

    def keep_guess(self) -> None:
        """Counts its last token as run, since a guess was that token. The one sampled after it is then in flight."""
        self.guesses_in_flight -= 1
        self.tokens_in_flight += 1
        if self.request_slot != NO_REQUEST_SLOT:  # it may have been preempted
            self.computed_tokens += 1


@dataclass(slots=True)
class Run[S: Sequence]:
    """A sequence's part in a step, where that has to do with guesses: its chunk, and then an entry for each guess.

    It is scheduled, settled once the step before has been read, and judged when its own step is.
    """

    sequence: S
    request_slot: int
    count: int  # its guesses
    slack: int  # the guesses of the step before that may be kept. Each one that is moves this run on by a position
    depth: int  # the guesses that the drafter makes after it
    guesses: list[int] = field(default_factory=list)  # once it is settled: those that may be kept
    kept: int | None = None  # once it is judged, which it never is if its sequence has finished before

    @property
    def proposed(self) -> list[int]:
        """All its guesses. A drafter's are known only when the step before has been read."""
        return (self.sequence.drafts or self.sequence.device_drafts)[: self.count]

    def settle(self, guesses: list[int]) -> None:
        """Lets the devices keep these first ones of the `proposed` guesses, and no more."""
        self.guesses = guesses
        self.sequence.guesses_in_flight = len(guesses)

    def judge(self, sampled: list[int]) -> int:
        """Counts the guesses that were kept, from the token that was sampled after each entry."""
        kept = 0
        while kept < len(self.guesses) and self.guesses[kept] == sampled[kept]:
            kept += 1
        self.kept = kept
        self.sequence.guesses_in_flight = kept
        return kept


@dataclass(slots=True)
class Chunk[S: Sequence]:
    """The positions from `start` to `stop` of one sequence, in one step."""

    sequence: S
    start: int
    stop: int
    samples: bool  # whether the token that the step samples after it is the sequence's next
    run: Run[S] | None = None
    offset: int = 0  # its index in that run. From 1 on, its one token is a guess

    @property
    def is_decode(self) -> bool:
        return self.samples and self.stop - self.start == 1

    def settle(self) -> None:
        """Takes its true position, once its run is settled. It samples only if its token may be kept."""
        assert self.run is not None
        if self.run.slack:
            self.start = len(self.sequence.tokens) - 1 + self.offset
            self.stop = self.start + 1
        if self.offset > len(self.run.guesses):
            self.samples = False


@dataclass(slots=True)
class Decodes[S: Sequence]:
    """Sequences that each run the token that they sampled last, and sample the next. The shortest come first."""

    sequences: list[S]
    request_slots: np.ndarray  # int [sequences]
    positions: np.ndarray  # int32 [sequences]: of the token that runs
    pages: np.ndarray  # int32 [sequences]: the page that holds that position
    window_pages: np.ndarray | None  # likewise; None for a model without windows

    def __len__(self) -> int:
        return len(self.sequences)


@dataclass(slots=True)
class RowBatch[S: Sequence]:
    """What one data row runs in one step: its `DecodeBatch`, and a chunk of each other sequence that runs."""

    decodes: Decodes[S]
    chunks: list[Chunk[S]]  # those of a run are adjacent, and in order
    runs: list[Run[S]] = field(default_factory=list)

    @property
    def sequences(self) -> list[S]:
        return self.decodes.sequences + [chunk.sequence for chunk in self.chunks]

    @property
    def token_count(self) -> int:
        return len(self.decodes) + sum(chunk.stop - chunk.start for chunk in self.chunks)
