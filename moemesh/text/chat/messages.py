"""Checks a conversation and reduces it to plain JSON values, which are all that a chat format sees."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from moemesh import checks
from moemesh.errors import InputError, brief
from moemesh.text.reply import ToolCall
from moemesh.text.values import check_text, map_strings

# Templates build markers from the role, as in "<|" + role + "|>", so it cannot be free text.
ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Where each type of part keeps its text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA_KEYS = ("audio", "images")  # OpenAI's and Ollama's


def check_messages(messages: Any) -> list[dict[str, Any]]:
    """Copies in OpenAI's present shape, each with its content as a list of strings, and its calls' arguments parsed."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages must be a list of at least one message, not {brief(messages)}")
    return [_check_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _check_message(given: Any, where: str) -> dict[str, Any]:
    given = _as_dict(given)
    if not isinstance(given, Mapping):
        raise InputError(f"{where} must be a dict with a role and content, not {brief(given)}")
    message = {key: value for key, value in given.items() if value is not None}
    role = checks.choice(f"{where}'s role", message.get("role"), ROLES)
    message["role"] = "tool" if role == "function" else role
    message["content"] = _check_content(message.get("content"), role, where)
    if refusal := message.pop("refusal", None):
        message["content"].append(check_text(f"{where}'s refusal", refusal))
    for key in _MEDIA_KEYS:
        if message.get(key):
            raise InputError(f"{where} has {key}, and moemesh takes only text")

    calls = _check_calls(message.pop("tool_calls", None), message.pop("function_call", None), where)
    if calls and role != "assistant":
        raise InputError(f"{where} has tool_calls, which only an assistant's message can have")
    if calls:
        message["tool_calls"] = calls
    if "tool_call_id" in message:
        message["tool_call_id"] = _check_id(message["tool_call_id"], where)

    for key in ("reasoning", "thinking"):  # other names for it
        if isinstance(message.get(key), str) and not message.get("reasoning_content"):
            message["reasoning_content"] = message[key]
    for key in ("name", "reasoning_content"):
        if key in message:
            check_text(f"{where}'s {key}", map_strings(message[key], str))
    return message


def _check_content(content: Any, role: str, where: str) -> list[str]:
    if isinstance(content, list | tuple):
        return [_text_of(part, where) for part in content]
    if content is None and role != "user":  # a user's message with nothing in it is a client's mistake
        return []
    return [check_text(f"{where}'s content", content)]


def _text_of(part: Any, where: str) -> str:
    part = _as_dict(part)
    if isinstance(part, str):
        return check_text(f"a part of {where}", part)
    kind = part.get("type") if isinstance(part, Mapping) else None
    if not isinstance(kind, str) or kind not in _TEXT_KEYS:
        raise InputError(f"{where} has a part that is not text, and moemesh takes only text: {brief(part)}")
    return check_text(f"the text of a part of {where}", part.get(_TEXT_KEYS[kind]))


def _check_calls(tool_calls: Any, function_call: Any, where: str) -> list[dict[str, Any]]:
    """Some clients fill the older field too, with one of the same calls or with blanks."""
    calls = [_check_call(call, where) for call in _as_list(tool_calls)]
    older = _as_dict(function_call)
    if not older or (isinstance(older, Mapping) and not any(older.values())):
        return calls
    older = _check_call(older, where)
    return calls if any(call["function"] == older["function"] for call in calls) else [*calls, older]


def _check_call(call: Any, where: str) -> dict[str, Any]:
    """In OpenAI's shape."""
    call = vars(call) if isinstance(call, ToolCall) else _as_dict(call)
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError(f"{where}'s tool_calls must be a list of calls; got {brief(call)}")
    name = check_text("the name in a tool call", function.get("name"))
    arguments = function.get("arguments") or function.get("parameters") or {}  # the second is Llama's word
    given_id = {} if call.get("id") is None else {"id": _check_id(call["id"], where)}
    return {**given_id, "type": "function", "function": {"name": name, "arguments": _check_arguments(arguments)}}


def _check_arguments(arguments: Any) -> dict[str, Any] | str:
    """A dict, or else the text of what is not a JSON object: the model's own may be cut short."""
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            parsed = map_strings(json.loads(arguments), str)
            if isinstance(parsed, dict | None):  # Go writes an empty map as null
                return parsed or {}
        return arguments
    plain = map_strings(arguments, str)
    return plain if isinstance(plain, dict) else json.dumps(plain, ensure_ascii=False)


def _check_id(call_id: Any, where: str) -> str:
    is_number = type(call_id) is int and abs(call_id) < 2**64
    return str(call_id) if is_number else check_text(f"the id of a call in {where}", call_id)


def _as_dict(value: Any) -> Any:
    """The openai client returns messages, parts and calls as Pydantic models."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if value else []
