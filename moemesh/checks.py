"""Checks of single values that users supply, shared by options, arguments and config files."""

import math
import numbers
from collections.abc import Collection
from difflib import get_close_matches

from moemesh.errors import InputError, brief


def integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> int:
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


def choice(name: str, value: object, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise InputError(f"{name} must be one of {', '.join(allowed)}, not {brief(value)}")
    return value


def known_names(kind: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the {kind}s are {', '.join(known)}"
            raise InputError(f"unknown {kind} {brief(name)}; {hint}")
