"""SGLang's requests as the engine's options, and results as its responses. A field is honoured or refused."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import Message
from smg_grpc_proto.generated import sglang_scheduler_pb2 as proto

from moemesh import checks
from moemesh.engine.requests.options import MAX_LOGPROBS
from moemesh.engine.results import Completion, Delta, TokenLogprob
from moemesh.errors import InputError

# Any other field is refused, so one that a later protocol adds cannot be dropped in silence.
KNOWN_FIELDS = {
    "GenerateRequest": {
        *("request_id", "tokenized", "sampling_params", "stream", "require_reasoning", "lora_id"),
        *("return_logprob", "logprob_start_len", "top_logprobs_num", "data_parallel_rank"),
        *("timestamp", "log_metrics"),  # they change no answer
    },
    "SamplingParams": {
        *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
        *("max_new_tokens", "min_new_tokens", "stop", "stop_token_ids", "ignore_eos", "n", "logit_bias"),
        *("regex", "json_schema", "ebnf_grammar", "structural_tag", "stream_interval"),
        *("skip_special_tokens", "spaces_between_special_tokens", "no_stop_trim"),  # for the gateway, which decodes
    },
    "EmbedRequest": {"request_id", "tokenized", "data_parallel_rank", "token_type_ids", "sampling_params"},
}


def check_fields(message: Any) -> None:
    known = KNOWN_FIELDS[message.DESCRIPTOR.name]
    for descriptor, value in message.ListFields():
        is_empty = isinstance(value, Message) and not value.ByteSize()
        if descriptor.name not in known and not is_empty:
            raise InputError(f"{descriptor.name} is not supported")
    if getattr(message, "data_parallel_rank", 0) > 0:
        raise InputError("data_parallel_rank must be 0: this is one worker, which chooses the data row itself")
    if any(getattr(message, "token_type_ids", ())):
        raise InputError("token_type_ids is not supported")


def read_prompt(request: Any) -> list[int]:
    if not request.tokenized.input_ids:
        raise InputError("tokenized.input_ids is empty; this service takes token ids, not text")
    return list(request.tokenized.input_ids)


def read_sampling(request: Any, max_context: int) -> dict[str, Any]:
    """A number that is not set arrives as 0, which means "off". The gateway fills in the model's defaults."""
    given = request.sampling_params
    check_fields(given)
    options = {
        "temperature": given.temperature,
        "top_p": given.top_p or 1.0,
        "top_k": max(given.top_k, 0),
        "min_p": given.min_p,
        "frequency_penalty": given.frequency_penalty,
        "presence_penalty": given.presence_penalty,
        "repetition_penalty": given.repetition_penalty or 1.0,
        "n": given.n or 1,
        "max_tokens": max(given.max_new_tokens, 1) if given.HasField("max_new_tokens") else max_context,
        "min_tokens": given.min_new_tokens or None,
        "stop": list(given.stop) or None,
        "stop_token_ids": list(given.stop_token_ids),
        "ignore_eos": given.ignore_eos,
        "logit_bias": dict(given.logit_bias),
    }
    if request.return_logprob:
        options["logprobs"] = checks.integer("top_logprobs_num", max(request.top_logprobs_num, 0), 0, MAX_LOGPROBS)
    kind = given.WhichOneof("constraint")
    if kind not in (None, "structural_tag"):
        options[kind.removeprefix("ebnf_")] = getattr(given, kind)
    return options


def first_scored(request: Any) -> int | None:
    """Where the prompt's log-probabilities begin, if they are wanted."""
    if not request.return_logprob:
        return None
    start = request.logprob_start_len
    return start if 0 <= start < len(request.tokenized.input_ids) else None


def write_input_logprobs(tokens: Sequence[int], scores: Sequence[TokenLogprob]) -> Any:
    """As in SGLang, the first of the tokens has no score."""
    return proto.InputLogProbs(
        token_ids=tokens,
        token_logprobs=[{}, *({"value": score.logprob} for score in scores)],
        top_logprobs=[{}, *map(_write_top, scores)],
    )


@dataclass
class _Progress:
    """Of one choice."""

    tokens: int = 0
    reasoning_tokens: int = 0
    unsent_tokens: list[int] = field(default_factory=list)
    unsent_logprobs: list[TokenLogprob] = field(default_factory=list)


class Responses:
    """Turns one request's deltas into its responses."""

    def __init__(self, request: Any) -> None:
        given = request.sampling_params
        self._request = request
        self._only_prefills = given.HasField("max_new_tokens") and not given.max_new_tokens
        self._interval = given.stream_interval
        self._progress: dict[int, _Progress] = {}
        self.input_logprobs: Any = None

    def to(self, delta: Delta, cached_tokens: int) -> list[Any]:
        request_id = self._request.request_id
        responses = []
        if self._request.stream and not self._only_prefills and (chunk := self._chunk(delta, cached_tokens)):
            responses.append(proto.GenerateResponse(request_id=request_id, chunk=chunk))
        if delta.completion:
            complete = self._complete(delta.index, delta.completion)
            responses.append(proto.GenerateResponse(request_id=request_id, complete=complete))
        return responses

    def _chunk(self, delta: Delta, cached_tokens: int) -> Any:
        """None while tokens gather for `stream_interval`. The first goes at once."""
        progress = self._progress.setdefault(delta.index, _Progress())
        is_first = progress.tokens == 0
        progress.tokens += len(delta.token_ids)
        progress.unsent_tokens += delta.token_ids
        progress.unsent_logprobs += delta.logprobs or ()
        if delta.reasoning:
            progress.reasoning_tokens = progress.tokens
        is_due = is_first or delta.completion or len(progress.unsent_tokens) >= self._interval
        if not is_due or not progress.unsent_tokens:
            return None
        chunk = proto.GenerateStreamChunk(
            index=delta.index,
            token_ids=progress.unsent_tokens,
            output_logprobs=_write_logprobs(progress.unsent_logprobs or None),
            input_logprobs=self.input_logprobs if is_first else None,
            prompt_tokens=len(self._request.tokenized.input_ids),
            completion_tokens=progress.tokens,
            cached_tokens=cached_tokens,
            reasoning_tokens=progress.reasoning_tokens,
        )
        progress.unsent_tokens.clear()
        progress.unsent_logprobs.clear()
        return chunk

    def _complete(self, index: int, completion: Completion) -> Any:
        prompt = {
            "index": index,
            "prompt_tokens": completion.prompt_tokens,
            "cached_tokens": completion.cached_tokens,
            "input_logprobs": self.input_logprobs,
        }
        if self._only_prefills:
            reason = "abort" if completion.finish_reason == "abort" else "length"
            return proto.GenerateComplete(**prompt, finish_reason=reason)
        stop_field = "matched_stop_str" if isinstance(completion.stop, str) else "matched_token_id"
        return proto.GenerateComplete(
            **prompt,
            **{stop_field: completion.stop},
            output_ids=completion.token_ids,
            output_logprobs=_write_logprobs(completion.logprobs),
            finish_reason="stop" if completion.finish_reason == "tool_calls" else completion.finish_reason,
            completion_tokens=completion.completion_tokens,
            reasoning_tokens=completion.reasoning_tokens,
        )


def _write_logprobs(steps: list[TokenLogprob] | None) -> Any:
    if steps is None:
        return None
    return proto.OutputLogProbs(
        token_ids=[step.token_id for step in steps],
        token_logprobs=[step.logprob for step in steps],
        top_logprobs=map(_write_top, steps),
    )


def _write_top(step: TokenLogprob) -> Any:
    return proto.TopLogProbs(token_ids=list(step.top), values=list(step.top.values()))
