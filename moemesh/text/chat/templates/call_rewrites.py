"""The rewrites of calls and their results. `rewrites.py` says what holds for every rewrite."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from moemesh.text.chat.conversation import Message, change_calls
from moemesh.text.chat.templates.rewrites import Chat, join_messages, with_name_in_text
from moemesh.text.tools import write_calls
from moemesh.text.tools.calls import Call
from moemesh.text.tools.formats import mistral

type _ResultsByCall = dict[int, list[Message]]  # by the call's number


# The ids of calls


def distinct_ids(chat: Chat) -> Iterator[Message]:
    """Gives each call an id that no other in its turn has."""
    return _with_ids(chat, is_valid=lambda call: True, make_id=lambda call, number: f"call_{number}")


def ids_with_names(chat: Chat) -> Iterator[Message]:
    """Makes ids such as functions.f:0. Kimi's templates name the function only in its id, which clients replace."""

    def is_valid(call: Call) -> bool:
        prefix, _, number = (call.id or "").rpartition(":")
        return prefix == f"functions.{call.name}" and re.fullmatch("[0-9]+", number) is not None

    def make_id(call: Call, number: int) -> str:
        return f"functions.{call.name}:{number}"

    return _with_ids(chat, is_valid, make_id)


def nine_character_ids(chat: Chat) -> Iterator[Message]:
    """Mistral's templates refuse an id of any other length."""

    def is_valid(call: Call) -> bool:
        return call.id is not None and len(call.id) == mistral.ID_LENGTH

    def make_id(call: Call, number: int) -> str:
        return _short_hash(f"{call.id}:{number}")

    for message in _with_ids(chat, is_valid, make_id):
        is_unmatched_result = message.role == "tool" and not message.answered_call
        given_id = message.unknown_call_id or ""
        if is_unmatched_result and len(given_id) != mistral.ID_LENGTH:
            message = replace(message, unknown_call_id=_short_hash(given_id))
        yield message


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[: mistral.ID_LENGTH]


def _with_ids(chat: Chat, is_valid: Callable[[Call], bool], make_id: Callable[[Call, int], str]) -> Iterator[Message]:
    """Replaces each id that is missing, not valid, or already used in its turn."""
    used: set[str] = set()

    def with_id(call: Call) -> Call:
        if call.index_in_turn == 0:
            used.clear()
        call_id = call.id if is_valid(call) else None
        number = call.number
        while call_id is None or call_id in used:
            call_id = make_id(call, number)
            number += 1
        used.add(call_id)
        return replace(call, id=call_id)

    return change_calls(chat.messages, with_id)


# Calls


def one_call_a_turn(chat: Chat) -> Iterator[Message]:
    """Splits a turn with several calls, so that each call is followed by its own results."""
    moved: set[int] = set()  # the calls whose results have been put after them
    for index, message in enumerate(chat.messages):
        if len(message.calls) > 1:
            results = _results_after(chat.messages, index)
            yield from _split_turn(message, _group_by_call(results))
            moved = {call.number for call in message.calls}
            continue

        is_moved = message.answered_call is not None and message.answered_call.number in moved
        if not is_moved:
            yield message
        if message.role != "tool":
            moved = set()


def _results_after(messages: Sequence[Message], index: int) -> Sequence[Message]:
    """The results that directly follow one message."""
    end = index + 1
    while end < len(messages) and messages[end].role == "tool":
        end += 1
    return messages[index + 1 : end]


def _split_turn(turn: Message, results: _ResultsByCall) -> Iterator[Message]:
    for index, call in enumerate(turn.calls):
        if index == 0:  # it keeps the turn's text and reasoning
            yield replace(turn, calls=(call,))
        else:
            yield Message("assistant", calls=(call,))
        yield from results.get(call.number, ())


def text_before_calls(chat: Chat) -> Iterator[Message]:
    """Gives the text beside calls a turn of its own."""
    for message in chat.messages:
        if message.calls and message.text:
            yield Message("assistant", message.parts, message.name)
            message = replace(message, parts=())
        yield message


def calls_as_text(chat: Chat) -> Iterator[Message]:
    """Writes calls into the assistant's text, as the model wrote them."""
    for message in chat.messages:
        if message.calls:
            calls_text = write_calls(message.calls, chat.tool_format)
            message = replace(message, parts=(message.text + calls_text,), calls=())
        yield message


# Results


def every_call_answered(chat: Chat) -> Iterator[Message]:
    """Adds an empty result for each open call, for templates that hand out all the calls to the results in turn."""
    answered = {message.answered_call.number for message in chat.messages if message.answered_call}
    last_index = len(chat.messages) - 1
    for index, message in enumerate(chat.messages):
        yield message
        if index == last_index:
            break
        for call in message.calls:
            if call.number not in answered:
                yield Message("tool", answered_call=call)


def results_in_order(chat: Chat) -> Iterator[Message]:
    """For templates that show no ids, where only its position tells which call a result answers."""
    latest_calls: tuple[Call, ...] = ()  # of the latest turn that made any
    for is_exchange, group in groupby(chat.messages, key=_is_call_or_result):
        messages = list(group)
        turns = [message for message in messages if message.calls]
        results = [message for message in messages if message.role == "tool"]
        if turns:
            latest_calls = turns[-1].calls
        if not is_exchange or not all(result.answered_call for result in results):
            yield from messages
            continue

        unplaced = _group_by_call(results)
        for turn in turns:
            yield turn
            yield from _take_results(turn, unplaced)
        for late_results in unplaced.values():  # their calls came before this exchange
            answers_only_call = latest_calls == (late_results[0].answered_call,)
            if answers_only_call:
                yield from late_results
            else:
                yield from map(_result_as_user, late_results)


def _is_call_or_result(message: Message) -> bool:
    return bool(message.calls) or message.role == "tool"


def _group_by_call(results: Sequence[Message]) -> _ResultsByCall:
    by_call: _ResultsByCall = {}
    for result in results:
        if result.answered_call:
            by_call.setdefault(result.answered_call.number, []).append(result)
    return by_call


def _take_results(turn: Message, unplaced: _ResultsByCall) -> Iterator[Message]:
    """Takes a turn's results out of `unplaced`. An empty one holds the place of one that is missing before another."""
    calls = list(turn.calls)
    while calls and calls[-1].number not in unplaced:
        calls.pop()

    for index, call in enumerate(calls):
        results = unplaced.pop(call.number, [Message("tool", answered_call=call)])
        if index == len(turn.calls) - 1:
            yield from results
        else:  # a second result would be taken for that of the next call
            yield join_messages(results)


def stray_results_as_user(chat: Chat) -> Iterator[Message]:
    """Makes a user's message of each result that does not directly follow its call, or that turn's other results."""
    open_calls: set[int] = set()
    for message in chat.messages:
        if message.role != "tool":
            open_calls = {call.number for call in message.calls}
            yield message
            continue

        answers_another_turn = message.answered_call is not None and message.answered_call.number not in open_calls
        if answers_another_turn or not open_calls:
            message = _result_as_user(message)
            open_calls = set()
        yield message


def results_as_user(chat: Chat) -> Iterator[Message]:
    """Makes one user's message of each run of results."""
    for are_results, group in groupby(chat.messages, key=lambda message: message.role == "tool"):
        if are_results:
            yield join_messages([_result_as_user(result) for result in group])
        else:
            yield from group


def _result_as_user(result: Message) -> Message:
    if result.answered_call:
        name = result.answered_call.name
        text = with_name_in_text(result).text
    else:
        name = result.name or "a tool"
        text = result.text
    return Message("user", (f"Result of {name}:\n{text}",))
