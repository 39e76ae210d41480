"""Writes JSON in pieces, so that an answer of any size takes little memory and never holds the event loop for long."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

PIECE_BYTES = 2**16


@dataclass(frozen=True)
class LazyArray:
    """A JSON array whose items are made as it is written."""

    make: Callable[[Any], Any]
    parts: tuple[Sequence[Any], ...]
    at_once: int


def array_of[T](make: Callable[[T], Any], *parts: Sequence[T], at_once: int = 64) -> list[Any] | LazyArray:
    """What `make` gives for each item of the parts. No more than `at_once` of those exist at a time."""
    if sum(map(len, parts)) > at_once:
        return LazyArray(make, parts, at_once)
    return [make(item) for part in parts for item in part]


def fragments(value: Any) -> Iterator[str]:
    """They join up to the value's JSON."""
    if isinstance(value, LazyArray):
        items = map(value.make, itertools.chain(*value.parts))
        yield from _array(map(list, itertools.batched(items, value.at_once)))
    elif (text := _encode_at_once(value)) is not None:
        yield text
    elif isinstance(value, list):
        yield from _array([value])
    else:
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else '{'}{json.dumps(key)}:"
            yield from fragments(item)
        yield "}"


def pieces(texts: Iterable[str]) -> Iterator[bytes]:
    """The texts, joined and cut anew. All pieces but the last have `PIECE_BYTES`, and none is empty."""
    held = bytearray()
    for text in texts:
        held += text.encode()
        while len(held) >= PIECE_BYTES:
            yield bytes(held[:PIECE_BYTES])
            del held[:PIECE_BYTES]
    if held:
        yield bytes(held)


class _HoldsLazyArray(Exception):
    pass


def _refuse(value: object) -> NoReturn:
    raise _HoldsLazyArray if isinstance(value, LazyArray) else TypeError(f"JSON has no {type(value).__name__}")


# As ASCII, because some clients also split lines at U+2028 and the like.
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_refuse)


def _encode_at_once(value: Any) -> str | None:
    try:
        return _ENCODER.encode(value)
    except _HoldsLazyArray:
        return None


def _array(batches: Iterable[list[Any]]) -> Iterator[str]:
    """There is at least one batch, and none is empty."""
    separator = "["
    for batch in batches:
        if (text := _encode_at_once(batch)) is not None:
            yield separator + text[1:-1]
            separator = ","
            continue
        for item in batch:
            yield separator
            yield from fragments(item)
            separator = ","
    yield "]"
