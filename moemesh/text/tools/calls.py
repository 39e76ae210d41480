"""Calls as a model writes them, for templates that leave earlier calls out or do not show how to make one."""

from collections.abc import Callable, Sequence
from typing import Any

from moemesh.errors import InputError
from moemesh.text.chat.conversation import Call
from moemesh.text.chat.templates.jinja import to_json
from moemesh.text.tokenizers.markers import BREAK


def write_calls(calls: Sequence[Call], tool_format: str) -> str:
    if tool_format not in _WRITERS:
        raise InputError(f"the chat template leaves out calls, and they cannot be written in tool_format {tool_format}")
    return _WRITERS[tool_format](calls)


def keyed_arguments(call: Call) -> dict[str, Any]:
    """What is not a JSON object becomes the value of one argument."""
    return call.arguments if isinstance(call.arguments, dict) else {"arguments": call.arguments}


def json_arguments(call: Call) -> str:
    return _bare(call.arguments)


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def _as_object(call: Call, key: str = "arguments") -> str:
    return to_json({"name": call.name, key: call.arguments})


def _qwen(calls: Sequence[Call]) -> str:
    return "\n".join(f"<tool_call>\n{_as_object(call)}\n</tool_call>" for call in calls)


def _granite(calls: Sequence[Call]) -> str:
    return f"<|tool_call|>[{', '.join(map(_as_object, calls))}]"


def _mistral(calls: Sequence[Call]) -> str:
    return f"[TOOL_CALLS][{', '.join(map(_as_object, calls))}]"


def _llama(calls: Sequence[Call]) -> str:
    return "; ".join(_as_object(call, "parameters") for call in calls)


def _kimi_k2(calls: Sequence[Call]) -> str:
    text = "<|tool_calls_section_begin|>"
    for call in calls:
        heading = f"functions.{call.name}:{call.number}"
        text += f"<|tool_call_begin|>{heading}<|tool_call_argument_begin|>{json_arguments(call)}<|tool_call_end|>"
    return text + "<|tool_calls_section_end|>"


def _deepseek(calls: Sequence[Call]) -> str:
    return _deepseek_section([f"{call.name}<｜tool▁sep｜>{json_arguments(call)}" for call in calls], "")


def _deepseek_v3(calls: Sequence[Call]) -> str:
    bodies = [f"function<｜tool▁sep｜>{call.name}\n```json\n{json_arguments(call)}\n```" for call in calls]
    return _deepseek_section(bodies, "\n")


def _deepseek_section(bodies: list[str], separator: str) -> str:
    calls = separator.join(f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>" for body in bodies)
    return f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"


def _glm(calls: Sequence[Call]) -> str:
    text = ""
    for call in calls:
        text += f"<tool_call>{call.name}"
        for key, value in keyed_arguments(call).items():
            text += f"<arg_key>{key}</arg_key><arg_value>{_bare(value)}</arg_value>"
        text += "</tool_call>"
    return text


def _qwen_coder(calls: Sequence[Call]) -> str:
    lines = []
    for call in calls:
        lines += ["<tool_call>", f"<function={call.name}>"]
        for key, value in keyed_arguments(call).items():
            lines += [f"<parameter={key}>", _bare(value), "</parameter>"]
        lines += ["</function>", "</tool_call>"]
    return "\n".join(lines)


def _pythonic(calls: Sequence[Call]) -> str:
    written = []
    for call in calls:
        arguments = ", ".join(f"{key}={_python(value)}" for key, value in keyed_arguments(call).items())
        name = call.name.replace("]", f"{BREAK}]")  # after the list's bracket, `INST]` would make a marker
        written.append(f"{name}({arguments})")
    return f"[{', '.join(written)}]"


def _python(value: Any) -> str:
    """With strings in double quotes, as the models write them."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_python(key)}: {_python(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_python, value))}]"
    return to_json(value) if isinstance(value, str) else repr(value)


_WRITERS: dict[str, Callable[[Sequence[Call]], str]] = {
    "deepseek": _deepseek,
    "deepseek_v3": _deepseek_v3,
    "glm": _glm,
    "granite": _granite,
    "kimi_k2": _kimi_k2,
    "llama": _llama,
    "mistral": _mistral,
    "pythonic": _pythonic,
    "qwen": _qwen,
    "qwen_coder": _qwen_coder,
}
