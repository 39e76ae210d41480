"""`/v1/chat/completions` and `/v1/completions`."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from aiohttp import web

from moemesh import checks
from moemesh.engine.requests.options import CHAT_OPTION_NAMES, MAX_LOGPROBS, Options, resolve_options
from moemesh.engine.requests.prompts import is_batch
from moemesh.engine.results import Completion, Delta, TokenLogprob
from moemesh.serve.http.encoding import array_of
from moemesh.serve.http.openai.shapes import SAMPLING_FIELDS, chat_logprobs, sampling_options
from moemesh.serve.http.openai.text_logprobs import Echo, PlacedToken, TokenPlacer, echo_of, text_logprobs
from moemesh.serve.http.wire import Json, as_object, read_body, required, send_events, send_json
from moemesh.serve.jobs import Job, completions_of
from moemesh.serve.service import GenerateInput, Service
from moemesh.text.tokenizers.base import TokenizerBackend

_COMMON = (*SAMPLING_FIELDS, "model", "stream", "stream_options", "logprobs", "response_format")
_CHAT = (*_COMMON, *CHAT_OPTION_NAMES, "messages", "max_completion_tokens", "top_logprobs", "chat_template_kwargs")
_COMPLETION = (*_COMMON, "prompt", "echo")
_CHUNKS_PER_WRITE = 16  # of those that are ready; none waits for another
_NO_ECHO = Echo()
_RUNNING_USAGE = "continuous_usage_stats"
_STREAM_OPTIONS = {"include_usage", _RUNNING_USAGE, "include_obfuscation"}


async def chat(service: Service, request: web.Request) -> web.StreamResponse:
    body = await read_body(service, request, _CHAT, modalities=["text"])
    options = await service.threads.run(sampling_options, service, body, body.get("response_format"))
    options |= {name: body.get(name) for name in CHAT_OPTION_NAMES}
    options["template_options"] = _template_options(body)
    options["max_tokens"] = body.get("max_completion_tokens", options.get("max_tokens"))
    top = body.get("top_logprobs", 0)
    if checks.flag("logprobs", body.get("logprobs", bool(top))):
        options["logprobs"] = checks.integer("top_logprobs", top, 0, MAX_LOGPROBS)
    elif top:
        service.note_ignored("top_logprobs, beside logprobs=false,", top)
    answer = _ChatAnswer(service, body)
    messages = required(body, "messages")
    async with service.generate(
        GenerateInput([messages], options, is_chat=True, is_streamed=answer.is_streamed)
    ) as job:
        return await answer.send(request, job, job.size)


async def complete(service: Service, request: web.Request) -> web.StreamResponse:
    body = await read_body(service, request, _COMPLETION, best_of=1, suffix="")
    options = await service.threads.run(sampling_options, service, body, body.get("response_format"))
    options["logprobs"] = body.get("logprobs")
    prompt = required(body, "prompt")
    prompts = prompt if is_batch(prompt) else [prompt]
    answer = _TextAnswer(service, body)
    echoes = checks.flag("echo", body.get("echo", False))
    if echoes and type(options.get("max_tokens")) is int and options["max_tokens"] == 0:
        return await _only_echo(service, request, answer, prompts, options | {"max_tokens": None})
    async with service.admit_generations(GenerateInput(prompts, options, is_streamed=answer.is_streamed)) as job:
        checked = job.requests[0].options
        if echoes:
            await answer.prepare_echoes(job, prompts, checked)
        service.start(job)
        return await answer.send(request, job, checked.n)


async def _only_echo(
    service: Service, request: web.Request, answer: "_TextAnswer", prompts: list[Any], options: Json
) -> web.StreamResponse:
    """This is how evaluation harnesses score a text. Nothing is generated, so a prompt may fill the context."""
    size = GenerateInput(prompts, options).count_sequences()
    checked = await service.threads.run(resolve_options, options, {}, service.core.facts.vocab_size)
    build = partial(service.core.admit_echoes, prompts, checked)
    async with service.admit(build, size) as job:  # which never starts
        token_ids = [reading.tokens for reading in job.requests[:: checked.n]]
        experts = await service.routed_experts(token_ids, checked.adapter) if checked.return_experts else None
        versions = await answer.prepare_echoes(job, prompts, checked)
        for index in range(size):
            number = index // checked.n
            empty: Json = {"text": "", "token_ids": [], "logprobs": None if checked.logprobs is None else []}
            completion = Completion(
                **empty,
                finish_reason="length",
                prompt_tokens=len(token_ids[number]),
                weight_version=versions[number],
                experts=experts[number] if experts else None,
            )
            service.jobs.deliver(job, Delta(index=index, **empty, completion=completion))
        return await answer.send(request, job, checked.n)


def _template_options(body: Json) -> Any:
    names = [name for name in ("template_options", "chat_template_kwargs") if name in body]
    if len(names) < 2:
        return body[names[0]] if names else None
    return as_object(names[0], body[names[0]]) | as_object(names[1], body[names[1]])


@dataclass
class _Usage:
    prompt: int = 0
    cached: int = 0
    generated: int = 0
    reasoning: int = 0

    def add(self, completion: Completion, *, counts_prompt: bool) -> None:
        """A prompt counts once, however many completions it has."""
        self.generated += completion.completion_tokens
        self.reasoning += completion.reasoning_tokens
        if counts_prompt:
            self.prompt += completion.prompt_tokens
            self.cached += completion.cached_tokens

    def to_json(self) -> Json:
        return _token_counts(self.prompt, self.generated) | {
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        }


class _Answer(ABC):
    """The two routes differ only in the shape of a choice."""

    names: tuple[str, str, str]  # the start of its id, and its object's name when whole and when streamed

    def __init__(self, service: Service, body: Json) -> None:
        self.service = service
        self.tokenizer = service.core.prompts.tokenizer_backend
        self.is_streamed = checks.flag("stream", body.get("stream", False))
        given = as_object("stream_options", body.get("stream_options", {}))
        self._ends_with_usage = checks.loose_flag("include_usage", given.get("include_usage") or False)
        self._has_running_usage = checks.loose_flag(_RUNNING_USAGE, given.get(_RUNNING_USAGE) or False)
        unknown = given.keys() - _STREAM_OPTIONS
        if unknown:
            service.note_ignored("stream_options", min(unknown))
        self._head = {
            "id": f"{self.names[0]}-{secrets.token_hex(12)}",
            "object": self.names[2 if self.is_streamed else 1],
            "created": int(time.time()),
            "model": body.get("model") or service.name,
        }

    @abstractmethod
    def whole(self, index: int, completion: Completion) -> Json: ...

    def opening(self) -> Json | None:
        """What a streamed choice begins with. It goes out with the first token, since load generators time it."""
        return None

    @abstractmethod
    def piece(self, delta: Delta) -> Json | None:
        """None if there is nothing to say."""

    async def send(self, request: web.Request, job: Job[Delta], n: int) -> web.StreamResponse:
        if self.is_streamed:
            return await send_events(self.service, request, self._chunks(job, n), lambda error: error)
        completions = await completions_of(job)
        usage = _Usage()
        for index, completion in enumerate(completions):
            usage.add(completion, counts_prompt=index % n == 0)

        def choice(index: int) -> Json:
            return {"index": index, **self.whole(index, completions[index]), **_ending(completions[index])}

        choices = array_of(choice, range(len(completions)), at_once=1)
        return await send_json(request, self._head | {"choices": choices, "usage": usage.to_json()})

    async def _chunks(self, job: Job[Delta], n: int) -> AsyncIterator[list[Json | str]]:
        head = self._head | ({"usage": None} if self._ends_with_usage else {})
        prompt_lengths = [request.prompt_length for request in job.requests]
        generated: dict[int, int] = {}  # by each choice that has begun
        usage = _Usage()

        def chunk(index: int, choice: Json) -> Json:
            event = head | {"choices": [{"index": index, "finish_reason": None, **choice}]}
            if self._has_running_usage:
                event["usage"] = _token_counts(prompt_lengths[index], generated[index])
            return event

        chunks: list[Json | str] = []
        async for delta in job:
            index = delta.index
            if index not in generated:
                generated[index] = 0
                if opening := self.opening():
                    chunks.append(chunk(index, opening))
            generated[index] += len(delta.token_ids)
            piece = self.piece(delta)
            if piece is not None and delta.completion:
                usage.add(delta.completion, counts_prompt=index % n == 0)
                piece |= _ending(delta.completion)
            if piece is not None:
                chunks.append(chunk(index, piece))
            if job.outputs.empty() or job.has_failed or len(chunks) >= _CHUNKS_PER_WRITE:
                yield chunks
                chunks = []
        if self._ends_with_usage:
            chunks.append(head | {"choices": [], "usage": usage.to_json()})
        yield [*chunks, "[DONE]"]


class _ChatAnswer(_Answer):
    names = ("chatcmpl", "chat.completion", "chat.completion.chunk")

    def __init__(self, service: Service, body: Json) -> None:
        super().__init__(service, body)
        self._calls_begun: dict[int, int] = defaultdict(int)  # in each choice

    def whole(self, index: int, completion: Completion) -> Json:
        return {"message": completion.message | {"refusal": None}, "logprobs": self._logprobs(completion.logprobs)}

    def opening(self) -> Json:
        """A chunk of its own, because OpenAI's client counts the log-probabilities of a first chunk twice."""
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def piece(self, delta: Delta) -> Json | None:
        change: Json = {}
        if delta.text:
            change["content"] = delta.text
        if delta.reasoning:
            change["reasoning_content"] = delta.reasoning
        for call in delta.tool_calls:
            part: Json = {"index": call.index, "function": {"arguments": call.arguments}}
            if call.index == self._calls_begun[delta.index]:  # clients join up every string that they get
                self._calls_begun[delta.index] += 1
                part |= {"id": call.id, "type": "function", "function": {"name": call.name, **part["function"]}}
            change.setdefault("tool_calls", []).append(part)
        if change or delta.logprobs or delta.completion:
            return {"delta": change, "logprobs": self._logprobs(delta.logprobs)}
        return None

    def _logprobs(self, steps: list[TokenLogprob] | None) -> Json | None:
        return None if steps is None else {"content": chat_logprobs(self.tokenizer, steps), "refusal": None}


class _TextAnswer(_Answer):
    names = ("cmpl", "text_completion", "text_completion")

    def __init__(self, service: Service, body: Json) -> None:
        super().__init__(service, body)
        self._echoes: list[Echo] = []  # of each choice
        self._streams: dict[int, _TextChoice] = {}

    async def prepare_echoes(self, job: Job[Delta], prompts: list[Any], options: Options) -> list[int]:
        """Returns the version of the weights that scored each prompt."""
        service = self.service
        token_ids = [request.tokens for request in job.requests[:: options.n]]
        scored: Sequence[tuple[list[TokenLogprob] | None, int]]
        if options.logprobs is None:
            scored = [(None, service.core.weight_version)] * len(prompts)
        else:
            scored = await service.score(token_ids, options.logprobs, options.adapter)
            job.scored_tokens = sum(map(len, token_ids))
            job.on_release = self._echoes.clear
        for prompt, tokens, (scores, _) in zip(prompts, token_ids, scored, strict=True):
            self._echoes += [await service.threads.run(echo_of, self.tokenizer, prompt, tokens, scores)] * options.n
        return [version for _, version in scored]

    def whole(self, index: int, completion: Completion) -> Json:
        return self._new_choice(index).add(completion.text, completion.logprobs, is_last=True)

    def piece(self, delta: Delta) -> Json | None:
        is_first = delta.index not in self._streams
        if is_first:
            self._streams[delta.index] = self._new_choice(delta.index)
        is_last = delta.completion is not None
        choice = self._streams[delta.index].add(delta.text, delta.logprobs, is_last=is_last)
        has_tokens = choice["logprobs"] and choice["logprobs"]["tokens"]
        return choice if is_first or is_last or choice["text"] or has_tokens else None

    def _new_choice(self, index: int) -> "_TextChoice":
        return _TextChoice(self.tokenizer, self._echoes[index] if self._echoes else _NO_ECHO)


class _TextChoice:
    """Its offsets count from the start of its whole text, however that is cut into chunks."""

    def __init__(self, tokenizer: TokenizerBackend | None, echo: Echo) -> None:
        self._tokenizer = tokenizer
        self._unsent_echo = echo
        self._length = len(echo.text)
        self._placer = TokenPlacer(self._tokenizer, self._length)
        self._unsent: deque[PlacedToken] = deque()  # those past the text so far, which may be part of a stop string

    def add(self, text: str, steps: list[TokenLogprob] | None, *, is_last: bool) -> Json:
        echo = self._unsent_echo
        self._unsent_echo = _NO_ECHO
        if steps is None:
            return {"text": echo.text + text, "logprobs": None}
        self._length += len(text)
        self._unsent.extend(self._placer.place(step.token_id, step) for step in steps)
        tokens = []
        while self._unsent and self._unsent[0].offset <= self._length:
            tokens.append(self._unsent.popleft())
        if is_last:
            tokens += [token._replace(offset=self._length) for token in self._unsent]
        return {"text": echo.text + text, "logprobs": text_logprobs(self._tokenizer, echo.tokens, tokens)}


def _ending(completion: Completion) -> Json:
    ending: Json = {"finish_reason": completion.finish_reason, "weight_version": completion.weight_version}
    if completion.experts is not None:
        ending["experts"] = array_of(np.ndarray.tolist, completion.experts)
    return ending


def _token_counts(prompt: int, generated: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
