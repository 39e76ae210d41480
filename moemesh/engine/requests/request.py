"""The two kinds of work that the engine does for a caller, and what each makes of a step's output."""

import hashlib
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from moemesh.engine.requests.banned_tokens import Bans, join_masks
from moemesh.engine.requests.options import Options
from moemesh.engine.requests.sampling_settings import pack_settings
from moemesh.engine.requests.speculation import Drafter
from moemesh.engine.results import Completion, Delta, FinishReason, TokenLogprob
from moemesh.engine.scheduling.sequences import Sequence
from moemesh.errors import MoemeshError
from moemesh.text.grammars.constraint import Constraint
from moemesh.text.reply import NOTHING, Piece, join
from moemesh.text.streaming.stream import TextStream

type Emit = Callable[[Any], None]  # takes each result, or an exception; called on the engine's thread


@dataclass(eq=False, slots=True)
class Request(Sequence):
    options: Options
    index: int  # among the caller's requests
    prompt_length: int = field(init=False)
    reads_trace: bool = field(init=False)
    settings: bytes = field(default=b"", init=False)  # for the sampler
    constraint: Constraint | None = field(default=None, kw_only=True)
    bans: Bans | None = field(default=None, kw_only=True)
    shares_prefixes: bool = field(default=True, kw_only=True)  # whether it may use and fill the prefix cache
    first_token_time: float | None = field(default=None, init=False)  # stays None if it samples nothing
    # These are set when it is submitted.
    emit: Emit = field(init=False, repr=False)
    rank_range: int = field(default=0, init=False)
    weight_version: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.prompt_length, self.reads_trace = len(self.tokens), self.options.return_experts
        uses_cache = self.shares_prefixes and not self.reads_trace  # cached pages keep no trace
        self.cache_space = () if uses_cache else None

    def banned(self, length: int) -> np.ndarray | None:
        """uint32 [vocab / 32]: the tokens that may not follow its first `length`."""
        grammar = None if self.constraint is None else self.constraint.banned
        return join_masks(grammar, self._own_bans(length))

    def _own_bans(self, length: int) -> np.ndarray | None:
        return None if self.bans is None else self.bans.after(length - self.prompt_length)

    def read(self, start: int, launched: Any, row: int, own: slice) -> bool:
        """If `reads_trace`: takes its own tokens of a step's trace, and says whether that has finished it."""
        raise NotImplementedError

    def abort(self) -> None:
        self.emit(MoemeshError("the request was aborted"))


@dataclass(eq=False, slots=True)
class Generation(Request):
    """Samples tokens. Emits a `Delta` for each if it is streamed, and otherwise only the last."""

    end_tokens: frozenset[int]
    text_stream: TextStream | None
    is_streamed: bool = False
    masks_to_watch: int = 0
    drafter: Drafter | None = None
    _is_quiet: bool = False  # nobody looks at its further tokens until the end, so they are decoded together then
    _pieces: list[Piece] = field(default_factory=list)  # one for each token until then
    _experts: list[np.ndarray] = field(default_factory=list)
    _logprobs: list[TokenLogprob] | None = None

    def __post_init__(self) -> None:
        Request.__post_init__(self)  # a dataclass with slots cannot use `super()`
        key = _random_key(self.options.seed, self.tokens, self.index % self.options.n)
        self.settings = pack_settings(self.options, self.prompt_length, key)
        self._logprobs = None if self.options.logprobs is None else []

    @property
    def is_regular(self) -> bool:
        has_mask = self.constraint is not None or self._own_bans(self.length) is not None
        return self.drafter is None and not (has_mask or self.reads_trace or self.options.logit_bias)

    def read(self, start: int, launched: Any, row: int, own: slice) -> bool:
        if start == 0:  # again, after a preemption
            self._experts.clear()
        self._experts.append(launched.experts(row, own))
        return False

    def accept(self, token: int, launched: Any, row: int, column: int) -> bool:
        """Takes the token that was just recorded, and says whether it was the last."""
        is_end = token in self.end_tokens
        is_full = len(self.tokens) == self.max_length
        stream = self.text_stream
        if self._is_quiet and not is_end and not is_full:
            return False
        if self._logprobs is not None:
            self._logprobs.append(launched.logprob(row, column, self.options.logprobs))
        if self.first_token_time is None:
            self.first_token_time = time.monotonic()
        piece = NOTHING if stream is None or is_end or self._is_quiet else stream.add(token)
        if is_end or (stream is not None and stream.stop) or (self.constraint and self.constraint.accept(token)):
            return self._finish(piece, [token], "stop")
        if is_full:
            return self._finish(piece, [token], "length")
        self._pieces.append(piece)
        if self.is_streamed:
            self._emit_piece(piece, [token], None)
        elif self._logprobs is None and self.constraint is None and self.drafter is None:
            self._is_quiet = stream is None or stream.is_plain
        if self.drafter is not None:
            self.drafts = self.drafter.propose()
        return False

    def abort(self) -> None:
        self._finish(Piece(), [], "abort")

    def _finish(self, piece: Piece, token_ids: list[int], reason: FinishReason) -> bool:
        stream = self.text_stream
        if stream is not None and self._is_quiet:
            unread = self.tokens[self.prompt_length + len(self._pieces) :]
            piece = stream.add_plain(unread[:-1] if token_ids and unread[-1] in self.end_tokens else unread)
        if stream is not None:
            piece = join([piece, stream.finish(is_complete=reason == "stop")])
        self._pieces.append(piece)
        whole = join(self._pieces)
        generated = self.tokens[self.prompt_length :]
        stop = (stream and stream.stop) or next((token for token in token_ids if token in self.end_tokens), None)
        reason = "stop" if stop is not None else reason
        reasoned = max((count for count, piece in enumerate(self._pieces, 1) if piece.reasoning), default=0)
        completion = Completion(
            text=whole.text,
            reasoning=whole.reasoning or None,
            tool_calls=list(whole.tool_calls),
            token_ids=generated,
            finish_reason="tool_calls" if whole.tool_calls and reason == "stop" else reason,
            stop=stop,
            logprobs=self._logprobs,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.reused or 0,
            reasoning_tokens=min(reasoned, len(generated)),
            weight_version=self.weight_version,
            experts=np.concatenate(self._experts) if self._experts else None,
        )
        self._emit_piece(piece, token_ids, completion)
        return True

    def _emit_piece(self, piece: Piece, token_ids: list[int], completion: Completion | None) -> None:
        self.emit(
            Delta(
                index=self.index,
                text=piece.text,
                reasoning=piece.reasoning,
                tool_calls=list(piece.tool_calls),
                token_ids=token_ids,
                logprobs=self._logprobs and self._logprobs[len(self._logprobs) - len(token_ids) :],
                completion=completion,
            )
        )


@dataclass(eq=False, slots=True)
class PoolingRequest(Request):
    """Samples nothing. Emits itself once it has `result`, from the final hidden states.

    That is float32 [tokens, hidden]; or with `pooling`, one vector of unit length.
    """

    pooling: str | None = None
    _chunks: list[np.ndarray] = field(default_factory=list)

    def __post_init__(self) -> None:
        Request.__post_init__(self)
        self.reads_trace = True
        self.cache_space = None

    def read(self, start: int, launched: Any, row: int, own: slice) -> bool:
        hidden = launched.hidden[row, own]
        if start == 0:  # again, after a preemption
            self._chunks.clear()
        is_finished = start + len(hidden) == len(self.tokens)
        if self.pooling is None:
            self._chunks.append(hidden)
        elif self.pooling == "mean" or is_finished:
            self._chunks.append(hidden[0 if self.pooling == "mean" else -1 :].sum(0, keepdims=True))
        if is_finished:
            self.emit(self)
        return is_finished

    @property
    def result(self) -> np.ndarray:
        states = np.concatenate(self._chunks)
        return states if self.pooling is None else states.sum(0) / (np.linalg.norm(states.sum(0)) or 1)


def _random_key(seed: int | None, prompt: list[int], choice: int) -> np.ndarray:
    """uint32 [2]. With a seed, it follows from the prompt and from which of its n completions this is."""
    if seed is None:
        return np.random.SeedSequence().generate_state(2)
    digest = hashlib.blake2b(array("i", prompt), digest_size=8).digest()
    return np.random.SeedSequence(seed, spawn_key=[choice, int.from_bytes(digest)]).generate_state(2)
