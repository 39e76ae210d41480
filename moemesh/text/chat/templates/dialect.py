"""The form in which one template takes a conversation."""

from dataclasses import dataclass, replace
from typing import Any, Self

from moemesh.text.chat.conversation import Call, Message
from moemesh.text.chat.templates.jinja import Json
from moemesh.text.chat.templates.rewrites import Chat, Rewrite, apply
from moemesh.text.tools.calls import json_arguments, keyed_arguments


@dataclass(frozen=True)
class Dialect:
    """The defaults are what most templates take."""

    rewrites: frozenset[Rewrite] = frozenset()
    needs_parts: frozenset[str] = frozenset()  # the roles whose content must be a list
    takes_parts: frozenset[str] = frozenset()  # those for which it may be
    null_beside_calls: bool = False  # whether empty content is None there
    text_arguments: bool = False  # whether a call's arguments are JSON text, and not a dict
    takes_cut_arguments: bool = True  # whether those that are not a JSON object can be given as text
    names_results: bool = False  # whether a result must have its tool's name
    reasoning_keys: tuple[str, ...] = ("reasoning_content", "thinking")

    def adding(self, *rewrites: Rewrite) -> Self:
        return replace(self, rewrites=self.rewrites | set(rewrites))

    def write(self, chat: Chat) -> list[Json]:
        """The template's `messages`."""
        return [self._write_message(message) for message in apply(chat, self.rewrites).messages]

    def _write_message(self, message: Message) -> Json:
        written = {"role": message.role, "content": self._write_content(message)}
        if message.name is not None:
            written["name"] = message.name
        elif message.call and self.names_results:
            written["name"] = message.call.name
        if message.reasoning is not None:
            written |= dict.fromkeys(self.reasoning_keys, message.reasoning)
        if message.calls:
            written["tool_calls"] = [self._write_call(call) for call in message.calls]
        if call_id := message.call.id if message.call else message.unknown_call_id:
            written["tool_call_id"] = call_id
        return {**written, **message.extras}

    def _write_content(self, message: Message) -> Any:
        if message.calls and self.null_beside_calls and not message.text:
            return None
        if message.role in self.needs_parts or (len(message.parts) > 1 and message.role in self.takes_parts):
            return [{"type": "text", "text": part} for part in message.parts or ("",)]
        return message.text

    def _write_call(self, call: Call) -> Json:
        arguments = call.arguments if self.takes_cut_arguments else keyed_arguments(call)
        if self.text_arguments:
            arguments = json_arguments(replace(call, arguments=arguments))
        given_id = {"id": call.id} if call.id else {}
        return {**given_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
