"""Gets each tool's whole declaration into the prompt: through the template if it can, and else as an instruction."""

import hashlib
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

from moemesh.text.chat.conversation import Call
from moemesh.text.chat.templates.jinja import Json, TemplateRefusalError, to_json
from moemesh.text.chat.templates.tracing import Kind, Piece, Tracer, remove_tags
from moemesh.text.tokenizers.markers import MarkerGuard
from moemesh.text.tools.calls import write_calls

_REMEMBERED_TOOLS = 4096
# What shapes a schema or labels it, and says nothing more to a model once the rest is shown.
_STRUCTURE = ("type", "required", "title", "$ref", "$schema", "$id", "$comment")
_NAME_TABLES = ("properties", "$defs", "definitions")  # their keys are the user's names, and not keywords
_KEYWORDS = ("type", "function", "name", "description", "parameters", "properties", "required", "items", "default")
_EXAMPLE = Call(0, 0, None, "tool_name", {"parameter_name": "value"})
_PIECE = Piece(Kind.TOOL, "a tool")


class _Form(Enum):
    AS_GIVEN = auto()
    COMPLETED = auto()  # in OpenAI's shape, with the fields that it may leave out
    SCHEMA_IN_DESCRIPTION = auto()  # for templates that write parameters in a language with less in it
    LISTED = auto()


class Declarations:
    """Agents send the same tools with each request, so the form that each needs is remembered."""

    def __init__(self, render: Callable[[list[Json]], str]) -> None:
        self._render = render
        self._forms: dict[bytes, _Form] = {}

    def divide(self, tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """Those to give to the template, and those to list in an instruction."""
        given = []
        listed = []
        for tool in tools:
            match self._form_of(tool):
                case _Form.AS_GIVEN:
                    given.append(tool)
                case _Form.COMPLETED:
                    given.append(_completed(tool))
                case _Form.SCHEMA_IN_DESCRIPTION:
                    given.append(_with_schema_in_description(_completed(tool)))
                case _Form.LISTED:
                    listed.append(tool)
        return given, listed

    def _form_of(self, tool: Json) -> _Form:
        key = hashlib.sha256(to_json(tool).encode()).digest()
        form = self._forms.get(key) or self._find_form(tool)
        if len(self._forms) >= _REMEMBERED_TOOLS:
            self._forms.clear()
        self._forms[key] = form
        return form

    def _find_form(self, tool: Json) -> _Form:
        if self._shows_all(tool):
            return _Form.AS_GIVEN
        completed = _completed(tool)
        if self._shows_all(completed):
            return _Form.COMPLETED
        tracer = Tracer()
        function = completed["function"] | {"name": tracer.tag(_PIECE), "description": tracer.tag(_PIECE)}
        prompt = self._try({**completed, "function": function})
        return _Form.LISTED if prompt is None or tracer.find_lost(prompt) else _Form.SCHEMA_IN_DESCRIPTION

    def _shows_all(self, tool: Json) -> bool:
        """Tried with tags on the parameters' names, and without: a template may skip one because of its name."""
        lengths = []
        for tags_names in (False, True):
            tracer = Tracer()
            prompt = self._try(_trace(tool, tracer, tags_names))
            if prompt is None or tracer.find_lost(prompt):
                return False
            lengths.append(len(remove_tags(prompt)))
        return lengths[0] >= lengths[1]

    def _try(self, tool: Json) -> str | None:
        try:
            return self._render([tool])
        except TemplateRefusalError:
            return None


def list_tools(tools: list[Json], tool_format: str | None) -> str:
    """With a `tool_format`, it also shows how to call them."""
    functions = "\n".join(to_json(_function_of(tool)) for tool in tools)
    text = f"# Tools\n\nYou can call these tools, whose parameters are given in JSON Schema:\n\n{functions}"
    if tool_format is None:
        return text
    return f"{text}\n\nTo call a tool, write exactly this form:\n{write_calls([_EXAMPLE], tool_format)}"


def trace_names(tools: list[Json], tracer: Tracer) -> Iterator[Json]:
    for tool in tools:
        function = _function_of(tool)
        if isinstance(function.get("name"), str):
            traced = function | {"name": function["name"] + tracer.tag(_PIECE)}
            tool = traced if function is tool else tool | {"function": traced}
        yield tool


def protect_tags(value: Any, guard: MarkerGuard | None) -> Any:
    """Some templates write the keys of a declaration or of a call's arguments as XML tags."""
    if guard is None:
        return value
    if isinstance(value, list):
        return [protect_tags(item, guard) for item in value]
    if not isinstance(value, dict):
        return value
    keys = [guard.protect_tag(key) if isinstance(key, str) and key not in _KEYWORDS else key for key in value]
    return {key: protect_tags(item, guard) for key, item in zip(keys, value.values(), strict=True)}


def _function_of(tool: Json) -> Json:
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def _completed(tool: Json) -> Json:
    given = _function_of(tool)
    function = {key: value for key, value in given.items() if value is not None and key != "type"}
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {"type": "function", "function": function}


def _with_schema_in_description(tool: Json) -> Json:
    function = tool["function"]
    rest = {key: value for key, value in function.items() if key not in ("name", "description")}
    description = f"{function['description']} Full declaration: {to_json(rest)}".lstrip()
    return tool | {"function": function | {"description": description}}


def _trace(value: Any, tracer: Tracer, tags_names: bool) -> Any:
    """Tags each text and number in a declaration."""
    if isinstance(value, str):
        return f"{value}{tracer.tag(_PIECE)}" if value.strip() else value
    if type(value) in (int, float):
        return int(tracer.tag(_PIECE))
    if isinstance(value, list):
        return [_trace(item, tracer, tags_names) for item in value]
    if not isinstance(value, dict):
        return value
    traced = dict(value)
    for key, item in value.items():
        if key in _NAME_TABLES and isinstance(item, dict):
            traced[key] = {name: _trace(schema, tracer, tags_names) for name, schema in item.items()}
        elif key not in _STRUCTURE:
            traced[key] = _trace(item, tracer, tags_names)
    if tags_names and isinstance(traced.get("properties"), dict):
        names = {name: f"{name}{tracer.tag(_PIECE)}" for name in traced["properties"]}
        traced["properties"] = {names[name]: schema for name, schema in traced["properties"].items()}
        if isinstance(traced.get("required"), list):
            traced["required"] = [
                names.get(name, name) if isinstance(name, str) else name for name in value["required"]
            ]
    return traced
