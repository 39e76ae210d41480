"""Checks a user's messages, and brings the many shapes that clients send into OpenAI's present one."""

import json
from collections.abc import Mapping

from moemesh import checks
from moemesh.errors import InputError, brief
from moemesh.text.reply import ToolCall
from moemesh.text.values import check_text, plain_json
from moemesh.type_aliases import JsonObject

# Templates build markers from the role, as in "<|" + role + "|>", so it cannot be free text.
ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Where each type of part keeps its text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA_KEYS = ("audio", "images")  # OpenAI's and Ollama's


def check_messages(messages: object) -> list[JsonObject]:
    """Returns copies, in which `content` is a list of strings and the calls' arguments are parsed."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages must be a list of at least one message, not {brief(messages)}")
    return [_check_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _check_message(given: object, where: str) -> JsonObject:
    """Here and below, `where` names the message in errors."""
    given = _as_dict(given)
    if not isinstance(given, Mapping):
        raise InputError(f"{where} must be a dict with a role and content, not {brief(given)}")
    message = {key: value for key, value in given.items() if value is not None}
    role = checks.choice(f"{where}'s role", message.get("role"), ROLES)
    message["role"] = "tool" if role == "function" else role

    message["content"] = _check_content(message.get("content"), role, where)
    refusal = message.pop("refusal", None)
    if refusal:
        message["content"].append(check_text(f"{where}'s refusal", refusal))
    for key in _MEDIA_KEYS:
        if message.get(key):
            raise InputError(f"{where} has {key}, and moemesh takes only text")

    tool_calls = message.pop("tool_calls", None)
    function_call = message.pop("function_call", None)
    calls = _check_calls(tool_calls, function_call, where)
    if calls and role != "assistant":
        raise InputError(f"{where} has tool_calls, which only an assistant's message can have")
    if calls:
        message["tool_calls"] = calls
    if "tool_call_id" in message:
        message["tool_call_id"] = _check_id(message["tool_call_id"], where)

    for key in ("reasoning", "thinking"):  # other names for reasoning_content
        if isinstance(message.get(key), str) and not message.get("reasoning_content"):
            message["reasoning_content"] = message[key]
    for key in ("name", "reasoning_content"):
        if key in message:
            check_text(f"{where}'s {key}", plain_json(message[key]))
    return message


def _check_content(content: object, role: str, where: str) -> list[str]:
    if isinstance(content, list | tuple):
        return [_text_of_part(part, where) for part in content]
    if content is None and role != "user":  # a user's message with nothing in it is a client's mistake
        return []
    return [check_text(f"{where}'s content", content)]


def _text_of_part(part: object, where: str) -> str:
    part = _as_dict(part)
    if isinstance(part, str):
        return check_text(f"a part of {where}", part)
    if isinstance(part, Mapping):
        part_type = part.get("type")
        if isinstance(part_type, str) and part_type in _TEXT_KEYS:
            return check_text(f"the text of a part of {where}", part.get(_TEXT_KEYS[part_type]))
    raise InputError(f"{where} has a part that is not text, and moemesh takes only text: {brief(part)}")


def _check_calls(tool_calls: object, function_call: object, where: str) -> list[JsonObject]:
    """Some clients fill the older field, `function_call`, too: with one of the same calls, or with blanks."""
    calls = [_check_call(call, where) for call in _as_list(tool_calls)]

    function_call = _as_dict(function_call)
    is_blank = isinstance(function_call, Mapping) and not any(function_call.values())
    if not function_call or is_blank:
        return calls

    older = _check_call(function_call, where)
    is_repeated = any(call["function"] == older["function"] for call in calls)
    return calls if is_repeated else [*calls, older]


def _check_call(given: object, where: str) -> JsonObject:
    """Takes a `ToolCall`, OpenAI's call, or the bare function in one."""
    call = vars(given) if isinstance(given, ToolCall) else _as_dict(given)
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise InputError(f"{where}'s tool_calls must be a list of calls; got {brief(call)}")
    name = check_text("the name in a tool call", function.get("name"))
    arguments = function.get("arguments")
    if not arguments:
        arguments = function.get("parameters")  # Llama's word

    checked: JsonObject = {}
    if call.get("id") is not None:
        checked["id"] = _check_id(call["id"], where)
    checked["type"] = "function"
    checked["function"] = {"name": name, "arguments": _check_arguments(arguments)}
    return checked


def _check_arguments(arguments: object) -> JsonObject | str:
    """Returns a dict, or else the text of what is not a JSON object, since the model's own may be cut short."""
    if not arguments:
        return {}
    if not isinstance(arguments, str):
        plain = plain_json(arguments)
        return plain if isinstance(plain, dict) else json.dumps(plain, ensure_ascii=False)

    try:
        parsed = plain_json(json.loads(arguments))
    except (ValueError, RecursionError):
        return arguments
    if parsed is None:  # Go writes an empty map as null
        return {}
    return parsed if isinstance(parsed, dict) else arguments


def _check_id(call_id: object, where: str) -> str:
    if type(call_id) is int and abs(call_id) < 2**64:
        return str(call_id)
    return check_text(f"the id of a call in {where}", call_id)


def _as_dict(value: object) -> object:
    """The openai client returns messages, parts and calls as Pydantic models."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def _as_list(value: object) -> list[object]:
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if value else []
