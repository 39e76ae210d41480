"""Tools as the TypeScript namespace that Kimi models from K2.5 on were trained with."""

import json

from moemesh.text.grammars.schemas import Schema
from moemesh.text.tokenizers.markers import BREAK
from moemesh.type_aliases import Json, JsonObject

_INDENT = "  "
_TYPES = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
    "object": "{}",
    "array": "Array<any>",
}
# The bounds that are shown for each type, in a comment.
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_ROOT = "parameters"  # the name of the interface for parameters that refer to themselves


def declare_tools(tools: list[JsonObject]) -> str | None:
    """Returns None if a schema has no such form, and the template then writes all the tools as JSON."""
    try:
        functions = [_Function(tool["function"]).declare() for tool in tools]
    except (AttributeError, KeyError, TypeError):
        return None
    return "# Tools\n\n## functions\nnamespace functions {\n" + "\n".join(functions) + "\n}\n"


def sort_keys(value: Json) -> Json:
    """A copy in which every object has its keys in order."""
    if isinstance(value, dict):
        return {key: sort_keys(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list):
        return [sort_keys(item) for item in value]
    return value


class _Function:
    """Declares one tool. It raises KeyError for a schema with no type, or a reference that it cannot follow."""

    def __init__(self, function: JsonObject) -> None:
        self._function = function
        self._parameters = function.get("parameters") or {}
        self._definitions = self._parameters.get("$defs") or {}
        self._refers_to_root = False

    def declare(self) -> str:
        argument = self._object(self._parameters, "")
        lines = []
        for name, schema in self._definitions.items():
            comment = _comment(schema.get("description"), "")
            body = self._type(schema, "")
            lines.append(f"{comment}interface {name} {body}")

        if self._refers_to_root:
            body = _braces(self._fields(self._parameters, _INDENT), "")
            lines.insert(0, f"interface {_ROOT} {body}")
            argument = _ROOT

        description = _comment(self._function.get("description"), "")
        lines.append(f"{description}type {self._function['name']} = (_: {argument}) => any;")
        return "\n".join(lines)

    def _type(self, schema: Schema | bool, indent: str) -> str:
        if schema is False:
            return "null"
        if schema is True or not schema:
            return "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(choice, indent) for choice in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(_enum_member(value) for value in schema["enum"])

        match schema["type"]:
            case "object":
                return self._object(schema, indent)
            case "array":
                return self._array(schema.get("items") or {}, indent)
            case list(names):
                return " | ".join(_TYPES[name] for name in names)
            case name if name in _TYPES:
                return _TYPES[name]
            case unknown:
                return BREAK + unknown  # unbroken, `Array<think>` would hold a marker

    def _reference(self, reference: str) -> str:
        if reference == "#":
            self._refers_to_root = True
            return _ROOT
        name = reference.removeprefix("#/$defs/")
        if name not in self._definitions:
            raise KeyError(reference)
        return name

    def _array(self, items: Schema | bool, indent: str) -> str:
        inner = indent + _INDENT
        notes = _notes(items, inner)
        if notes:
            return f"Array<\n{notes}{inner}{self._type(items, inner)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"

    def _object(self, schema: Schema, indent: str) -> str:
        inner = indent + _INDENT
        required = schema.get("required", [])
        properties = schema.get("properties", {})
        required_first = sorted(properties, key=lambda name: (name not in required, name))
        ordered = {name: properties[name] for name in required_first}
        fields = self._fields({**schema, "properties": ordered}, inner)

        others = schema.get("additionalProperties")
        if others is not None:
            others_type = "never" if others is False else self._type(others, inner)
            fields.append(f"{inner}[k: string]: {others_type}")
        return _braces(fields, indent)

    def _fields(self, schema: Schema, indent: str) -> list[str]:
        fields = []
        for name, field in schema.get("properties", {}).items():
            notes = _notes(field, indent)
            default = field.get("default") if isinstance(field, dict) else None
            if default is not None:
                text = repr(default) if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
                notes += f"{indent}// Default: {text}\n"
            mark = "" if name in schema.get("required", []) else "?"
            fields.append(f"{notes}{indent}{name}{mark}: {self._type(field, indent)}")
        return fields


def _enum_member(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value)


def _braces(fields: list[str], indent: str) -> str:
    if not fields:
        return "{}"
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}"


def _notes(schema: Schema | bool, indent: str) -> str:
    """The lines of comment above a field or an array's item."""
    if isinstance(schema, bool):
        return ""
    is_plain = isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    keys = _BOUNDS.get(schema["type"], ()) if is_plain else ()
    bounds = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)

    notes = _comment(schema.get("description"), indent)
    if bounds:
        notes += f"{indent}// {bounds}\n"
    return notes


def _comment(text: str | None, indent: str) -> str:
    if not text:
        return ""
    lines = [f"{indent}// {line}" if line else "" for line in text.split("\n")]
    return "\n".join(lines) + "\n"
