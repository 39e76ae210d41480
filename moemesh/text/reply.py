"""The parts of a reply: its text, its reasoning and its calls to tools."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model made. In a `Delta`, `arguments` is only the part that is new."""

    # Users' pickles name this class by its module, so it must stay in this file.

    index: int  # among the reply's calls
    id: str
    name: str
    arguments: str  # a JSON object, as text


class Piece(NamedTuple):
    """What some tokens add to a reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


NOTHING = Piece()


def join(pieces: Iterable[Piece]) -> Piece:
    """Joins consecutive pieces into one, in which each call appears once."""
    texts, reasonings, calls_of_each = zip(NOTHING, *pieces, strict=True)
    fragments = list(chain.from_iterable(calls_of_each))
    calls = _join_calls(fragments) if fragments else ()
    return Piece("".join(texts), "".join(reasonings), calls)


def _join_calls(fragments: list[ToolCall]) -> tuple[ToolCall, ...]:
    arguments: dict[tuple[int, str, str], list[str]] = {}
    for fragment in fragments:
        key = (fragment.index, fragment.id, fragment.name)
        arguments.setdefault(key, []).append(fragment.arguments)

    calls = []
    for (index, call_id, name), parts in arguments.items():
        calls.append(ToolCall(index=index, id=call_id, name=name, arguments="".join(parts)))
    return tuple(calls)
