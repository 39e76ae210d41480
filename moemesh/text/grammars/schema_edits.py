"""Small edits of a JSON Schema's own keywords, which need nothing from the rest of the schema."""

from moemesh.text.grammars.schemas import Schema
from moemesh.type_aliases import Json

MAX_NUMBER = 2**53 - 1  # llguidance holds bounds as floats
LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum")


def without_unset(value: Json) -> Json:
    """Drops the keywords that have no value, which Go, C# and PHP write as null or as an empty list."""
    if isinstance(value, list):
        return [without_unset(item) for item in value]
    if not isinstance(value, dict):
        return value

    kept = {}
    for key, item in value.items():
        is_unset = item is None or (key == "properties" and item == [])
        if is_unset and key != "const":
            continue
        kept[key] = item if key in ("const", "enum") else without_unset(item)
    return kept


def add_condition(simple: Schema, condition: Schema) -> None:
    """Makes the values of `simple` fit another schema too."""
    others = simple.get("allOf", [])
    if isinstance(others, list):  # llguidance refuses anything else
        simple["allOf"] = [*others, condition]


def require_key(simple: object, key: str) -> None:
    """Adds a key to `required`. What is no valid schema is left for llguidance to refuse."""
    if not isinstance(simple, dict):
        return
    required = simple.get("required", [])
    if isinstance(required, list) and key not in required:
        simple["required"] = [*required, key]


def clamp_bounds(simple: Schema) -> None:
    """Narrows bounds to what llguidance holds. Generators give the limits of a 64-bit integer or of a float."""
    for key in LOWER_BOUNDS:
        if isinstance(simple.get(key), int | float):
            simple[key] = max(simple[key], -MAX_NUMBER)
    for key in UPPER_BOUNDS:
        if isinstance(simple.get(key), int | float):
            simple[key] = min(simple[key], MAX_NUMBER)


def rewrite_key_counts(simple: Schema) -> None:
    """Says `minProperties` and `maxProperties` in other keywords, where it can.

    llguidance counts keys only if every declared one is required, which leaves out "give at least one".
    """
    declared = simple.get("properties", {})
    required = simple.get("required", [])
    if not isinstance(required, list):
        return
    optional = [key for key in declared if key not in required]
    if not optional:
        return

    least = simple.get("minProperties")
    if isinstance(least, int) and least <= len(required) + 1:
        del simple["minProperties"]
        if least > len(required):
            add_condition(simple, {"anyOf": [{"required": [key]} for key in optional]})

    most = simple.get("maxProperties")
    if isinstance(most, int) and most >= len(declared) and "patternProperties" not in simple:
        del simple["maxProperties"]
        simple["additionalProperties"] = False
