"""JSON Schemas that users supply: their limits, and the little that must be understood of them here."""

import json
from collections.abc import Mapping
from typing import Any

from moemesh import checks
from moemesh.errors import InputError, LimitError, brief
from moemesh.text.messages import map_strings

MAX_GRAMMAR_BYTES = 2**20  # of a schema, a regex or a Lark grammar
MAX_ALTERNATIVES = 256
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object", list: "array"}

type Schema = dict[str, Any]


def read_schema(name: str, schema: Any) -> Schema:
    """From a dict, JSON text or a Pydantic model."""
    if hasattr(schema, "model_json_schema"):
        schema = _without_ignored_keys(schema.model_json_schema())
    if isinstance(schema, str):
        schema = checks.json_value(name, check_size(name, schema))
    if not isinstance(schema, Mapping):
        raise InputError(f"{name} must be a JSON Schema object or a Pydantic model, not {brief(schema)}")
    plain = map_strings(schema, str)
    try:
        text = json.dumps(plain, allow_nan=False)
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
    return json.loads(check_size(name, text))


def _without_ignored_keys(schema: Schema) -> Schema:
    """Unless it is told otherwise, Pydantic allows keys that it then drops. A model may write those without end."""

    def closed(part: Schema) -> Schema:
        return {"additionalProperties": False} | part if "properties" in part else part

    definitions = {name: closed(part) for name, part in schema.get("$defs", {}).items()}
    return closed(schema) | ({"$defs": definitions} if definitions else {})


def check_size(name: str, text: str) -> str:
    if len(text) > MAX_GRAMMAR_BYTES:
        raise LimitError(f"{name} has {len(text)} characters; the limit is {MAX_GRAMMAR_BYTES}")
    return text


def type_of(value: Any) -> str:
    return TYPES.get(type(value), "null")


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of a single `type` each, whose union is `schema`. References are to `root`."""
    found, unread, budget = [], [schema], MAX_ALTERNATIVES
    while unread:
        if (budget := budget - 1) < 0:
            raise LimitError(f"a tool's parameter may have {MAX_ALTERNATIVES} alternatives and references at most")
        schema = dict(given) if isinstance(given := unread.pop(0), dict) else {}
        if "$ref" in schema:
            unread.append(_follow(schema.pop("$ref"), root) | schema)
        elif key := next((key for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)), None):
            unread += [option | schema for option in schema.pop(key) if isinstance(option, dict)]
        elif isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1:
            unread += [option | schema for option in schema.pop("allOf") if isinstance(option, dict)]
        elif isinstance(values := [schema.pop("const")] if "const" in schema else schema.get("enum"), list):
            kinds = dict.fromkeys(map(type_of, values))
            found += [{"type": kind, "enum": [value for value in values if type_of(value) == kind]} for kind in kinds]
        else:
            types = schema.get("type", ["string", "number", "boolean", "object", "array", "null"])
            found += [schema | {"type": kind} for kind in (types if isinstance(types, list) else [types])]
    return found


def nested(schema: Schema, root: Schema, pointer: str = "") -> Schema:
    """A copy whose references to `root` still work once it is at `pointer` in another schema, or stands alone."""

    def repoint(value: Any, to: str) -> Any:
        if isinstance(value, dict):
            own = value.get("$ref")
            changed = {"$ref": f"#{to}{own[1:]}"} if isinstance(own, str) and own.startswith("#") else {}
            return {key: repoint(item, to) for key, item in value.items()} | changed
        return [repoint(item, to) for item in value] if isinstance(value, list) else value

    if schema is root:
        return repoint(schema, pointer)
    home = f"{pointer}/$defs/root"
    return repoint(schema, home) | {"$defs": {"root": repoint(root, home)}}


def _follow(reference: Any, root: Schema) -> Schema:
    target: Any = root if str(reference).startswith("#") else None
    for step in str(reference).split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    if not isinstance(target, dict):
        raise InputError(f"a tool's schema refers to {brief(reference)}, which it does not hold")
    return target
