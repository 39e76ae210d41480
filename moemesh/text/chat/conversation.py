"""A conversation as typed values, with each tool's result tied to the call that it answers."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from moemesh.errors import InputError

INSTRUCTION_ROLES = ("system", "developer")
_OWN_KEYS = ("role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id")


@dataclass(frozen=True)
class Call:
    number: int  # among all the calls of the conversation
    place: int  # among those of its turn
    id: str | None
    name: str
    arguments: dict[str, Any] | str  # text only if it is not a JSON object


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str, ...] = ()
    name: str | None = None
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    call: Call | None = None  # the one that a result answers
    unknown_call_id: str | None = None  # a result's, if no earlier call has it
    extras: Mapping[str, Any] = field(default_factory=dict)  # further keys, which a template may read

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def has_own_name(self) -> bool:
        """A result's name mostly repeats that of its call."""
        return bool(self.name) and (self.call is None or self.call.name != self.name)


def read_conversation(checked: Sequence[Mapping[str, Any]]) -> list[Message]:
    """From the messages that `check_messages` returns."""
    pairing = _Pairing()
    messages = []
    for given in checked:
        extras = {key: value for key, value in given.items() if key not in _OWN_KEYS}
        calls = pairing.add_calls(given["tool_calls"]) if "tool_calls" in given else ()
        parts = tuple(given["content"])
        message = Message(given["role"], parts, given.get("name"), given.get("reasoning_content"), calls, extras=extras)
        if message.role == "tool":
            call_id = given.get("tool_call_id") or None
            call = pairing.answer(call_id, message.name)
            message = replace(message, call=call, unknown_call_id=None if call else call_id)
        messages.append(message)
    return messages


def refuse_own_tools(messages: Iterable[Message]) -> None:
    for index, message in enumerate(messages):
        if message.extras.get("tools"):
            raise InputError(f"messages[{index}] declares tools, which this model takes only as the request's tools")


def change_calls(messages: Iterable[Message], change: Callable[[Call], Call]) -> Iterator[Message]:
    """Changes each call once, in order, and keeps its results tied to it."""
    changed: dict[int, Call] = {}
    for message in messages:
        if message.calls:
            message = replace(message, calls=tuple(map(change, message.calls)))
            changed |= {call.number: call for call in message.calls}
        if message.call:
            message = replace(message, call=changed[message.call.number])
        yield message


class _Pairing:
    """Clients leave ids out, and models use them again, so a result is looked for in the latest turn first."""

    def __init__(self) -> None:
        self._count = 0
        self._latest_with_id: dict[str | None, Call] = {}
        self._answered: set[int] = set()
        self._turn: defaultdict[tuple[str, str | None], deque[Call]] = defaultdict(deque)  # by what a result may give

    def add_calls(self, given: Sequence[Mapping[str, Any]]) -> tuple[Call, ...]:
        self._turn.clear()
        calls = []
        for place, entry in enumerate(given):
            function = entry["function"]
            call = Call(self._count + place, place, entry.get("id") or None, function["name"], function["arguments"])
            for key in ("id", call.id), ("name", call.name), ("name", None):
                self._turn[key].append(call)
            self._latest_with_id[call.id] = call
            calls.append(call)
        self._count += len(calls)
        return tuple(calls)

    def answer(self, call_id: str | None, name: str | None) -> Call | None:
        candidates = self._turn[("id", call_id) if call_id else ("name", name or None)]
        while candidates:
            call = candidates.popleft()
            if call.number not in self._answered:
                self._answered.add(call.number)
                return call
        return self._latest_with_id.get(call_id) if call_id else None
