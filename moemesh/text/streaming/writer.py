"""Collects what a parser finds in a reply."""

import json
from collections.abc import Iterable

from moemesh.text.reply import Piece, ToolCall, join


class ReplyWriter:
    """What a parser writes to. A parser also uses a spare one to try out text that may prove to be no call."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []  # those that nobody has taken yet
        self.num_calls = 0
        # These describe the latest call.
        self._call_id = ""
        self._call_name = ""
        self._num_keys = 0

    def add_text(self, text: str) -> None:
        if text:
            self.pieces.append(Piece(text=text))

    def add_reasoning(self, text: str) -> None:
        if text:
            self.pieces.append(Piece(reasoning=text))

    def start_call(self, name: str, call_id: str) -> None:
        self._call_id = call_id
        self._call_name = name
        self._num_keys = 0
        self.num_calls += 1
        self._add_to_call("")

    def add_arguments(self, text: str) -> None:
        """Appends JSON text to the latest call's arguments."""
        if text:
            self._add_to_call(text)

    def add_calls(self, calls: Iterable[ToolCall]) -> None:
        """Adds whole calls, and numbers them after those that it has."""
        for call in calls:
            self.start_call(call.name, call.id)
            self.add_arguments(call.arguments)

    def whole_calls(self) -> tuple[ToolCall, ...]:
        """The calls in `pieces`, each with its arguments joined."""
        return join(self.pieces).tool_calls

    # For the formats whose arguments are not JSON

    def start_argument(self, key: str) -> None:
        """Writes a key and the punctuation around it. Its value must follow."""
        before = ", " if self._num_keys else "{"
        self.add_arguments(f"{before}{to_json(key)}: ")
        self._num_keys += 1

    def add_to_string(self, text: str) -> None:
        """Appends to a string whose opening quote has been written."""
        self.add_arguments(to_json(text)[1:-1])

    def end_arguments(self) -> None:
        self.add_arguments("}" if self._num_keys else "{}")

    def _add_to_call(self, text: str) -> None:
        call = ToolCall(index=self.num_calls - 1, id=self._call_id, name=self._call_name, arguments=text)
        self.pieces.append(Piece(tool_calls=(call,)))


def to_json(value: object) -> str:
    """JSON in which other scripts stay readable. Lone surrogates, which no protocol carries, stay escaped."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()
