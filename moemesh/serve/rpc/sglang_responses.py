"""The engine's results as SGLang's responses."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from smg_grpc_proto.generated import sglang_scheduler_pb2 as proto

from moemesh.engine.results import Completion, Delta, TokenLogprob


def write_input_logprobs(tokens: Sequence[int], scores: Sequence[TokenLogprob]) -> proto.InputLogProbs:
    """As in SGLang, the first of the tokens has no score."""
    values = [{"value": score.logprob} for score in scores]
    alternatives = [_write_top(score) for score in scores]
    return proto.InputLogProbs(token_ids=tokens, token_logprobs=[{}, *values], top_logprobs=[{}, *alternatives])


@dataclass
class _Progress:
    """What one of the `n` completions has generated, and what of that is still to be sent."""

    tokens: int = 0
    reasoning_tokens: int = 0
    unsent_tokens: list[int] = field(default_factory=list)
    unsent_logprobs: list[TokenLogprob] = field(default_factory=list)


class ResponseWriter:
    """Turns one request's deltas into its responses."""

    def __init__(self, request: proto.GenerateRequest) -> None:
        params = request.sampling_params
        self._request = request
        self._only_prefills = params.HasField("max_new_tokens") and not params.max_new_tokens
        self._interval = params.stream_interval
        self._progress: dict[int, _Progress] = {}
        self.input_logprobs: proto.InputLogProbs | None = None

    def write(self, delta: Delta, cached_tokens: int) -> list[proto.GenerateResponse]:
        """Returns the responses that are due: a chunk of a stream, the whole of a finished completion, or both."""
        request_id = self._request.request_id
        responses = []
        if self._request.stream and not self._only_prefills:
            chunk = self._chunk(delta, cached_tokens)
            if chunk is not None:
                responses.append(proto.GenerateResponse(request_id=request_id, chunk=chunk))
        if delta.completion:
            complete = self._complete(delta.index, delta.completion)
            responses.append(proto.GenerateResponse(request_id=request_id, complete=complete))
        return responses

    def _chunk(self, delta: Delta, cached_tokens: int) -> proto.GenerateStreamChunk | None:
        """Returns None while tokens gather for `stream_interval`. The first token goes at once."""
        progress = self._progress.setdefault(delta.index, _Progress())
        is_first = progress.tokens == 0
        progress.tokens += len(delta.token_ids)
        progress.unsent_tokens += delta.token_ids
        if delta.logprobs:
            progress.unsent_logprobs += delta.logprobs
        if delta.reasoning:
            progress.reasoning_tokens = progress.tokens

        is_due = is_first or delta.completion or len(progress.unsent_tokens) >= self._interval
        if not is_due or not progress.unsent_tokens:
            return None
        chunk = proto.GenerateStreamChunk(
            index=delta.index,
            token_ids=progress.unsent_tokens,
            output_logprobs=_write_logprobs(progress.unsent_logprobs) if progress.unsent_logprobs else None,
            input_logprobs=self.input_logprobs if is_first else None,
            prompt_tokens=len(self._request.tokenized.input_ids),
            completion_tokens=progress.tokens,
            cached_tokens=cached_tokens,
            reasoning_tokens=progress.reasoning_tokens,
        )
        progress.unsent_tokens.clear()
        progress.unsent_logprobs.clear()
        return chunk

    def _complete(self, index: int, completion: Completion) -> proto.GenerateComplete:
        complete = proto.GenerateComplete(
            index=index,
            prompt_tokens=completion.prompt_tokens,
            cached_tokens=completion.cached_tokens,
            input_logprobs=self.input_logprobs,
        )
        if self._only_prefills:
            complete.finish_reason = "abort" if completion.finish_reason == "abort" else "length"
            return complete

        complete.finish_reason = "stop" if completion.finish_reason == "tool_calls" else completion.finish_reason
        complete.output_ids.extend(completion.token_ids)
        complete.completion_tokens = completion.completion_tokens
        complete.reasoning_tokens = completion.reasoning_tokens
        if completion.logprobs is not None:
            complete.output_logprobs.CopyFrom(_write_logprobs(completion.logprobs))
        if isinstance(completion.stop, str):
            complete.matched_stop_str = completion.stop
        elif completion.stop is not None:
            complete.matched_token_id = completion.stop
        return complete


def _write_logprobs(scores: list[TokenLogprob]) -> proto.OutputLogProbs:
    return proto.OutputLogProbs(
        token_ids=[score.token_id for score in scores],
        token_logprobs=[score.logprob for score in scores],
        top_logprobs=map(_write_top, scores),
    )


def _write_top(score: TokenLogprob) -> proto.TopLogProbs:
    return proto.TopLogProbs(token_ids=list(score.top), values=list(score.top.values()))
