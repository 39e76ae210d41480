"""The checks of those arguments of `moemesh.load` that need one of their own, and the values that they return."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from moemesh import checks
from moemesh.declarations import OneOf
from moemesh.errors import InputError, brief
from moemesh.text.values import check_text

DEFAULT_DRAFT_TOKENS = 15  # for speculate=True
MAX_DRAFT_TOKENS = 63

type Speculation = Literal["ngram", "mtp", "draft"]
# The most tokens that each way of guessing drafts at once, without `draft_tokens`.
USUAL_DRAFT_TOKENS: dict[Speculation, int] = {"ngram": DEFAULT_DRAFT_TOKENS, "mtp": 3, "draft": 5}

_AUTO_DTYPE = "bfloat16"  # whatever the checkpoint holds: the peers too narrow float32 to 16 bits
_FLOAT16_NAMES = ("float16", "half", "fp16")


def check_speculate(name: str, value: object) -> int:
    """Returns the most tokens to guess at once."""
    if isinstance(value, bool):
        return DEFAULT_DRAFT_TOKENS if value else 0
    if isinstance(value, str) and value in USUAL_DRAFT_TOKENS:
        raise InputError(f"{name}={value!r} is an argument of load; a request's is a number of tokens, true or false")
    return checks.integer(name, value, 0, MAX_DRAFT_TOKENS)


def check_way_to_speculate(name: str, value: object) -> int | Speculation:
    """To `load`, None and any other false value mean off."""
    if not value:
        return 0
    if not isinstance(value, str):
        return check_speculate(name, value)
    for way in USUAL_DRAFT_TOKENS:
        if value == way:
            return way
    raise InputError(
        f"{name} must be one of {', '.join(USUAL_DRAFT_TOKENS)}, or a number of tokens, not {brief(value)}"
    )


class OneOfDtypes(OneOf):
    """Also takes a type in place of its name, such as `jnp.float32`. It turns "auto" into the type that runs."""

    def __call__(self, name: str, value: object) -> str:
        if hasattr(value, "__name__"):
            value = value.__name__
        elif hasattr(value, "name"):
            value = value.name
        if isinstance(value, str) and value in _FLOAT16_NAMES:
            raise InputError(
                f"{name} must be one of {', '.join(self.choices)}, not {value!r}: moemesh does not compute in float16. "
                "bfloat16 takes the same memory, and loads float16 checkpoints too"
            )
        chosen = super().__call__(name, value)
        return _AUTO_DTYPE if chosen == "auto" else chosen


@dataclass(frozen=True)
class HostCacheSize:
    """What a peer's flags give in place of `host_cache_tokens`, which follows once the model is known."""

    amount: float
    unit: Literal["times the devices' cache", "bytes for each device", "bytes for each data row"]

    def __repr__(self) -> str:
        return f"{self.amount:g} {self.unit}"


def check_host_cache(name: str, value: object) -> int | HostCacheSize:
    return value if isinstance(value, HostCacheSize) else checks.integer(name, value, 0)


def check_text_or_path(name: str, value: object) -> object:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InputError(f"{name} must be a string or a path, and not empty; got {brief(value)}")
    return value


def check_adapters(name: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dict from names to folders, hub ids or URLs, not {brief(value)}")
    adapters = {}
    for adapter, source in value.items():
        if not isinstance(adapter, str) or not adapter:
            raise InputError(f"{name}: an adapter's name must be a string, and not empty; got {brief(adapter)}")
        check_text(f"{name}: an adapter's name", adapter)
        check_text_or_path(f"{name}[{brief(adapter)}]", source)
        adapters[adapter] = os.fspath(source)
    return adapters


def check_coordinator(name: str, value: object) -> object:
    host, _, port = str(value).rpartition(":")
    is_port = port.isdecimal() and len(port) < 6 and 0 < int(port) < 2**16
    if not host or not is_port:
        raise InputError(f"{name} must be HOST:PORT, of process 0, not {brief(value)}")
    return value
