"""Learns a template's dialect, once, by trying small conversations on it.

Each has one feature, in the place where a template is likeliest to take it. So a rewrite is adopted only if the
template never shows that feature, and what it does show stays as transformers would have it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from moemesh.text.chat.conversation import Call, Message
from moemesh.text.chat.templates import rewrites
from moemesh.text.chat.templates.dialect import Dialect
from moemesh.text.chat.templates.jinja import Json, Template, TemplateRefusalError
from moemesh.text.chat.templates.rewrites import Chat, Rewrite
from moemesh.text.chat.templates.tracing import Tracer

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Text."}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "look_up", "description": "Text.", "parameters": _PARAMETERS}}
_FIRST = Call(0, 0, "call_first_of_two", "look_up", {"key": "value"})
_SECOND = Call(1, 1, "call_second_of_two", "look_up", {"key": "value"})

SYSTEM = Message("system", ("Text.",))
DEVELOPER = Message("developer", ("Text.",))
USER = Message("user", ("Text.",))
ASSISTANT = Message("assistant", ("Text.",))
CALL = Message("assistant", calls=(_FIRST,))
RESULT = Message("tool", ("Text.",), call=_FIRST)
TWO_CALLS = Message("assistant", calls=(_FIRST, _SECOND))
TWO_RESULTS = [RESULT, Message("tool", ("Other text.",), call=_SECOND)]


def learn_dialect(template: Template, tool_format: str) -> Dialect:
    probe = _Probe(template, tool_format)
    probe.learn_turns()
    probe.learn_instructions()
    probe.learn_calls()
    probe.learn_results()
    probe.learn_exchanges()
    probe.learn_parts()
    return probe.dialect


class _Probe:
    def __init__(self, template: Template, tool_format: str) -> None:
        self._template = template
        self._tool_format = tool_format
        self.dialect = Dialect()
        if "reasoning" in template.words:
            self.dialect = replace(self.dialect, reasoning_keys=(*self.dialect.reasoning_keys, "reasoning"))

    def learn_turns(self) -> None:
        self._choose([USER], [self._needing_parts("user")])
        both = self._needing_parts("user", "assistant")
        self._choose([USER, ASSISTANT, USER], [self._needing_parts("assistant"), both])
        self._rewrite_if_needed([USER, USER], rewrites.alternate_roles)
        self._rewrite_if_needed([USER, ASSISTANT, ASSISTANT, USER], rewrites.alternate_roles)

    def learn_instructions(self) -> None:
        as_user = self.dialect.adding(rewrites.leading_instructions_as_user, rewrites.late_instructions_as_user)
        self._choose([SYSTEM, USER], [self._needing_parts("system"), as_user])
        if self._knows_developer():
            self._choose([DEVELOPER, USER], [self._needing_parts("developer")])
        else:
            self.dialect = self.dialect.adding(rewrites.developer_as_system)
        self._rewrite_if_needed([SYSTEM, SYSTEM, USER], rewrites.one_leading_instruction)
        self._rewrite_if_needed([USER, ASSISTANT, SYSTEM, USER], rewrites.late_instructions_as_user)

    def learn_calls(self) -> None:
        if self._template.words & {"id", "tool_call_id"}:
            self.dialect = self.dialect.adding(rewrites.distinct_ids)
        id_forms: list[list[Rewrite]] = [[], [rewrites.nine_character_ids], [rewrites.ids_with_names]]
        forms = [
            replace(self.dialect.adding(*ids), null_beside_calls=is_null, text_arguments=as_text)
            for ids, is_null, as_text in product(id_forms, (False, True), (False, True))
        ]
        after: list[Message] = []
        if not self._choose([USER, CALL], forms):
            after = [RESULT]  # a template may take a last assistant's message for the start of the reply
            if not self._choose([USER, CALL, *after], forms):
                self._rewrite_if_needed([USER, CALL], rewrites.calls_as_text)
        if repr(_FIRST.arguments) in (self._render([USER, CALL, *after], self.dialect) or ""):
            self.dialect = replace(self.dialect, text_arguments=True)
        cut = Message("assistant", calls=(replace(_FIRST, arguments='{"key": "val'),))
        self._choose([USER, cut, *after], [replace(self.dialect, takes_cut_arguments=False)])

    def learn_results(self) -> None:
        forms = [
            self._needing_parts("tool"),
            replace(self.dialect, names_results=True),
            self.dialect.adding(rewrites.nine_character_ids),
            self.dialect.adding(rewrites.results_as_user),
            self.dialect.adding(rewrites.results_as_user, rewrites.calls_as_text),
        ]
        self._choose([USER, CALL, RESULT], forms)
        self._rewrite_if_needed([USER, CALL, RESULT, USER], rewrites.alternate_roles)
        if not self._pairs_by_id():
            self.dialect = self.dialect.adding(rewrites.results_in_order)
        if self._pairs_with_unanswered_calls():
            self.dialect = self.dialect.adding(rewrites.every_call_answered)

    def learn_exchanges(self) -> None:
        self._rewrite_if_needed([USER, TWO_CALLS, *TWO_RESULTS], rewrites.one_call_a_turn)
        self._rewrite_if_needed([USER, replace(CALL, parts=("Text.",)), RESULT], rewrites.text_before_calls)

    def learn_parts(self) -> None:
        """A template takes parts if a list of one gives the same prompt as the string."""
        samples = {
            "system": [SYSTEM, USER],
            "user": [USER],
            "assistant": [USER, ASSISTANT, USER],
            "tool": [USER, CALL, RESULT],
        }
        roles = set()
        for role, sample in samples.items():
            plain = self._render(sample, self.dialect)
            if plain is not None and plain == self._render(sample, self._needing_parts(role)):
                roles.add(role)
        self.dialect = replace(self.dialect, takes_parts=frozenset(roles))

    def _knows_developer(self) -> bool:
        """As a role of its own. Some templates write out any role, though their models have never seen this one."""
        if "developer" not in self._template.fields:
            return False
        return self._render([DEVELOPER, USER], self.dialect) != self._render([SYSTEM, USER], self.dialect)

    def _pairs_by_id(self) -> bool:
        """Whether the prompt changes when two results swap their ids."""
        messages = self.dialect.write(Chat([USER, TWO_CALLS, *TWO_RESULTS], self._tool_format))
        first, second = messages[-2:]
        if "tool_call_id" not in first:
            return False
        first_swapped = first | {"tool_call_id": second["tool_call_id"]}
        second_swapped = second | {"tool_call_id": first["tool_call_id"]}
        return self._run(messages) != self._run([*messages[:-2], first_swapped, second_swapped])

    def _pairs_with_unanswered_calls(self) -> bool:
        """Whether an earlier call that has no result lends its name to the result of a later one."""
        unanswered = Message("assistant", calls=(replace(_FIRST, name="left_open"),))
        later = Message("assistant", calls=(replace(_SECOND, place=0),))
        sample = [USER, unanswered, USER, later]
        before = self._render(sample, self.dialect) or ""
        after = self._render([*sample, TWO_RESULTS[1]], self.dialect) or ""
        return after.count("left_open") > before.count("left_open") > 0

    def _needing_parts(self, *roles: str) -> Dialect:
        return replace(self.dialect, needs_parts=self.dialect.needs_parts | set(roles))

    def _rewrite_if_needed(self, sample: Sequence[Message], rewrite: Rewrite) -> None:
        self._choose(sample, [self.dialect.adding(rewrite)])

    def _choose(self, sample: Sequence[Message], others: Iterable[Dialect]) -> bool:
        """Keeps the dialect if it shows all of the sample, or else takes the first other that does. False if none."""
        tracer = Tracer()
        traced = tracer.trace_messages(sample)
        for dialect in (self.dialect, *others):
            messages = dialect.write(Chat(traced, self._tool_format))
            prompts = (self._run_with(messages, tools) for tools in ([_TOOL], None))
            if any(prompt is not None and not tracer.find_lost(prompt) for prompt in prompts):
                self.dialect = dialect
                return True
        return False

    def _render(self, sample: Sequence[Message], dialect: Dialect) -> str | None:
        return self._run(dialect.write(Chat(sample, self._tool_format)))

    def _run(self, messages: list[Json]) -> str | None:
        """Some templates show calls only if there are tools, and others refuse tools."""
        return self._run_with(messages, [_TOOL]) or self._run_with(messages, None)

    def _run_with(self, messages: list[Json], tools: list[Any] | None) -> str | None:
        try:
            return self._template.render(messages, tools, {})
        except TemplateRefusalError:
            return None
