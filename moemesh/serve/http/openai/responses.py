"""`/v1/responses`, without stored state: each request brings its whole conversation."""

import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from typing import Any

from aiohttp import web

from moemesh import checks
from moemesh.engine.requests.options import MAX_LOGPROBS
from moemesh.engine.results import Completion, Delta, TokenLogprob
from moemesh.errors import InputError, brief
from moemesh.serve.http.openai.shapes import SAMPLING_FIELDS, chat_logprobs, sampling_options
from moemesh.serve.http.wire import Json, as_object, read_body, required, send_events, send_json
from moemesh.serve.jobs import Job
from moemesh.serve.service import GenerateInput, Service
from moemesh.text.tokenizers.base import TokenizerBackend

# What a response repeats of its request, with the values that it shows for those left out.
_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "top_logprobs")),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "metadata": {},
}
_FIELDS = (*SAMPLING_FIELDS, *_ECHOED, "model", "input", "stream", "stream_options", "include", "chat_template_kwargs")
_UNSUPPORTED: Json = {"previous_response_id": None, "conversation": None, "background": False, "truncation": "disabled"}
_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
# For each kind of item: the start of its id, and the name of its content and of that content's events.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


async def respond(service: Service, request: web.Request) -> web.StreamResponse:
    body = await read_body(service, request, _FIELDS, n=1, return_experts=False, **_UNSUPPORTED)
    is_streamed = checks.flag("stream", body.get("stream", False))
    options = await service.threads.run(_options, service, body)
    messages = await service.threads.run(_messages, body)
    writer = _ResponseWriter(body, body.get("model") or service.name, service.core.prompts.tokenizer_backend)
    # Always token by token, which keeps the items in the order in which the model wrote them.
    async with service.generate(GenerateInput([messages], options, is_chat=True, is_streamed=True)) as job:
        if is_streamed:
            return await send_events(service, request, writer.events(job), writer.failure)
        async for _ in writer.events(job):
            pass
        return await send_json(request, writer.response)


def _options(service: Service, body: Json) -> Json:
    options = sampling_options(service, body, as_object("text", body.get("text", {})).get("format"))
    top = checks.integer("top_logprobs", body.get("top_logprobs", 0), 0, MAX_LOGPROBS)
    wants_logprobs = "message.output_text.logprobs" in _as_list("include", body.get("include", []))
    return options | {
        "max_tokens": body.get("max_output_tokens", options.get("max_tokens")),
        "logprobs": top if top or wants_logprobs else None,
        "tools": [_declaration(tool) for tool in _as_list("tools", body.get("tools", []))],
        "tool_choice": body.get("tool_choice"),
        "parallel_tool_calls": body.get("parallel_tool_calls"),
        "reasoning_effort": as_object("reasoning", body.get("reasoning", {})).get("effort"),
        "template_options": body.get("chat_template_kwargs"),
    }


def _messages(body: Json) -> list[Json]:
    """The assistant's items in a row make one message."""
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    texts: dict[tuple[int, str], list[str]] = defaultdict(list)  # by the assistant's message and its field
    given = required(body, "input")
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else _as_list("input", given):
        kind = checks.choice("an input item's type", as_object("an input item", item).get("type", "message"), _ITEMS)
        if kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": _text(item.get("output"))})
            continue
        if kind == "message" and item.get("role") != "assistant":
            messages.append({"role": item.get("role"), "content": _text(item.get("content"))})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        if kind == "function_call":
            call = {"id": item.get("call_id"), "name": item.get("name"), "arguments": item.get("arguments")}
            messages[-1].setdefault("tool_calls", []).append(call)
        else:
            key = "content" if kind == "message" else "reasoning_content"
            texts[len(messages) - 1, key].append(_text(item.get("content") or item.get("summary") or ""))
    for (number, key), parts in texts.items():
        messages[number][key] = "".join(parts)
    return messages


def _text(content: Any) -> str:
    parts = [{"text": content}] if isinstance(content, str) else _as_list("an item's content", content)
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise InputError(f"an item has a part that is not text, and moemesh takes only text: {brief(content)}")
    return "".join(part["text"] for part in parts)


def _declaration(tool: Any) -> Json:
    checks.choice("a tool's type", as_object("a tool", tool).get("type"), ["function"])
    function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
    if tool.get("strict") not in (None, False):  # clients always send the key, and false would only lengthen the prompt
        function["strict"] = tool["strict"]
    return {"type": "function", "function": function}


def _as_list(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise InputError(f"{name} must be a list, not {brief(value)}")
    return value


class _ResponseWriter:
    """Builds `response` from deltas, and describes each change as an event."""

    def __init__(self, body: Json, model: str, tokenizer: TokenizerBackend | None) -> None:
        self.response: Json = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": model,
            "output": [],
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **{name: body.get(name, default) for name, default in _ECHOED.items()},
        }
        self._tokenizer = tokenizer
        self._numbers = itertools.count()
        self._item: Json = {}  # the one that is open
        self._key: object = None
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._unsent_logprobs: list[TokenLogprob] = []

    async def events(self, job: Job[Delta]) -> AsyncIterator[list[Json]]:
        yield [self._event(name, response=self.response) for name in ("created", "in_progress")]
        async for delta in job:
            yield [*self._add(delta), *(self._finish(delta.completion) if delta.completion else ())]

    def failure(self, body: Json) -> Json:
        error = {"code": "server_error", "message": body["error"]["message"]}
        return self._event("failed", response=self.response | {"status": "failed", "error": error})

    def _add(self, delta: Delta) -> Iterator[Json]:
        self._unsent_logprobs += delta.logprobs or ()
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning, summary=[], content=[])
        if delta.text:
            yield from self._write("message", delta.text, role="assistant", content=[])
        for call in delta.tool_calls:
            yield from self._write(
                "function_call", call.arguments, call.index, call_id=call.id, name=call.name, arguments=""
            )

    def _write(self, kind: str, text: str, number: int = 0, **fields: Any) -> Iterator[Json]:
        if self._key != (kind, number):
            yield from self._close("completed")
            self._item = {"id": f"{_KINDS[kind][0]}_{secrets.token_hex(12)}", "type": kind, **fields}
            self._key = (kind, number)
            self._texts = []
            self._logprobs = []
            item = self._item | {"status": "in_progress"}
            yield self._event("output_item.added", output_index=len(self.response["output"]), item=item)
            if kind != "function_call":
                yield self._item_event("content_part.added", part=self._part())
        logprobs = self._unsent_logprobs
        self._unsent_logprobs = []
        self._texts.append(text)
        self._logprobs += logprobs
        if text:
            extra = {"logprobs": chat_logprobs(self._tokenizer, logprobs)} if kind == "message" else {}
            yield self._item_event(f"{_KINDS[kind][1]}.delta", delta=text, **extra)

    def _close(self, status: str) -> Iterator[Json]:
        if not self._item:
            return
        item = self._item | {"status": status}
        text = "".join(self._texts)
        done = f"{_KINDS[item['type']][1]}.done"
        if item["type"] == "function_call":
            item["arguments"] = text
            yield self._item_event(done, name=item["name"], arguments=text)
        else:
            item["content"] = [self._part()]
            yield self._item_event(done, text=text, logprobs=chat_logprobs(self._tokenizer, self._logprobs))
            yield self._item_event("content_part.done", part=self._part())
        yield self._event("output_item.done", output_index=len(self.response["output"]), item=item)
        self.response["output"].append(item)

    def _finish(self, completion: Completion) -> Iterator[Json]:
        status = "incomplete" if completion.finish_reason in ("length", "abort") else "completed"
        if not self._item:
            yield from self._write("message", "", role="assistant", content=[])
        yield from self._close(status)
        self.response |= {
            "status": status,
            "weight_version": completion.weight_version,
            "incomplete_details": {"reason": "max_output_tokens"} if completion.finish_reason == "length" else None,
            "usage": {
                "input_tokens": completion.prompt_tokens,
                "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": completion.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
                "total_tokens": completion.prompt_tokens + completion.completion_tokens,
            },
        }
        yield self._event(status, response=self.response)

    def _part(self) -> Json:
        part = {"type": _KINDS[self._item["type"]][1], "text": "".join(self._texts)}
        if self._item["type"] != "message":
            return part
        return part | {"annotations": [], "logprobs": chat_logprobs(self._tokenizer, list(self._logprobs))}

    def _item_event(self, event: str, /, **fields: Any) -> Json:
        place = {"item_id": self._item["id"], "output_index": len(self.response["output"])}
        return self._event(event, **place, **({"content_index": 0} if "content" in self._item else {}), **fields)

    def _event(self, event: str, /, **fields: Any) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}
