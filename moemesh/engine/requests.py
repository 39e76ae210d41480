"""The two kinds of work that the engine does for a caller, and what each makes of a step's output."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from moemesh.engine.options import Options
from moemesh.engine.results import Completion, Delta, FinishReason, TokenLogprob
from moemesh.engine.sampler import Draws, pack_settings
from moemesh.engine.scheduler import Sequence
from moemesh.text.stream import Piece, TextStream, join


@dataclass(eq=False)
class Request(Sequence):
    options: Options
    emit: Callable[[Any], None]  # takes each result, or an exception; called on the engine's thread

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.settings = b""  # for the sampler


@dataclass(eq=False)
class Generation(Request):
    """Samples tokens. Emits a `Delta` for each if it is streamed, and otherwise only the last."""

    index: int  # among the caller's completions
    end_tokens: frozenset[int]
    text_stream: TextStream | None
    is_streamed: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        # Each of the n completions has its own key, whichever prompts it is batched with.
        entropy = np.random.SeedSequence(self.options.seed, spawn_key=[self.index % self.options.n])
        self.settings = pack_settings(self.options, self.prompt_length, entropy.generate_state(2))
        self._pieces: list[Piece] = []
        self._logprobs: list[TokenLogprob] | None = None if self.options.logprobs is None else []

    def accept(self, draws: Draws, column: int) -> bool:
        """Takes the token that was just recorded, and says whether it was the last."""
        token, stream = self.tokens[-1], self.text_stream
        if self._logprobs is not None:
            top = zip(draws.top_tokens[column].tolist(), draws.top_logprobs[column].tolist(), strict=True)
            best = dict(list(top)[: self.options.logprobs])
            self._logprobs.append(TokenLogprob(token_id=token, logprob=float(draws.logprobs[column]), top=best))
        is_end, is_full = token in self.end_tokens, len(self.tokens) == self.max_length
        piece = stream.add(token) if stream and not is_end else Piece()
        if stream and (is_end or is_full):
            piece = join([piece, stream.finish()])
        self._pieces.append(piece)
        is_stopped = is_end or (stream is not None and stream.stopped)
        completion = self._completion("stop" if is_stopped else "length") if is_stopped or is_full else None
        if completion or self.is_streamed:
            logprobs = self._logprobs and self._logprobs[-1:]
            self.emit(
                Delta(index=self.index, **piece._asdict(), token_ids=[token], logprobs=logprobs, completion=completion)
            )
        return completion is not None

    def _completion(self, reason: FinishReason) -> Completion:
        whole = join(self._pieces)
        return Completion(
            text=whole.text,
            reasoning=whole.reasoning or None,
            token_ids=self.tokens[self.prompt_length :],
            finish_reason=reason,
            logprobs=self._logprobs,
            prompt_tokens=self.prompt_length,
        )


@dataclass(eq=False)
class Reading(Request):
    """Samples nothing. Emits the final hidden states of all its tokens, float32 [tokens, hidden]."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._chunks: list[np.ndarray] = []

    def accept(self, start: int, hidden: np.ndarray) -> bool:
        """Takes one chunk's states, and says whether it was the last."""
        if start == 0:  # again, after a preemption
            self._chunks.clear()
        self._chunks.append(hidden)
        is_finished = start + len(hidden) == len(self.tokens)
        if is_finished:
            self.emit(np.concatenate(self._chunks))
        return is_finished
