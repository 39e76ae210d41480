"""JSON Schemas that users supply: how they are read, and their limits."""

import json
from collections.abc import Mapping
from typing import Any

from moemesh import checks
from moemesh.errors import InputError, LimitError, brief
from moemesh.text.values import map_strings

MAX_GRAMMAR_BYTES = 2**20  # of a schema, a regex or a Lark grammar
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
