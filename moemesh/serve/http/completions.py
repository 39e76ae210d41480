"""`/v1/chat/completions` and `/v1/completions`."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

from aiohttp import web

from moemesh import checks
from moemesh.engine.intake import CHAT_OPTION_NAMES
from moemesh.engine.options import MAX_LOGPROBS
from moemesh.engine.prompts import is_batch
from moemesh.engine.results import Completion, Delta, TokenLogprob
from moemesh.serve.http.shapes import (
    LEAST_LOGPROB,
    SAMPLING_FIELDS,
    chat_logprobs,
    format_options,
    sampling_options,
    token_text,
)
from moemesh.serve.http.wire import Json, as_object, json_response, read_body, required, send_events
from moemesh.serve.service import Job, Service

_COMMON = (*SAMPLING_FIELDS, "model", "stream", "stream_options", "logprobs", "response_format")
_CHAT = (*_COMMON, *CHAT_OPTION_NAMES, "messages", "max_completion_tokens", "top_logprobs", "chat_template_kwargs")


async def chat(service: Service, request: web.Request) -> web.StreamResponse:
    body = await read_body(request, _CHAT, modalities=["text"])
    options = sampling_options(service, body) | format_options(body.get("response_format"))
    options |= {name: body.get(name) for name in CHAT_OPTION_NAMES}
    options["template_options"] = body.get("chat_template_kwargs", options["template_options"])
    options["max_tokens"] = body.get("max_completion_tokens", options.get("max_tokens"))
    if checks.flag("logprobs", body.get("logprobs", False)):
        options["logprobs"] = checks.integer("top_logprobs", body.get("top_logprobs", 0), 0, MAX_LOGPROBS)
    return await _ChatAnswer(service, body).send(request, [required(body, "messages")], options)


async def complete(service: Service, request: web.Request) -> web.StreamResponse:
    body = await read_body(request, (*_COMMON, "prompt", "echo"), best_of=1, suffix="")
    options = (
        sampling_options(service, body)
        | format_options(body.get("response_format"))
        | {"logprobs": body.get("logprobs")}
    )
    prompts = prompt if is_batch(prompt := required(body, "prompt")) else [prompt]
    answer = _TextAnswer(service, body)
    if checks.flag("echo", body.get("echo", False)):
        await answer.prepare_echo(prompts, options)
    return await answer.send(request, prompts, options)


class _Answer(ABC):
    """The two routes differ only in the shape of a choice."""

    is_chat: bool
    names: tuple[str, str, str]  # the start of its id, and its object's name when whole and when streamed

    def __init__(self, service: Service, body: Json) -> None:
        self.service, self.tokenizer, self._body = service, service.engine.tokenizer, body
        self._head = {
            "id": f"{self.names[0]}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body.get("model") or service.name,
        }

    @abstractmethod
    def whole(self, index: int, completion: Completion) -> Json: ...

    @abstractmethod
    def piece(self, delta: Delta) -> Json | None: ...

    def kept(self, completion: Completion) -> Completion:
        return completion

    async def send(self, request: web.Request, inputs: list[Any], options: Json) -> web.StreamResponse:
        is_streamed = checks.flag("stream", self._body.get("stream", False))
        wants_usage = as_object("stream_options", self._body.get("stream_options", {})).get("include_usage")
        async with self.service.generate(inputs, options, is_chat=self.is_chat, is_streamed=is_streamed) as job:
            if is_streamed:
                return await send_events(request, self._chunks(job, wants_usage), lambda error: error)
            whole = [self.kept(completion) for completion in await job.completions()]
            choices = [{"index": i, **self.whole(i, c), **_ending(c)} for i, c in enumerate(whole)]
            usage = _usage(whole, job.requests[0].options.n)
            return json_response(self._head | {"object": self.names[1], "choices": choices, "usage": usage})

    async def _chunks(self, job: Job, wants_usage: Any) -> AsyncIterator[list[Json | str]]:
        head, whole = self._head | {"object": self.names[2]} | ({"usage": None} if wants_usage else {}), {}
        if self.is_chat:
            opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            yield [head | {"choices": [{"index": index, **opening}]} for index in range(job.size)]
        async for delta in job:
            if delta.completion:
                whole[delta.index] = self.kept(delta.completion)
            if (piece := self.piece(delta)) is not None:
                ending = _ending(whole[delta.index]) if delta.completion else {"finish_reason": None}
                yield [head | {"choices": [{"index": delta.index, **piece, **ending}]}]
        usage = _usage([whole[index] for index in sorted(whole)], job.requests[0].options.n)
        yield [*([head | {"choices": [], "usage": usage}] if wants_usage else []), "[DONE]"]


class _ChatAnswer(_Answer):
    is_chat, names = True, ("chatcmpl", "chat.completion", "chat.completion.chunk")

    def __init__(self, service: Service, body: Json) -> None:
        super().__init__(service, body)
        self._calls_begun: dict[int, int] = defaultdict(int)  # in each choice

    def whole(self, index: int, completion: Completion) -> Json:
        return {"message": completion.message | {"refusal": None}, "logprobs": self._logprobs(completion.logprobs)}

    def piece(self, delta: Delta) -> Json | None:
        texts = {"content": delta.text, "reasoning_content": delta.reasoning}
        change: Json = {key: text for key, text in texts.items() if text}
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
    is_chat, names = False, ("cmpl", "text_completion", "text_completion")

    def __init__(self, service: Service, body: Json) -> None:
        super().__init__(service, body)
        self._echoes: list[tuple[str, int, list[TokenLogprob]]] = []  # each prompt's text, first token and scores
        self._offsets: dict[int, int] = defaultdict(int)
        self._n, self._only_echoes = body.get("n", 1), False

    async def prepare_echo(self, prompts: list[Any], options: Json) -> None:
        """With log-probabilities, this is how evaluation harnesses score a text."""
        engine, top = self.service.engine, options["logprobs"]
        if options.get("max_tokens") == 0:
            options["max_tokens"], self._only_echoes = 1, True
        readings: Sequence[Any]
        if top is None:
            readings = await self.service.run(engine._intake.readings, prompts)
        else:
            top, readings = (
                checks.integer("logprobs", top, 0, MAX_LOGPROBS),
                await self.service.read(prompts, None, options["adapter"]),
            )
        for prompt, reading in zip(prompts, readings, strict=True):
            scores = [] if top is None else await self.service.run(engine._score, reading, top)
            text = prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt) if self.tokenizer else ""
            self._echoes.append((text, reading.tokens[0], scores))

    def kept(self, completion: Completion) -> Completion:
        if not self._only_echoes:
            return completion
        return replace(completion, text="", token_ids=[], logprobs=completion.logprobs and [], finish_reason="length")

    def whole(self, index: int, completion: Completion) -> Json:
        return self._choice(index, completion)

    def piece(self, delta: Delta) -> Json | None:
        choice = self._choice(delta.index, self.kept(delta.completion) if self._only_echoes else delta)  # type: ignore[arg-type]
        return choice if choice["text"] or choice["logprobs"] or delta.completion else None

    def _choice(self, index: int, part: Completion | Delta) -> Json:
        text, steps, first = part.text, part.logprobs, []
        if self._echoes and index not in self._offsets:
            prompt, first_token, scores = self._echoes[index // self._n]
            text, steps, first = prompt + text, None if steps is None else scores + steps, [first_token]
        offsets, tokens = [self._offsets[index]], [*first, *(step.token_id for step in steps or ())]
        if steps is None:
            return {"text": text, "logprobs": None}
        for token in tokens:
            raw = self.tokenizer.token_bytes(token) if self.tokenizer else b""
            offsets.append(offsets[-1] + sum(byte & 0xC0 != 0x80 for byte in raw))  # a character has one such byte
        self._offsets[index], unscored = offsets.pop(), [None] * len(first)
        tops = [step.top | {step.token_id: step.logprob} for step in steps]
        logprobs = {
            "tokens": [token_text(self.tokenizer, token) for token in tokens],
            "token_logprobs": [*unscored, *(max(step.logprob, LEAST_LOGPROB) for step in steps)],
            "top_logprobs": [*unscored, *(self._by_text(top) for top in tops)],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _by_text(self, top: dict[int, float]) -> Json:
        return {token_text(self.tokenizer, token): max(logprob, LEAST_LOGPROB) for token, logprob in top.items()}


def _ending(completion: Completion) -> Json:
    experts = {} if completion.experts is None else {"experts": completion.experts.tolist()}
    return {"finish_reason": completion.finish_reason, "weight_version": completion.weight_version, **experts}


def _usage(completions: Sequence[Completion], n: int) -> Json:
    """A prompt counts once, however many completions it has."""
    prompt, generated = sum(c.prompt_tokens for c in completions[::n]), sum(c.completion_tokens for c in completions)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in completions[::n])},
        "completion_tokens_details": {"reasoning_tokens": sum(c.reasoning_tokens for c in completions)},
    }
