"""JSON Schemas that users supply: how they are read, and their limits."""

import json
from collections.abc import Mapping

from moemesh import checks
from moemesh.errors import InputError, LimitError, brief
from moemesh.text.values import plain_json
from moemesh.type_aliases import JsonObject

MAX_GRAMMAR_BYTES = 2**20  # of a schema, a regex or a Lark grammar
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object", list: "array"}

type Schema = JsonObject


def read_schema(name: str, schema: object) -> Schema:
    """Makes plain JSON of a dict, a JSON text or a Pydantic model. `name` is for the errors' messages."""
    if hasattr(schema, "model_json_schema"):
        schema = _forbid_extra_keys(schema.model_json_schema())
    if isinstance(schema, str):
        schema = checks.json_value(name, check_size(name, schema))
    if not isinstance(schema, Mapping):
        raise InputError(f"{name} must be a JSON Schema object or a Pydantic model, not {brief(schema)}")

    plain = plain_json(schema)
    try:
        text = json.dumps(plain, allow_nan=False)
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
    return json.loads(check_size(name, text))


def check_size(name: str, text: str) -> str:
    """Returns the text of a schema, a regex or a grammar, unless it is too long."""
    if len(text) > MAX_GRAMMAR_BYTES:
        raise LimitError(f"{name} has {len(text)} characters; the limit is {MAX_GRAMMAR_BYTES}")
    return text


def type_of(value: object) -> str:
    """JSON Schema's name for the type of a JSON value."""
    return _TYPE_NAMES.get(type(value), "null")


def _forbid_extra_keys(schema: Schema) -> Schema:
    """Unless it is told otherwise, Pydantic allows keys that it then drops. A model may write those without end."""
    closed = _closed(schema)
    definitions = {name: _closed(part) for name, part in schema.get("$defs", {}).items()}
    if definitions:
        return closed | {"$defs": definitions}
    return closed


def _closed(schema: Schema) -> Schema:
    if "properties" not in schema:
        return schema
    return {"additionalProperties": False} | schema
