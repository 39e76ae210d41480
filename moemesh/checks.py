"""Checks of single values that users supply, shared by options, arguments and config files."""

import json
import math
import numbers
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from moemesh.errors import InputError, LimitError, brief, one_line

MAX_INT32 = 2**31 - 1

# The parser's C code never lets go of the interpreter's lock, but Python code that it calls does.
_PYTHON_HOOKS: dict[str, Any] = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
    "object_hook": lambda fields: fields,
}


def integer(name: str, value: object, low: int, high: int = MAX_INT32) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be an integer from {low} to {high}, not {brief(value)}")
    return int(value)


def number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    """A real number in [low, high], or in (low, high] if `above`."""
    real = value if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (low < real <= high or (real == low and not above)):  # type: ignore[operator]
        allowed = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be a number {allowed}, not {brief(value)}")
    return float(real)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {brief(value)}")
    return value


def loose_flag(name: str, value: object) -> bool:
    """Also as 0 or 1, or spelt out, for what other people's programs write."""
    if isinstance(value, int | str):
        value = {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower(), value)
    return flag(name, value)


def choice(name: str, value: object, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise InputError(f"{name} must be one of {', '.join(allowed)}, not {brief(value)}")
    return value


def json_value(name: str, text: str | bytes, *, shares_interpreter: bool = False) -> Any:
    """With `shares_interpreter` it is slower, but other threads can run meanwhile."""
    try:
        return json.loads(text, **(_PYTHON_HOOKS if shares_interpreter else {}))
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {one_line(error)}") from None
    except RecursionError:
        raise LimitError(f"{name} is nested too deeply") from None


def known_names(kind: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = get_close_matches(str(name)[:100], known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the {kind}s are {', '.join(known)}"
            raise InputError(f"unknown {kind} {brief(name)}; {hint}")
