"""Finds out what a template leaves out: each piece in a copy of its input gets a tag, to look for in the prompt.

Looking for the pieces themselves would not do. Templates trim and escape them, and a short one is found anywhere.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from moemesh.text.chat.conversation import INSTRUCTION_ROLES, Call, Message, change_calls

# Digits survive any escaping or change of case, and can stand in for a number.
_TAG = re.compile("73519[0-9]{8}46")


class Kind(Enum):
    NAME = auto()
    INSTRUCTION = auto()
    USER_TEXT = auto()
    ASSISTANT_TEXT = auto()
    CALL = auto()
    RESULT = auto()
    TOOL = auto()


@dataclass(frozen=True)
class Piece:
    kind: Kind
    label: str  # for an error's message


_TEXT_KINDS = {
    **dict.fromkeys(INSTRUCTION_ROLES, Kind.INSTRUCTION),
    "user": Kind.USER_TEXT,
    "assistant": Kind.ASSISTANT_TEXT,
    "tool": Kind.RESULT,
}


def remove_tags(prompt: str) -> str:
    return _TAG.sub("", prompt)


class Tracer:
    def __init__(self) -> None:
        self._pieces: dict[str, Piece] = {}

    def tag(self, piece: Piece) -> str:
        tag = f"73519{len(self._pieces):08}46"
        self._pieces[tag] = piece
        return tag

    def find_lost(self, prompt: str) -> list[Piece]:
        shown = set(_TAG.findall(prompt))
        return [piece for tag, piece in self._pieces.items() if tag not in shown]

    def trace_messages(self, messages: Sequence[Message]) -> list[Message]:
        """Reasoning gets no tag, because templates leave it out on purpose."""
        turns = {call.number: index for index, message in enumerate(messages) for call in message.calls}

        def trace_call(call: Call) -> Call:
            piece = Piece(Kind.CALL, f"a call in messages[{turns[call.number]}]")
            return replace(call, name=self.tag(piece), arguments=self._trace_arguments(call.arguments, piece))

        with_calls = change_calls(messages, trace_call)
        return [self._trace_message(*entry) for entry in zip(range(len(messages)), messages, with_calls, strict=True)]

    def _trace_message(self, index: int, given: Message, traced: Message) -> Message:
        piece = Piece(_TEXT_KINDS[given.role], f"the content of messages[{index}], whose role is {given.role}")
        parts = tuple(self._trace_text(part, piece) if part.strip() else part for part in given.parts)
        name = given.name
        if given.has_own_name:
            name = self.tag(Piece(Kind.NAME, f"the name of messages[{index}]"))
        elif name and traced.call:
            name = traced.call.name
        return replace(traced, parts=parts, name=name)

    def _trace_text(self, text: str, piece: Piece) -> str:
        if piece.kind is Kind.ASSISTANT_TEXT:  # it may hold reasoning
            return self.tag(piece)
        return f"{self.tag(piece)} {text} {self.tag(piece)}"

    def _trace_arguments(self, value: Any, piece: Piece) -> Any:
        if isinstance(value, dict):
            return {self.tag(piece): self._trace_value(item, piece) for item in value.values()}
        return self.tag(piece)

    def _trace_value(self, value: Any, piece: Piece) -> Any:
        """One tag for each argument, inside a value of the same type."""
        if isinstance(value, dict):
            return {"key": self.tag(piece)}
        if isinstance(value, list):
            return [self.tag(piece)]
        if isinstance(value, str):
            return self.tag(piece)
        return value if value is None or isinstance(value, bool) else int(self.tag(piece))
