"""Checks that what a user gave is valid text, or plain JSON that is not nested too deeply."""

from collections.abc import Callable, Mapping

from moemesh.errors import InputError, LimitError, brief
from moemesh.type_aliases import Json

MAX_DEPTH = 64


def check_text(name: str, text: object) -> str:
    """Returns `text` if it is a string that UTF-8 can encode. `name` is for the error's message."""
    if not isinstance(text, str):
        raise InputError(f"{name} must be a string, not {brief(text)}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode: it has a lone surrogate at {error.start}") from None
    return text


def plain_json(value: object) -> Json:
    """A checked copy of a JSON value, made of plain dicts, lists and strings."""
    return map_strings(value, str)


def map_strings(value: object, change: Callable[[str], str], depth: int = 0) -> Json:
    """A checked copy of a JSON value with every string, keys too, passed through `change`."""
    if depth > MAX_DEPTH:
        raise LimitError(f"messages, tools, schemas and template options may be nested {MAX_DEPTH} deep at most")
    if isinstance(value, str):
        text = str.__str__(value)  # for a subclass such as an enum, `str()` may give something other than its text
        return change(check_text("a string in the conversation", text))
    if isinstance(value, Mapping):
        return {
            map_strings(key, change, depth + 1): map_strings(item, change, depth + 1) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [map_strings(item, change, depth + 1) for item in value]
    if value is None or type(value) in (bool, int, float):
        return value
    raise InputError(f"messages, tools, schemas and template options hold only JSON values, not {brief(value)}")
