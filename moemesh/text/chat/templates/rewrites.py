"""Ways to say the same conversation without something that a template cannot express.

Each leaves a conversation that lacks its feature as it is, and treats a turn the same when later turns follow, so that
the prefix cache keeps hitting. The text is already protected. An assistant's may hold markers, so it keeps its role.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby, takewhile

from moemesh.text.chat.conversation import INSTRUCTION_ROLES, Call, Message, change_calls
from moemesh.text.tools.calls import write_calls

_END_THINK = "</think>"
_MISTRAL_ID_LENGTH = 9


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tool_format: str


type Rewrite = Callable[[Chat], Iterator[Message]]


def apply(chat: Chat, rewrites: Collection[Rewrite]) -> Chat:
    for rewrite in _ORDER:
        if rewrite in rewrites:
            chat = replace(chat, messages=list(rewrite(chat)))
    return chat


def leading_instructions(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role in INSTRUCTION_ROLES, messages))


def with_instruction(messages: Sequence[Message], text: str) -> list[Message]:
    """Adds to the last of the leading instructions, or makes the first."""
    leading = leading_instructions(messages)
    last = leading[-1] if leading else Message("system")
    longer = replace(last, parts=(f"{last.text}\n\n{text}" if last.text else text,))
    return [*leading[:-1], longer, *messages[len(leading) :]]


# Parts, names and instructions


def joined_parts(chat: Chat) -> Iterator[Message]:
    for message in chat.messages:
        yield replace(message, parts=(message.text,)) if len(message.parts) > 1 else message


def names_in_text(chat: Chat) -> Iterator[Message]:
    return map(_with_name_in_text, chat.messages)


def developer_as_system(chat: Chat) -> Iterator[Message]:
    for message in chat.messages:
        yield replace(message, role="system") if message.role == "developer" else message


def one_leading_instruction(chat: Chat) -> Iterator[Message]:
    leading = leading_instructions(chat.messages)
    if leading:
        yield _join_all(leading)
    yield from chat.messages[len(leading) :]


def late_instructions_as_user(chat: Chat) -> Iterator[Message]:
    """They stay in their place. Moved to the top, each new one would change the whole prefix."""
    leading = leading_instructions(chat.messages)
    yield from leading
    for message in chat.messages[len(leading) :]:
        yield replace(message, role="user") if message.role in INSTRUCTION_ROLES else message


def leading_instructions_as_user(chat: Chat) -> Iterator[Message]:
    merged = leading_instructions(chat.messages)
    if merged:
        merged += [message for message in chat.messages[len(merged) : len(merged) + 1] if message.role == "user"]
        yield replace(_join_all(merged), role="user")
    yield from chat.messages[len(merged) :]


# The ids of calls


def distinct_ids(chat: Chat) -> Iterator[Message]:
    return _with_ids(chat, lambda call: True, lambda call, number: f"call_{number}")


def ids_with_names(chat: Chat) -> Iterator[Message]:
    """Kimi's templates name the function only through its id, which clients replace."""

    def is_good(call: Call) -> bool:
        prefix, _, number = (call.id or "").rpartition(":")
        return prefix == f"functions.{call.name}" and bool(re.fullmatch("[0-9]+", number))

    return _with_ids(chat, is_good, lambda call, number: f"functions.{call.name}:{number}")


def nine_character_ids(chat: Chat) -> Iterator[Message]:
    """Mistral's templates refuse any other length."""

    def shorten(text: str) -> str:
        return hashlib.sha256(text.encode()).hexdigest()[:_MISTRAL_ID_LENGTH]

    def is_good(call: Call) -> bool:
        return len(call.id or "") == _MISTRAL_ID_LENGTH

    for message in _with_ids(chat, is_good, lambda call, number: shorten(f"{call.id}:{number}")):
        if message.role == "tool" and not message.call and len(message.unknown_call_id or "") != _MISTRAL_ID_LENGTH:
            message = replace(message, unknown_call_id=shorten(message.unknown_call_id or ""))
        yield message


def _with_ids(chat: Chat, is_good: Callable[[Call], bool], make: Callable[[Call, int], str]) -> Iterator[Message]:
    """Replaces each id that is missing, not good, or already used in its turn."""
    used: set[str] = set()

    def with_id(call: Call) -> Call:
        if call.place == 0:
            used.clear()
        call_id = call.id if is_good(call) else None
        numbers = count(call.number)
        while call_id is None or call_id in used:
            call_id = make(call, next(numbers))
        used.add(call_id)
        return replace(call, id=call_id)

    return change_calls(chat.messages, with_id)


# Calls and their results


def every_call_answered(chat: Chat) -> Iterator[Message]:
    """For templates that hand out the calls to the results in turn, through the whole conversation."""
    answered = {message.call.number for message in chat.messages if message.call}
    for index, message in enumerate(chat.messages, 1):
        yield message
        if index < len(chat.messages):
            yield from (Message("tool", call=call) for call in message.calls if call.number not in answered)


def results_in_order(chat: Chat) -> Iterator[Message]:
    """For templates that show no ids, where only its position tells which call a result answers."""
    latest: tuple[Call, ...] = ()  # of the latest turn that made any
    for is_exchange, group in groupby(chat.messages, key=lambda message: bool(message.calls) or message.role == "tool"):
        messages = list(group)
        turns = [message for message in messages if message.calls]
        results = [message for message in messages if message.role == "tool"]
        latest = turns[-1].calls if turns else latest
        if not is_exchange or not all(result.call for result in results):
            yield from messages
            continue
        by_call = _by_call(results)
        for turn in turns:
            yield turn
            yield from _results_of(turn, by_call)
        for late in by_call.values():
            is_plain = latest == (late[0].call,)  # that it answers this call and no other
            yield from late if is_plain else map(_result_as_user, late)


def _by_call(results: Sequence[Message]) -> dict[int, list[Message]]:
    by_call = defaultdict(list)
    for result in results:
        if result.call:
            by_call[result.call.number].append(result)
    return dict(by_call)


def _results_of(turn: Message, by_call: dict[int, list[Message]]) -> Iterator[Message]:
    """Takes them out of `by_call`. An empty result holds the place of one that is missing before another."""
    needed = max((place + 1 for place, call in enumerate(turn.calls) if call.number in by_call), default=0)
    for place, call in enumerate(turn.calls[:needed], 1):
        own = by_call.pop(call.number, [Message("tool", call=call)])
        yield from own if place == len(turn.calls) else [_join_all(own)]


def stray_results_as_user(chat: Chat) -> Iterator[Message]:
    """Those that do not directly follow their call, or its other results."""
    calls: set[int] = set()
    for message in chat.messages:
        if message.role != "tool":
            calls = {call.number for call in message.calls}
        elif not calls or (message.call and message.call.number not in calls):
            message = _result_as_user(message)
            calls = set()
        yield message


def one_call_a_turn(chat: Chat) -> Iterator[Message]:
    """Each call is followed by its own result."""
    moved: set[int] = set()  # the calls whose results have been put after them
    for index, message in enumerate(chat.messages):
        if len(message.calls) < 2:
            if not (message.call and message.call.number in moved):
                yield message
            moved = moved if message.role == "tool" else set()
            continue
        following = (chat.messages[later] for later in range(index + 1, len(chat.messages)))
        by_call = _by_call(list(takewhile(lambda later: later.role == "tool", following)))
        moved = {call.number for call in message.calls}
        for call in message.calls:
            is_first = call is message.calls[0]
            yield replace(message, calls=(call,)) if is_first else Message("assistant", calls=(call,))
            yield from by_call.get(call.number, ())


def text_before_calls(chat: Chat) -> Iterator[Message]:
    for message in chat.messages:
        if message.calls and message.text:
            yield Message("assistant", message.parts, message.name)
            message = replace(message, parts=())
        yield message


def calls_as_text(chat: Chat) -> Iterator[Message]:
    for message in chat.messages:
        if message.calls:
            text = message.text + write_calls(message.calls, chat.tool_format)
            message = replace(message, parts=(text,), calls=())
        yield message


def results_as_user(chat: Chat) -> Iterator[Message]:
    for are_results, group in groupby(chat.messages, key=lambda message: message.role == "tool"):
        messages = list(group)
        yield from [_join_all(list(map(_result_as_user, messages)))] if are_results else messages


def alternate_roles(chat: Chat) -> Iterator[Message]:
    """Neighbours of one role are joined, and an empty turn fills any other gap. Calls and results are not counted."""
    due = "user"
    for role, group in groupby(chat.messages, key=lambda message: "calls" if message.calls else message.role):
        if role not in ("user", "assistant", "calls"):
            yield from group
            continue
        messages = list(group)
        if messages[0].role != due:
            # Mistral's templates find the last user's message by comparing it with the others, so no two are equal.
            yield Message(due, extras={"before_call": messages[0].calls[0].number} if role == "calls" else {})
        yield from messages if role == "calls" else [_join_all(messages)]
        due = "user" if role == "assistant" else "assistant"


def _result_as_user(result: Message) -> Message:
    name = result.call.name if result.call else result.name or "a tool"
    text = _with_name_in_text(result).text if result.call else result.text
    return Message("user", (f"Result of {name}:\n{text}",))


def _with_name_in_text(message: Message) -> Message:
    if not message.has_own_name:
        return message
    # Templates cut off all that comes before the end of an assistant's reasoning.
    before, end, text = message.text.rpartition(_END_THINK) if message.role == "assistant" else ("", "", message.text)
    return replace(message, name=None, parts=(f"{before}{end}{message.name}: {text}",))


def _join_all(messages: Sequence[Message]) -> Message:
    """One message with the text of them all, in the role of the last."""
    if len(messages) == 1:
        return messages[0]
    if len({message.name for message in messages}) > 1:
        messages = list(map(_with_name_in_text, messages))
    text = "\n\n".join(message.text for message in messages if message.text)
    reasoning = "\n\n".join(message.reasoning for message in messages if message.reasoning)
    extras = {key: value for message in messages for key, value in message.extras.items()}
    return replace(messages[-1], parts=(text,), reasoning=reasoning or None, extras=extras)


# A rewrite comes after those that can make its feature.
_ORDER: tuple[Rewrite, ...] = (
    joined_parts,
    names_in_text,
    developer_as_system,
    one_leading_instruction,
    late_instructions_as_user,
    leading_instructions_as_user,
    distinct_ids,
    ids_with_names,
    nine_character_ids,
    every_call_answered,
    results_in_order,
    one_call_a_turn,
    stray_results_as_user,
    text_before_calls,
    calls_as_text,
    results_as_user,
    alternate_roles,
)
