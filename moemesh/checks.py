"""Checks of single values that users supply, shared by options, arguments and config files.

Each takes the name that its error uses for the value. It returns the value in its plain type, or raises an InputError.
"""

import json
import numbers
from collections.abc import Collection
from difflib import get_close_matches

from moemesh.errors import InputError, LimitError, brief, one_line
from moemesh.type_aliases import Json

MAX_INT32 = 2**31 - 1

_SPELT_FLAGS = {"true": True, "1": True, "false": False, "0": False}


def integer(name: str, value: object, low: int, high: int = MAX_INT32) -> int:
    """Checks an integer from `low` to `high`. NumPy's integers pass, and booleans do not."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    raise InputError(f"{name} must be an integer from {low} to {high}, not {brief(value)}")


def number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    """Checks a real number from `low` to `high`. With `above`, `low` itself is refused."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        is_too_low = value <= low if above else value < low
        if value <= high and not is_too_low:  # NaN fails the first of these
            return float(value)
    allowed = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
    raise InputError(f"{name} must be a number {allowed}, not {brief(value)}")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {brief(value)}")
    return value


def loose_flag(name: str, value: object) -> bool:
    """Checks a flag that may also be 0, 1 or spelt out, as other people's programs write it."""
    if isinstance(value, int | str):
        value = _SPELT_FLAGS.get(str(value).lower(), value)
    return flag(name, value)


def choice[T: str](name: str, value: object, allowed: Collection[T]) -> T:
    """Returns the one of `allowed` that equals the value, so that a Literal keeps its type."""
    if isinstance(value, str):
        for candidate in allowed:
            if candidate == value:
                return candidate
    raise InputError(f"{name} must be one of {', '.join(allowed)}, not {brief(value)}")


def json_value(name: str, text: str | bytes, *, shares_interpreter: bool = False) -> Json:
    """Parses JSON. With `shares_interpreter` it is slower, but other threads can run meanwhile."""
    try:
        if not shares_interpreter:
            return json.loads(text)
        # The parser's C code never lets go of the interpreter's lock, but Python code that it calls does.
        return json.loads(
            text,
            parse_int=lambda digits: int(digits),
            parse_float=lambda digits: float(digits),
            object_hook=lambda fields: fields,
        )
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {one_line(error)}") from None
    except RecursionError:
        raise LimitError(f"{name} is nested too deeply") from None


def known_names(kind: str, names: Collection[str], known: Collection[str]) -> None:
    """Refuses the first of `names` that is not known, and suggests the closest that is."""
    for name in names:
        if name not in known:
            close = get_close_matches(str(name)[:100], known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the {kind}s are {', '.join(known)}"
            raise InputError(f"unknown {kind} {brief(name)}; {hint}")
