"""The parts of a reply: its text, its reasoning and its calls to tools."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """In a `Delta`, `arguments` is only the part that is new."""

    index: int  # among the reply's calls
    id: str
    name: str
    arguments: str  # a JSON object, as text


class Piece(NamedTuple):
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


NOTHING = Piece()


def join(pieces: Iterable[Piece]) -> Piece:
    texts, reasonings, calls = zip(Piece(), *pieces, strict=True)
    parts: dict[tuple[int, str, str], list[str]] = {}
    for call in (call for some in calls for call in some):
        parts.setdefault((call.index, call.id, call.name), []).append(call.arguments)
    whole = (ToolCall(index=i, id=id_, name=name, arguments="".join(text)) for (i, id_, name), text in parts.items())
    return Piece("".join(texts), "".join(reasonings), tuple(whole))


class Reply:
    """What a parser writes to. `pieces` holds what nobody has taken yet."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.calls = 0
        self._call, self._keys = ("", ""), 0

    def text(self, text: str) -> None:
        if text:
            self.pieces.append(Piece(text=text))

    def reasoning(self, text: str) -> None:
        if text:
            self.pieces.append(Piece(reasoning=text))

    def start_call(self, name: str, call_id: str) -> None:
        self._call, self._keys, self.calls = (call_id, name), 0, self.calls + 1
        self._add_to_call("")

    def arguments(self, text: str) -> None:
        if text:
            self._add_to_call(text)

    # For the formats that do not write JSON themselves:

    def key(self, key: str) -> None:
        self.arguments(f"{', ' if self._keys else '{'}{to_json(key)}: ")
        self._keys += 1

    def in_string(self, text: str) -> None:
        self.arguments(to_json(text)[1:-1])

    def end_keys(self) -> None:
        self.arguments("}" if self._keys else "{}")

    def _add_to_call(self, text: str) -> None:
        call = ToolCall(index=self.calls - 1, id=self._call[0], name=self._call[1], arguments=text)
        self.pieces.append(Piece(tool_calls=(call,)))


def to_json(value: object) -> str:
    """Other scripts stay readable. Lone surrogates, which no protocol carries, stay escaped."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
