"""The engine's values as the messages of moemesh.proto, and back. Server and client both use it; it needs no JAX."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from moemesh import checks
from moemesh.engine.requests.options import MAX_TOKEN_ID, check_options
from moemesh.engine.requests.prompts import as_list
from moemesh.engine.results import Completion, Delta, TokenLogprob
from moemesh.errors import InputError, brief
from moemesh.serve.proto import moemesh_pb2 as proto
from moemesh.text.chat.messages import check_messages
from moemesh.text.reply import ToolCall
from moemesh.text.values import check_text, map_strings

_MESSAGE_TEXTS = ("role", "name", "reasoning_content", "tool_call_id")
_LISTS_WITH_DEFAULTS = ("stop", "suppress_tokens")


def kind_of(method: Any) -> str:
    """As gRPC names it, such as "unary_stream"."""
    return "_".join("stream" if streams else "unary" for streams in (method.client_streaming, method.server_streaming))


def write_prompt(prompt: Any) -> proto.Prompt:
    if isinstance(prompt, str):
        return proto.Prompt(text=check_text("a prompt", prompt))
    try:
        return proto.Prompt(tokens=proto.Tokens(token_ids=as_list(prompt)))
    except (TypeError, ValueError):
        raise InputError(f"a prompt is a string or a list of token ids, not {brief(prompt)}") from None


def read_prompt(prompt: proto.Prompt) -> str | list[int]:
    return list(prompt.tokens.token_ids) if prompt.HasField("tokens") else prompt.text


def write_options(given: Mapping[str, Any]) -> proto.Options:
    options = check_options(given, MAX_TOKEN_ID + 1)
    if "json_schema" in options:
        options["json_schema"] = json.dumps(options["json_schema"])
    emptied = [name for name in _LISTS_WITH_DEFAULTS if name in options and not options[name]]
    return proto.Options(**options, emptied=emptied)


def read_options(options: proto.Options) -> dict[str, Any]:
    given = {
        field.name: (dict(value) if isinstance(value, Mapping) else list(value)) if field.is_repeated else value
        for field, value in options.ListFields()
    }
    for name in given.pop("emptied", ()):
        given.setdefault(checks.choice("an emptied option", name, _LISTS_WITH_DEFAULTS), [])
    return given


def write_conversation(messages: Any) -> proto.Conversation:
    conversation = proto.Conversation()
    for message in check_messages(messages):
        texts = {name: message.pop(name) for name in _MESSAGE_TEXTS if name in message}
        written = conversation.messages.add(content="".join(message["content"]), **texts)
        calls = message.pop("tool_calls", ())
        if len(message["content"]) <= 1:
            del message["content"]
        if message:
            written.other_fields = json.dumps(map_strings(message, str))
        for call in calls:
            name = call["function"]["name"]
            arguments = call["function"]["arguments"]
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            written.tool_calls.add(id=call.get("id"), name=name, arguments=text)
    return conversation


def read_conversation(conversation: proto.Conversation) -> list[dict[str, Any]]:
    def read(message: proto.Message) -> dict[str, Any]:
        calls = [{"id": call.id or None, "name": call.name, "arguments": call.arguments} for call in message.tool_calls]
        fields: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
        fields["tool_calls"] = calls
        others = checks.json_value("a message's other_fields", fields.pop("other_fields", "{}"))
        if not isinstance(others, dict):
            raise InputError(f"a message's other_fields must be a JSON object, not {brief(others)}")
        return fields | others

    return [read(message) for message in conversation.messages]


def write_table(array: np.ndarray) -> proto.Table:
    return proto.Table(shape=array.shape, values=array.ravel().tolist())


def read_table(table: proto.Table) -> np.ndarray:
    if len(table.shape) > 3 or math.prod(table.shape) != len(table.values):
        raise InputError(f"a table of shape {brief(list(table.shape))} cannot have {len(table.values)} values")
    return np.array(table.values, np.int64).reshape(table.shape)


def write_completion(completion: Completion) -> proto.Completion:
    stop: dict[str, Any] = {"stop_string" if isinstance(completion.stop, str) else "stop_token_id": completion.stop}
    experts = None if completion.experts is None else write_table(completion.experts)
    return proto.Completion(**_write_shared(completion), **_copy_totals(completion), **stop, experts=experts)


def read_completion(message: proto.Completion) -> Completion:
    stop = getattr(message, kind) if (kind := message.WhichOneof("stop")) else None
    fields: dict[str, Any] = _read_shared(message) | _copy_totals(message) | {"reasoning": message.reasoning or None}
    experts = read_table(message.experts).astype(np.int32) if message.HasField("experts") else None
    return Completion(**fields, stop=stop, experts=experts)


def write_delta(delta: Delta) -> proto.Delta:
    completion = write_completion(delta.completion) if delta.completion else None
    return proto.Delta(index=delta.index, completion=completion, **_write_shared(delta))


def read_delta(message: proto.Delta) -> Delta:
    completion = read_completion(message.completion) if message.HasField("completion") else None
    return Delta(index=message.index, completion=completion, **_read_shared(message))


def _copy_totals(completion: Any) -> dict[str, Any]:
    names = "finish_reason", "prompt_tokens", "cached_tokens", "reasoning_tokens", "weight_version"
    return {name: getattr(completion, name) for name in names}


def _write_shared(part: Completion | Delta) -> dict[str, Any]:
    logprobs: Iterable[TokenLogprob] = part.logprobs or ()
    return {
        "text": part.text,
        "reasoning": part.reasoning,
        "token_ids": part.token_ids,
        "tool_calls": [vars(call) for call in part.tool_calls],
        "logprobs": [
            {"token_id": s.token_id, "logprob": s.logprob, "top_token_ids": [*s.top], "top_logprobs": [*s.top.values()]}
            for s in logprobs
        ],
    }


def _read_shared(message: proto.Completion | proto.Delta) -> dict[str, Any]:
    logprobs = [
        TokenLogprob(
            token_id=s.token_id, logprob=s.logprob, top=dict(zip(s.top_token_ids, s.top_logprobs, strict=True))
        )
        for s in message.logprobs
    ]
    return {
        "text": message.text,
        "reasoning": message.reasoning,
        "token_ids": list(message.token_ids),
        "tool_calls": [
            ToolCall(index=c.index, id=c.id, name=c.name, arguments=c.arguments) for c in message.tool_calls
        ],
        "logprobs": logprobs or None,
    }
