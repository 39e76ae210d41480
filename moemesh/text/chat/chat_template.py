"""Makes a prompt with a checkpoint's chat template, and sees that all of the conversation is in it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from moemesh import checks
from moemesh.errors import InputError, brief
from moemesh.text.chat.base import ChatFormat, ChatRequest
from moemesh.text.chat.conversation import Message, read_conversation, refuse_own_tools
from moemesh.text.chat.messages import check_messages
from moemesh.text.chat.templates import rewrites
from moemesh.text.chat.templates.declarations import Declarations, list_tools, protect_tags, trace_names
from moemesh.text.chat.templates.dialect import Dialect
from moemesh.text.chat.templates.jinja import Json, Template, TemplateRefusalError
from moemesh.text.chat.templates.probing import USER, learn_dialect
from moemesh.text.chat.templates.rewrites import Chat, Rewrite
from moemesh.text.chat.templates.tracing import Kind, Piece, Tracer, remove_tags
from moemesh.text.tokenizers.base import TokenizerBackend
from moemesh.text.tokenizers.markers import MarkerGuard
from moemesh.text.values import map_strings

# What to try, mildest first, when a template loses a piece that it shows in other conversations.
_REMEDIES: dict[Kind, tuple[Rewrite, ...]] = {
    Kind.NAME: (rewrites.names_in_text,),
    Kind.INSTRUCTION: (
        rewrites.joined_parts,
        rewrites.developer_as_system,
        rewrites.one_leading_instruction,
        rewrites.late_instructions_as_user,
        rewrites.leading_instructions_as_user,
    ),
    Kind.USER_TEXT: (rewrites.joined_parts, rewrites.alternate_roles),
    Kind.ASSISTANT_TEXT: (rewrites.joined_parts, rewrites.text_before_calls, rewrites.alternate_roles),
    Kind.CALL: (rewrites.one_call_a_turn, rewrites.text_before_calls, rewrites.calls_as_text),
    Kind.RESULT: (
        rewrites.joined_parts,
        rewrites.results_in_order,
        rewrites.stray_results_as_user,
        rewrites.results_as_user,
    ),
}
_AFTER_A_REFUSAL = (rewrites.text_before_calls, rewrites.stray_results_as_user, rewrites.results_as_user)
_CUT = "\ufdd0\ufdd3"  # where a prompt that continues its last message ends; protected text never has it


class ChatTemplate(ChatFormat):
    def __init__(self, backend: TokenizerBackend, sources: Mapping[str, str], named_tokens: Mapping[str, str]) -> None:
        """`sources` has the template "default", and perhaps "tool_use" for conversations with tools."""
        self._backend = backend
        self._sources = sources
        self._named_tokens = named_tokens
        self._writers: dict[tuple[str, str], _PromptWriter] = {}  # made when first needed

    def encode(self, request: ChatRequest) -> list[int]:
        messages = request.messages
        tools = request.tools
        options = request.options
        token_limit = request.token_limit
        backend = self._backend
        writer = self._writer("tool_use" if tools and "tool_use" in self._sources else "default", request.tool_format)
        # A protected key sorts elsewhere and is not found in `required`, so keys are protected only where they must be.
        tag_guard = backend.guard if writer.template.builds_tags else None
        conversation = read_conversation([_protect(backend, given, tag_guard) for given in check_messages(messages)])
        tools = protect_tags(_check_tools(map_strings(tools, backend.guard.protect)), tag_guard)
        protected = _Request(conversation, tools, map_strings(options, backend.guard.protect), token_limit)
        return backend.encode_protected(writer.write(protected), add_special_tokens=False, token_limit=token_limit)

    def _writer(self, name: str, tool_format: str) -> "_PromptWriter":
        key = name, tool_format
        if key not in self._writers:
            self._writers[key] = _PromptWriter(Template(self._sources[name], self._named_tokens), tool_format)
        return self._writers[key]


@dataclass(frozen=True)
class _Request:
    """All of its text is protected."""

    messages: list[Message]
    tools: list[Json] | None
    options: Json
    token_limit: int | None


class _PromptWriter:
    def __init__(self, template: Template, tool_format: str) -> None:
        self.template = template
        self._tool_format = tool_format
        self._dialect = learn_dialect(template, tool_format)
        question = self._dialect.write(Chat([USER], tool_format))
        self._declarations = Declarations(lambda tools: template.render(question, tools, {}))

    def write(self, request: _Request) -> str:
        if "tools" not in self.template.fields:
            refuse_own_tools(request.messages)
        if request.options.get("documents") and "documents" not in self.template.words:
            raise InputError("the model's chat template does not read documents; put them in a message")
        if checks.flag("continue_final_message", request.options.get("continue_final_message", False)):
            return self._continue(request)
        return self._write_with_tools(request)

    def _continue(self, request: _Request) -> str:
        """A prompt that stops at the end of the last message's text."""
        *earlier, last = request.messages
        if request.options.get("add_generation_prompt") or last.calls:
            raise InputError("continue_final_message goes with neither add_generation_prompt nor a last call to a tool")
        *parts, end = last.parts or ("",)
        messages = [*earlier, replace(last, parts=(*parts, f"{end}{_CUT} "))]
        options = request.options | {"add_generation_prompt": False}
        kept, cut, rest = self._write_with_tools(replace(request, messages=messages, options=options)).rpartition(_CUT)
        if not cut:
            raise InputError("the model's chat template changes the last message too much for continue_final_message")
        return kept if rest.startswith(" ") else kept.rstrip()  # the template trims messages

    def _write_with_tools(self, request: _Request) -> str:
        if not request.tools:
            return self._write(request, "")
        given, listed = self._declarations.divide(request.tools)
        if given:
            with suppress(_LostToolError):
                return self._write(replace(request, tools=given), list_tools(listed, None) if listed else "")
        return self._write(replace(request, tools=None), list_tools(request.tools, self._tool_format))

    def _write(self, request: _Request, tool_list: str) -> str:
        """`tool_list` declares the tools that the template does not."""
        tracer = Tracer()
        messages = request.messages
        traced = tracer.trace_messages(messages)
        traced_tools = list(trace_names(request.tools, tracer)) if request.tools else request.tools
        if tool_list:
            messages = rewrites.with_instruction(messages, tool_list)
            traced = rewrites.with_instruction(traced, tracer.tag(Piece(Kind.INSTRUCTION, "the tools")))
        dialect = self._fit(replace(request, messages=traced, tools=traced_tools), tracer)
        return self._render(replace(request, messages=messages), dialect)

    def _render(self, request: _Request, dialect: Dialect) -> str:
        messages = dialect.write(Chat(request.messages, self._tool_format))
        return self.template.render(messages, request.tools, request.options, request.token_limit)

    def _fit(self, traced: _Request, tracer: Tracer) -> Dialect:
        """The template's dialect, with whatever further rewrites it takes to show all of this conversation."""
        dialect = self._dialect
        failure: InputError | None = None
        while True:
            try:
                lost = tracer.find_lost(self._render(traced, dialect))
            except TemplateRefusalError as refusal:
                failure = failure or InputError(remove_tags(str(refusal)))
                remedies: tuple[Rewrite, ...] = _AFTER_A_REFUSAL
            else:
                if not lost:
                    return dialect
                if lost[0].kind is Kind.TOOL:
                    raise _LostToolError
                failure = InputError(f"the model's chat template has no way to show {lost[0].label}")
                remedies = _REMEDIES[lost[0].kind]
            remedy = _first_useful(remedies, Chat(traced.messages, self._tool_format), dialect)
            if remedy is None:
                raise failure
            dialect = dialect.adding(remedy)


class _LostToolError(Exception):
    """The template shows a tool in other conversations, but not in this one."""


def _first_useful(remedies: tuple[Rewrite, ...], chat: Chat, dialect: Dialect) -> Rewrite | None:
    present = rewrites.apply(chat, dialect.rewrites)
    return next((remedy for remedy in remedies if rewrites.apply(chat, {*dialect.rewrites, remedy}) != present), None)


def _protect(backend: TokenizerBackend, message: dict[str, Any], tag_guard: MarkerGuard | None) -> dict[str, Any]:
    guard = backend.reply_guard if message["role"] == "assistant" else backend.guard
    protected = map_strings(message | {"content": None}, backend.guard.protect)
    for call in protected.get("tool_calls", ()):
        call["function"]["arguments"] = protect_tags(call["function"]["arguments"], tag_guard)
    return protected | {"content": [guard.protect(part) for part in message["content"]]}


def _check_tools(tools: Any) -> list[Json] | None:
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise InputError(f"tools must be a list of function declarations, not {brief(tools)}")
    return tools
