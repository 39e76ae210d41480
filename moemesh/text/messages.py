"""Checks a conversation and reduces it to plain JSON values, which are all that a chat format sees."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from moemesh import checks
from moemesh.errors import InputError, LimitError, brief
from moemesh.text.reply import ToolCall
from moemesh.text.tokenizer import check_text

# Templates build markers from the role, as in "<|" + role + "|>", so it cannot be free text.
ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_DEPTH = 64


def check_messages(messages: Any) -> list[dict[str, Any]]:
    """Copies of the messages, each with its content as a list of strings, and its calls' arguments parsed."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages must be a list of at least one message, not {brief(messages)}")
    checked = []
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        if hasattr(message, "model_dump"):  # as the openai client returns it
            message = message.model_dump()
        if not isinstance(message, Mapping):
            raise InputError(f"{where} must be a dict with a role and content, not {brief(message)}")
        role, content = checks.choice(f"{where}'s role", message.get("role"), ROLES), message.get("content")
        if isinstance(content, list | tuple):
            parts = [_text_of(part, where) for part in content]
        else:
            parts = [] if content is None and role == "assistant" else [check_text(f"{where}'s content", content)]
        copy = {key: value for key, value in message.items() if value is not None} | {"content": parts}
        if calls := copy.pop("tool_calls", None):
            copy["tool_calls"] = [_check_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
        if "reasoning" in copy:
            copy.setdefault("reasoning_content", copy["reasoning"])
        checked.append(copy)
    return checked


def map_strings(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """A copy of a JSON value with every string, keys too, passed through `change`."""
    if depth > MAX_DEPTH:
        raise LimitError(f"messages, tools, schemas and template options may be nested {MAX_DEPTH} deep at most")
    if isinstance(value, str):
        return change(check_text("a string in the conversation", str.__str__(value)))
    if isinstance(value, Mapping):
        return {map_strings(k, change, depth + 1): map_strings(v, change, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change, depth + 1) for item in value]
    if value is None or type(value) in (bool, int, float):
        return value
    raise InputError(f"messages, tools, schemas and template options hold only JSON values, not {brief(value)}")


def _check_call(call: Any, where: str) -> dict[str, Any]:
    """In OpenAI's shape."""
    call = vars(call) if isinstance(call, ToolCall) else call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError(f"{where}'s tool_calls must be a list of calls; got {brief(call)}")
    name, arguments = check_text("the name in a tool call", function.get("name")), function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # the model's own may be cut short
            arguments = parsed if isinstance(parsed := map_strings(json.loads(arguments), str), dict) else arguments
    given_id = {} if call.get("id") is None else {"id": call["id"]}
    return {**given_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _text_of(part: Any, where: str) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        raise InputError(f"{where} has a part that is not text, and moemesh takes only text: {brief(part)}")
    return check_text(f"the text of a part of {where}", part.get("text"))
