"""Kimi-K3's chat format, which has no template: nested elements, each piece of which is tokenised apart."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from moemesh import checks
from moemesh.errors import InputError
from moemesh.text.chat.base import ChatFormat, ChatRequest
from moemesh.text.chat.conversation import Call, Message, read_conversation, refuse_own_tools
from moemesh.text.chat.messages import check_messages
from moemesh.text.length import too_long
from moemesh.text.tokenizers.base import TokenizerBackend
from moemesh.text.values import map_strings

OPEN = "<|open|>"
CLOSE = "<|close|>"
SEPARATOR = "<|sep|>"
END = "<|end_of_msg|>"
OPTIONS = ("thinking", "enable_thinking", "thinking_effort", "tool_choice", "response_format", "add_generation_prompt")
NEAREST_EFFORTS = {"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "max", "max": "max"}

# The model was trained on these exact words.
TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
TOOL_CHOICES = {
    "auto": None,
    "required": "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.",
}
JSON_RESPONSE = (
    "The system is invoked with `response_format={}`.\nYour response must be raw JSON data without markdown code "
    "blocks (```json) or any additional formatting."
)
JSON_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"
JSON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", dict: "object", list: "array"}


class KimiK3Chat(ChatFormat):
    def __init__(self, backend: TokenizerBackend) -> None:
        self._backend = backend

    @staticmethod
    def fits(backend: TokenizerBackend) -> bool:
        return backend.added_tokens.keys() >= {OPEN, CLOSE, SEPARATOR, END}

    def encode(self, request: ChatRequest) -> list[int]:
        messages = request.messages
        tools = request.tools
        options = request.options
        token_limit = request.token_limit
        backend = self._backend
        checks.known_names("template option", options, OPTIONS)
        conversation = read_conversation(map_strings(check_messages(messages), str))
        refuse_own_tools(conversation)
        tools = map_strings(tools, str)
        options = map_strings(options, str)
        thinks = checks.flag("thinking", options.get("thinking", options.get("enable_thinking", True)))
        out = _Writer(backend, token_limit)
        if tools:
            out.notice("tool-declare", TOOLS.format(_compact(tools)))
        if thinks:
            effort = checks.choice("thinking_effort", options.get("thinking_effort", "max"), ("low", "high", "max"))
            out.notice("thinking-effort", EFFORT.format(effort))
        _write_conversation(out, conversation, thinks)
        if notice := TOOL_CHOICES[checks.choice("tool_choice", options.get("tool_choice", "auto"), TOOL_CHOICES)]:
            out.notice("tool-choice", notice)
        if notice := _format_notice(options.get("response_format")):
            out.notice("response-format", notice)
        if options.get("add_generation_prompt", True):
            out.tag(OPEN, "message", role="assistant")
            out.tag(OPEN, "think" if thinks else "response")
        return out.token_ids

    def options_for(self, effort: str | None, must_call: bool, schema: Any) -> dict[str, Any]:
        options: dict[str, Any] = {"tool_choice": "required"} if must_call else {}
        if effort:
            options |= {"thinking_effort": NEAREST_EFFORTS[effort]} if effort != "none" else {"thinking": False}
        if schema is not None and not must_call:
            kind = "json_object" if schema == {"type": "object"} else "json_schema"
            options["response_format"] = {"type": kind, "json_schema": {"schema": schema}}
        return options


def escape_attribute(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


class _Writer:
    def __init__(self, backend: TokenizerBackend, token_limit: int | None) -> None:
        self._backend = backend
        self._token_limit = token_limit
        self.token_ids: list[int] = []

    def text(self, *pieces: str) -> None:
        for piece in pieces:
            self.token_ids += self._backend.encode(piece, add_special_tokens=False, token_limit=self._token_limit)
            self._check_length()

    def marker(self, marker: str) -> None:
        self.token_ids.append(self._backend.added_tokens[marker])
        self._check_length()

    def tag(self, marker: str, tag: str, /, **attributes: Any) -> None:
        self.marker(marker)
        self.text(tag)
        for key, value in attributes.items():
            if value is not None:
                self.text(f" {key}", '="', escape_attribute(str(value)), '"')
        self.marker(SEPARATOR)

    @contextmanager
    def inside(self, tag: str, /, **attributes: Any) -> Iterator[None]:
        self.tag(OPEN, tag, **attributes)
        yield
        self.tag(CLOSE, tag)
        if tag == "message":
            self.marker(END)

    def element(self, tag: str, pieces: Sequence[str], /, **attributes: Any) -> None:
        with self.inside(tag, **attributes):
            self.text(*pieces)

    def notice(self, kind: str, body: str) -> None:
        self.element("message", [body], role="system", type=kind)

    def _check_length(self) -> None:
        if self._token_limit is not None and len(self.token_ids) > self._token_limit:
            raise too_long(f"at least {len(self.token_ids)} tokens", self._token_limit)


def _write_conversation(out: _Writer, messages: list[Message], thinks: bool) -> None:
    calls: tuple[Call, ...] = ()  # of the latest turn that made any
    for are_results, group in groupby(messages, key=lambda message: message.role == "tool"):
        if are_results:
            _write_results(out, list(group), calls)
            continue
        for message in group:
            if message.role == "assistant":
                _write_reply(out, message, thinks)
                calls = message.calls or calls
            else:
                role = "user" if message.role == "user" else "system"
                out.element("message", message.parts, role=role, name=message.name)


def _write_reply(out: _Writer, message: Message, thinks: bool) -> None:
    with out.inside("message", role="assistant", name=message.name):
        if thinks:
            out.element("think", [message.reasoning or ""])
        out.element("response", message.parts)
        if message.calls:
            with out.inside("tools"):
                for call in message.calls:
                    with out.inside("call", tool=call.name, index=call.place + 1):
                        _write_arguments(out, call.arguments)


def _write_arguments(out: _Writer, arguments: dict[str, Any] | str) -> None:
    if isinstance(arguments, str):
        out.element("json", [arguments], type="object")
        return
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        out.element("argument", [text], key=key, type=JSON_TYPES.get(type(value), "null"))


def _write_results(out: _Writer, results: list[Message], calls: Sequence[Call]) -> None:
    """Ids never reach the model: they put the results in the order of the calls, and name their tools."""
    answered = {result.call.number for result in results if result.call}
    unanswered = (call for call in calls if call.number not in answered)
    placed = []
    for position, result in enumerate(results):
        call = result.call or next(unanswered, None)
        name = call.name if call else result.name
        if name is None:
            raise InputError("a tool message must follow the assistant's call to that tool, or give its name")
        placed.append((call.place if call else position, name, result.parts))
    for place, name, parts in sorted(placed, key=lambda entry: entry[0]):
        out.element("message", parts, role="tool", tool=name, index=place + 1)


def _format_notice(wanted: Any) -> str | None:
    """`wanted` is OpenAI's `response_format`."""
    kind = wanted.get("type") if isinstance(wanted, dict) else wanted or "text"
    if checks.choice("response_format", kind, ("text", "json_object", "json_schema")) != "json_schema":
        return None if kind == "text" else JSON_RESPONSE.format(kind)
    described = wanted.get("json_schema") if isinstance(wanted, dict) else None
    if not isinstance(described, dict):
        raise InputError("a response_format of type json_schema needs the object json_schema")
    return JSON_RESPONSE.format(kind) + JSON_SCHEMA.format(_compact(described.get("schema", described)))


def _compact(value: Any) -> str:
    # The round trip turns every key into a string, so that they can be sorted.
    return json.dumps(json.loads(json.dumps(value)), sort_keys=True, ensure_ascii=False, separators=(",", ":"))
