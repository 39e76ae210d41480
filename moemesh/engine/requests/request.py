"""What every request has. The kinds are `GenerationRequest`, `PoolingRequest` and `ScoringRequest`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from moemesh.engine.requests.banned_tokens import Bans, join_masks
from moemesh.engine.requests.options import Options
from moemesh.engine.requests.prompt_scores import PromptScores
from moemesh.engine.results import TokenLogprob
from moemesh.engine.scheduling.sequences import Sequence
from moemesh.errors import Aborted, MoemeshError
from moemesh.text.grammars.constraint import Constraint

# Takes each of a request's outputs, or the error that failed it. It is called on the engine's thread.
type Emit[Output] = Callable[[Output | MoemeshError], None]


class StepOutput(Protocol):
    """What a finished step computed in one data row. A *column* is a sequence's index in that row's batch."""

    def logprob(self, column: int, alternatives: int) -> TokenLogprob:
        """The log-probability of a sequence's sampled token, and of this many of the likeliest."""

    def hidden(self, tokens: slice) -> np.ndarray:
        """float32 [tokens, hidden]: the final hidden states of some of the batch's tokens."""

    def experts(self, tokens: slice) -> np.ndarray:
        """int32 [tokens, moe_layers, top_k]: the experts that some of the batch's tokens went to."""


@dataclass(eq=False, slots=True)
class Request[Output](Sequence):
    """A sequence with a caller, to whom it emits values of the type `Output`.

    Once it is submitted, only the engine's thread changes it.
    """

    options: Options
    index: int  # among the caller's requests
    constraint: Constraint | None = field(default=None, kw_only=True)  # its grammar, for structured output
    bans: Bans | None = field(default=None, kw_only=True)
    shares_prefixes: bool = field(default=True, kw_only=True)  # whether it may use and fill the prefix cache
    scores: PromptScores | None = field(default=None, kw_only=True)  # filled in before each `on_activations`

    # These follow from the fields above.
    prompt_length: int = field(init=False)
    needs_activations: bool = field(init=False)  # the hidden state or the experts of every one of its tokens
    settings: bytes = field(default=b"", init=False)  # for the sampler

    # The engine sets these, from its submission on.
    emit: Emit[Output] = field(init=False, repr=False)
    weight_version: int = field(default=0, init=False)
    adapter_version: int | None = field(default=None, init=False)
    rank_range: int = field(default=0, init=False)  # its adapter's part of the adapter pool
    first_token_time: float | None = field(default=None, init=False)  # stays None if it samples nothing
    masks_on_probation: int = field(default=0, init=False)  # how many more are made off the engine's thread

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.priority = self.options.priority
        self.needs_activations = self.options.return_experts or self.scores is not None
        if self.needs_activations or not self.shares_prefixes:
            self.cache_namespace = None  # cached pages keep no activations
        elif self.options.cache_salt is not None:
            self.cache_namespace = self.options.cache_salt

    @property
    def may_guess(self) -> bool:
        """Whether its grammar, if it has one, can make masks for guesses."""
        return self.constraint is None or (self.constraint.can_look_ahead and not self.masks_on_probation)

    def banned(self, length: int) -> np.ndarray | None:
        """uint32 [vocab / 32]: the tokens that may not follow its first `length`, of which some may be guesses."""
        by_grammar = None
        if self.constraint is not None and not self.is_finished:
            guesses = length - len(self.tokens)
            by_grammar = self.constraint.banned_ahead[guesses - 1] if guesses > 0 else self.constraint.banned
        return join_masks(by_grammar, self._banned_by_options(length))

    def on_token(self, token: int, output: StepOutput, column: int) -> bool:
        """Handles the sampled token that was just appended to `tokens`. Returns whether the request is finished."""
        raise NotImplementedError

    def on_activations(self, start: int, output: StepOutput, own_tokens: slice) -> bool:
        """If it `needs_activations`, takes those of its chunk. Returns whether the request is finished.

        Args:
            start: the position of the chunk's first token in the sequence.
            own_tokens: where the chunk is among the tokens of the row's batch.
        """
        raise NotImplementedError

    def abort(self) -> None:
        """Tells the caller that the request has been ended early."""
        self.emit(Aborted("the request was aborted"))

    def _banned_by_options(self, length: int) -> np.ndarray | None:
        if self.bans is None:
            return None
        return self.bans.after(length - self.prompt_length)
