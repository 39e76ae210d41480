"""The parts of a reply: its text, its reasoning and its calls to tools."""

import json
from collections.abc import Callable, Iterable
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
        self._id = ""
        self._name = ""
        self._keys = 0

    def text(self, text: str) -> None:
        if text:
            self.pieces.append(Piece(text=text))

    def reasoning(self, text: str) -> None:
        if text:
            self.pieces.append(Piece(reasoning=text))

    def start_call(self, name: str, call_id: str) -> None:
        self._id = call_id
        self._name = name
        self._keys = 0
        self.calls += 1
        self._add_to_call("")

    def add_calls(self, calls: Iterable[ToolCall]) -> None:
        for call in calls:
            self.start_call(call.name, call.id)
            self.arguments(call.arguments)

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
        call = ToolCall(index=self.calls - 1, id=self._id, name=self._name, arguments=text)
        self.pieces.append(Piece(tool_calls=(call,)))


class Prose:
    """Text or reasoning with markup taken out of it. The whitespace around the markup is kept only between words."""

    def __init__(self, sink: Callable[[str], object]) -> None:
        self._sink = sink
        self._space: list[str] = []  # held back until words follow
        self._space_before_gap: str | None = None  # None unless markup has come since the last words
        self.has_words = False
        self._is_fenced = False  # at the start of this line
        self._backticks = 0  # in this line
        self.last = ""  # the character before the present place; empty after markup

    @property
    def is_in_gap(self) -> bool:
        return self._space_before_gap is not None

    @property
    def is_in_code(self) -> bool:
        return self._is_fenced != (self._backticks % 2 == 1)

    def add(self, text: str) -> None:
        self._count_backticks(text)
        self.last = text[-1:] or self.last
        body = text.rstrip()
        if body and self.is_in_gap:
            words = body.lstrip()
            space = self._space_before_gap or "".join(self._space) + body[: -len(words)] or "\n"
            self._sink(space + words if self.has_words else words)
        elif body:
            self._sink("".join(self._space) + body)
        if body:
            self.has_words = True
            self._space_before_gap = None
            self._space.clear()
        self._space.append(text[len(body) :])

    def gap(self) -> None:
        """Markup was here."""
        if not self.is_in_gap:
            self._space_before_gap = "".join(self._space)
        self._space.clear()
        self.last = ""

    def flush(self) -> None:
        """Passes on whitespace that no markup has touched."""
        if not self.is_in_gap:
            self._sink("".join(self._space))
            self._space.clear()

    def _count_backticks(self, text: str) -> None:
        """A fence lasts beyond its line, and a lone backtick does not."""
        *lines, rest = text.split("\n")
        for line in lines:
            self._backticks += line.count("`")
            if self._backticks >= len("```"):
                self._is_fenced = self.is_in_code
            self._backticks = 0
        self._backticks += rest.count("`")


def to_json(value: object) -> str:
    """Other scripts stay readable. Lone surrogates, which no protocol carries, stay escaped."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
