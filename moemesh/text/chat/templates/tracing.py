"""Finds out what a template leaves out: each item in a copy of its input gets a tag, to look for in the prompt.

Looking for the items themselves would not do. Templates trim and escape them, and a short one is found anywhere.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from moemesh.text.chat.conversation import INSTRUCTION_ROLES, Message, change_calls
from moemesh.text.tools.calls import Call
from moemesh.type_aliases import JsonObject

# Digits survive any escaping or change of case, and can stand in for a number.
_TAG = re.compile("73519[0-9]{8}46")


class ItemKind(Enum):
    NAME = auto()
    INSTRUCTION = auto()
    USER_TEXT = auto()
    ASSISTANT_TEXT = auto()
    CALL = auto()
    RESULT = auto()
    TOOL = auto()


@dataclass(frozen=True)
class Item:
    """Something that the prompt must show."""

    kind: ItemKind
    label: str  # for an error's message


_TEXT_KINDS = {
    **dict.fromkeys(INSTRUCTION_ROLES, ItemKind.INSTRUCTION),
    "user": ItemKind.USER_TEXT,
    "assistant": ItemKind.ASSISTANT_TEXT,
    "tool": ItemKind.RESULT,
}


def remove_tags(prompt: str) -> str:
    return _TAG.sub("", prompt)


class Tracer:
    """Hands out tags, and remembers the item that each stands for."""

    def __init__(self) -> None:
        self._items: dict[str, Item] = {}

    def tag(self, item: Item) -> str:
        """Makes a new tag. An item may have several, and is lost if any of them is."""
        tag = f"73519{len(self._items):08}46"
        self._items[tag] = item
        return tag

    def find_lost(self, prompt: str) -> list[Item]:
        """The item of each tag that the prompt lacks, in the order of tagging."""
        shown = set(_TAG.findall(prompt))
        return [item for tag, item in self._items.items() if tag not in shown]

    def trace_messages(self, messages: Sequence[Message]) -> list[Message]:
        """Returns copies with tags. Reasoning gets none, because templates leave it out on purpose."""
        message_indices = {}  # by the call's number
        for index, message in enumerate(messages):
            for call in message.calls:
                message_indices[call.number] = index

        def trace_call(call: Call) -> Call:
            item = Item(ItemKind.CALL, f"a call in messages[{message_indices[call.number]}]")
            name = self.tag(item)
            return replace(call, name=name, arguments=self._trace_arguments(call.arguments, item))

        traced = []
        for index, with_traced_calls in enumerate(change_calls(messages, trace_call)):
            traced.append(self._trace_message(index, messages[index], with_traced_calls))
        return traced

    def _trace_message(self, index: int, given: Message, with_traced_calls: Message) -> Message:
        item = Item(_TEXT_KINDS[given.role], f"the content of messages[{index}], whose role is {given.role}")
        parts = tuple(self._trace_text(part, item) for part in given.parts)

        name = given.name
        if given.has_own_name:
            name = self.tag(Item(ItemKind.NAME, f"the name of messages[{index}]"))
        elif name and with_traced_calls.answered_call:
            name = with_traced_calls.answered_call.name
        return replace(with_traced_calls, parts=parts, name=name)

    def _trace_text(self, text: str, item: Item) -> str:
        if not text.strip():
            return text
        if item.kind is ItemKind.ASSISTANT_TEXT:  # it may hold reasoning, so the tag replaces it
            return self.tag(item)
        return f"{self.tag(item)} {text} {self.tag(item)}"

    def _trace_arguments(self, arguments: JsonObject | str, item: Item) -> JsonObject | str:
        if not isinstance(arguments, dict):
            return self.tag(item)
        return {self.tag(item): self._trace_value(value, item) for value in arguments.values()}

    def _trace_value(self, value: object, item: Item) -> object:
        """One tag for an argument, inside a value of the same type."""
        if isinstance(value, dict):
            return {"key": self.tag(item)}
        if isinstance(value, list):
            return [self.tag(item)]
        if isinstance(value, str):
            return self.tag(item)
        if value is None or isinstance(value, bool):
            return value
        return int(self.tag(item))
