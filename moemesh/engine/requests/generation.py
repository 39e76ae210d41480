"""A request that samples tokens, and builds its reply from them."""

import hashlib
import time
from array import array
from dataclasses import dataclass, field

import numpy as np

from moemesh.engine.requests.plain_tokens import PlainTokens
from moemesh.engine.requests.prompt_scores import PromptScores
from moemesh.engine.requests.request import Request, StepOutput
from moemesh.engine.requests.sampling_settings import pack_settings
from moemesh.engine.requests.speculation import Drafter
from moemesh.engine.results import Completion, Delta, FinishReason, TokenLogprob
from moemesh.text.reply import NOTHING, Piece, join
from moemesh.text.streaming.stream import TextStream


@dataclass(eq=False, slots=True)
class GenerationRequest(Request[Delta]):
    """Emits a `Delta` for each token if it is streamed, and otherwise only the last, which has the `Completion`."""

    end_tokens: frozenset[int]
    text_stream: TextStream | None  # None for a model without a tokenizer
    plain_tokens: PlainTokens
    is_streamed: bool = False
    is_prompt_truncated: bool = False
    drafter: Drafter | None = None

    # While `tokens` is shorter than this, the engine may skip `on_token` for one of `plain_tokens`. It then appends
    # the token, and emits its `Delta` if the request is streamed.
    plain_until: int = field(default=0, init=False)

    _defers_text: bool = False  # nobody looks at its further tokens until the end, so they are decoded together then
    _pieces: list[Piece] = field(default_factory=list)  # one for each token until then, once they have caught up
    _experts: list[np.ndarray] = field(default_factory=list)  # one for each chunk
    _routed_tokens: int = 0  # in all of those
    _logprobs: list[TokenLogprob] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.options.prompt_logprobs is not None:
            self.scores = PromptScores(1, len(self.tokens), self.options.prompt_logprobs)
        Request.__post_init__(self)  # a dataclass with slots cannot use `super()`
        key = _random_key(self.options.seed, self.tokens, self.index % self.options.n)
        self.settings = pack_settings(self.options, self.prompt_length, key)

    @property
    def can_join_decode_batch(self) -> bool:
        if self.drafter is not None or self.needs_activations or self.options.logit_bias:
            return False
        return self.constraint is None and self._banned_by_options(self.length) is None

    @property
    def most_guesses(self) -> int:
        return self.options.speculate if self.may_guess else 0

    def on_token(self, token: int, output: StepOutput, column: int) -> bool:
        is_end = token in self.end_tokens
        is_full = len(self.tokens) == self.max_length
        if self._defers_text and not is_end and not is_full:
            return False
        if self.plain_until:
            self._catch_up(len(self.tokens) - 1)

        alternatives = self.options.logprobs
        if alternatives is not None:
            self._logprobs.append(output.logprob(column, alternatives))
        if self.first_token_time is None:
            self.first_token_time = time.monotonic()

        stream = self.text_stream
        piece = NOTHING
        if stream is not None and not is_end and not self._defers_text:
            piece = stream.add(token)

        is_stop = is_end or (stream is not None and stream.stop is not None)
        if not is_stop and self.constraint is not None:
            is_stop = self.constraint.accept(token)  # true once the grammar is complete
        if is_stop or is_full:
            self._finish(piece, token, "stop" if is_stop else "length")
            return True

        self._pieces.append(piece)
        if self.is_streamed:
            self._emit_delta(piece, [token], None)
        if self.drafter is not None:
            drafts = self.drafter.propose()
            self.drafts = drafts if self.may_guess else []
        elif alternatives is None and self.constraint is None:
            self._defers_text = not self.is_streamed and (stream is None or stream.is_plain)
            takes_plain_tokens = stream is None or stream.is_settled or self._defers_text
            self.plain_until = self.max_length - 1 if takes_plain_tokens else 0
        return False

    def on_activations(self, start: int, output: StepOutput, own_tokens: slice) -> bool:
        if not self.options.return_experts:
            self.needs_activations = self.scores is not None and not self.scores.is_complete
            return False

        # After a preemption its tokens run again. The experts that its tokens were sampled with are the ones to keep.
        seen = self._routed_tokens - start
        if seen < own_tokens.stop - own_tokens.start:
            experts = output.experts(slice(own_tokens.start + seen, own_tokens.stop))
            self._experts.append(experts)
            self._routed_tokens += len(experts)
        return False

    def abort(self) -> None:
        """Gives the caller what has been generated so far."""
        if self.plain_until:
            self._catch_up(len(self.tokens))
        self._finish(Piece(), None, "abort")

    def _catch_up(self, length: int) -> None:
        """Notes the text of the plain tokens that it has been given, up to this length."""
        if not self._defers_text:
            skipped = self.tokens[self.prompt_length + len(self._pieces) : length]
            self._pieces += filter(None, map(self.plain_tokens.__getitem__, skipped))

    def _finish(self, piece: Piece, last_token: int | None, reason: FinishReason) -> None:
        """Emits the last `Delta`. `piece` is the text of `last_token`, which an aborted request lacks."""
        end_token = last_token if last_token in self.end_tokens else None
        stop: str | int | None = end_token

        stream = self.text_stream
        if stream is not None:
            if self._defers_text:
                undecoded = self.tokens[self.prompt_length + len(self._pieces) :]
                if end_token is not None:
                    undecoded.pop()
                piece = stream.add_plain(undecoded)
            held_back = stream.finish(is_complete=reason == "stop", end_token=end_token)
            piece = join([piece, held_back])
            if stream.stop is not None:  # even the text that was held back can complete a stop string
                stop = stream.stop
        self._pieces.append(piece)

        if stop is not None:
            reason = "stop"
        token_ids = [] if last_token is None else [last_token]
        self._emit_delta(piece, token_ids, self._completion(reason, stop))

    def _completion(self, reason: FinishReason, stop: str | int | None) -> Completion:
        whole = join(self._pieces)
        generated = self.tokens[self.prompt_length :]
        if whole.tool_calls and reason == "stop":
            reason = "tool_calls"

        reasoning_tokens = 0
        if whole.reasoning:
            reasoning_tokens = max(count for count, piece in enumerate(self._pieces, start=1) if piece.reasoning)

        prompt_logprobs = None
        if self.scores is not None and self.scores.is_complete:
            prompt_logprobs = self.scores.as_list(self.tokens)

        return Completion(
            text=whole.text,
            reasoning=whole.reasoning or None,
            tool_calls=list(whole.tool_calls),
            token_ids=generated,
            finish_reason=reason,
            stop=stop,
            logprobs=None if self.options.logprobs is None else self._logprobs,
            prompt_tokens=self.prompt_length,
            is_prompt_truncated=self.is_prompt_truncated,
            cached_tokens=self.cached_tokens or 0,
            reasoning_tokens=min(reasoning_tokens, len(generated)),
            weight_version=self.weight_version,
            adapter_version=self.adapter_version,
            prompt_logprobs=prompt_logprobs,
            experts=np.concatenate(self._experts) if self._experts else None,
        )

    def _emit_delta(self, piece: Piece, token_ids: list[int], completion: Completion | None) -> None:
        logprobs = None
        if self.options.logprobs is not None:
            logprobs = self._logprobs[len(self._logprobs) - len(token_ids) :]
        delta = Delta(
            index=self.index,
            text=piece.text,
            reasoning=piece.reasoning,
            tool_calls=list(piece.tool_calls),
            token_ids=token_ids,
            logprobs=logprobs,
            completion=completion,
        )
        self.emit(delta)


def _random_key(seed: int | None, prompt: list[int], completion_number: int) -> list[int]:
    """Two 32-bit words. With a seed, they follow from the prompt and from which of its n completions this is."""
    if seed is None:
        return np.random.SeedSequence().generate_state(2).tolist()
    digest = hashlib.blake2b(array("i", prompt), digest_size=8).digest()
    spawn_key = [completion_number, int.from_bytes(digest)]
    return np.random.SeedSequence(seed, spawn_key=spawn_key).generate_state(2).tolist()
