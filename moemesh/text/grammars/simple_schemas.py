"""Rewrites a JSON Schema, as Pydantic, Zod or a person wrote it, in the keywords that llguidance enforces.

A value that fits the result fits the original, but for what `docs/structured.md` lists as not enforced. Every
reference in the result is to a member of its `$defs`, so any part of it can stand alone beside those.
"""

import itertools
import logging
from functools import cache
from typing import Any

from moemesh.errors import InputError
from moemesh.text.grammars.patterns import STRING_FORMATS, can_all_match, translate
from moemesh.text.grammars.references import NAMED_SUBSCHEMAS, SUBSCHEMAS, References
from moemesh.text.grammars.schemas import Schema

logger = logging.getLogger(__name__)

DEFINITIONS = "#/$defs/"
MAX_UNIQUE_VALUES = 5  # up to 326 arrays, each of which is spelt out
MAX_NUMBER = 2**53 - 1  # llguidance holds bounds as floats
_REFUSED = ("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_COPIED = ("type", "enum", "const", "required", "multipleOf", *_BOUNDS, *_SIZES)
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}


def simplify(schema: Schema, *, for_grammar: bool = True) -> Schema:
    """Unless it is `for_grammar`, what cannot be enforced or understood is left out without a word."""
    return _Simplifier(_without_unset(schema), for_grammar).run()


class _Simplifier:
    def __init__(self, root: Schema, for_grammar: bool) -> None:
        self._root = root
        self._for_grammar = for_grammar
        self._references = References(root)
        self._targets: list[Schema | bool] = []  # of references; each one's name is its index
        self._names: dict[int, int] = {}  # by the target's id()
        self._tags: list[tuple[str, str]] = []  # a definition's name, and a key that tells it from others in a union

    def run(self) -> Schema:
        simple = self._rewrite(self._root)
        definitions: dict[str, Any] = {}
        while len(definitions) < len(self._targets):  # each may add more
            definitions[str(len(definitions))] = self._rewrite_any(self._targets[len(definitions)])
        for name, key in self._tags:
            _require(definitions[name], key)
        return simple | {"$defs": definitions} if definitions else simple

    def _rewrite_any(self, value: Any) -> Any:
        """What is no schema stays, for llguidance to refuse."""
        if isinstance(value, list):
            return list(map(self._rewrite_any, value))
        if isinstance(value, dict):
            return False if value.get("not") in ({}, True) else self._rewrite(value)
        return value

    def _rewrite(self, schema: Schema) -> Schema:
        simple = {}
        for key, value in schema.items():
            if key in _COPIED and not (key == "required" and isinstance(value, bool)):  # as in Draft 3
                simple[key] = value
            elif key in SUBSCHEMAS:
                simple[key] = self._rewrite_any(value)
            elif key in NAMED_SUBSCHEMAS and isinstance(value, dict):
                simple[key] = {name: self._rewrite_any(part) for name, part in value.items()}
            elif key in NAMED_SUBSCHEMAS and self._for_grammar:
                raise InputError(f"the schema cannot be used: its {key} must be an object")
            elif key in _REFUSED and (value or not key.startswith("depend")):
                self._refuse(key)
        steps = self._references_of, self._strings, self._key_names, self._unevaluated, self._unique, self._unions
        for step in steps:
            try:
                step(schema, simple)
            except InputError:
                if self._for_grammar:
                    raise
        _clamp_bounds(simple)
        _count_keys(simple)
        return simple

    def _references_of(self, schema: Schema, simple: Schema) -> None:
        for key in _REFERENCES:
            if key not in schema:
                continue
            target = self._references.follow(schema, schema[key])
            if id(target) not in self._names:
                self._names[id(target)] = len(self._targets)
                self._targets.append(target)
            simple["$ref"] = f"{DEFINITIONS}{self._names[id(target)]}"
            if isinstance(target, dict) and target.get("type") == simple.get("type"):
                simple.pop("type", None)  # llguidance refuses anything beside a recursive reference

    def _strings(self, schema: Schema, simple: Schema) -> None:
        if not self._for_grammar:  # a parser needs only the types
            return
        patterns: list[str] = []
        if "pattern" in schema:
            if not isinstance(schema["pattern"], str):
                raise InputError("the schema cannot be used: a pattern must be a string")
            patterns, is_exact = translate(schema["pattern"])
            if not is_exact:
                self._leave("look-around in a pattern")
        name = str(schema.get("format"))
        if name in STRING_FORMATS:
            with_format = [*patterns, f"^(?:{STRING_FORMATS[name]})$"]
            if not patterns or can_all_match(tuple(with_format)):  # Zod's `time` has a pattern that forbids the zone
                patterns = with_format
        if patterns:
            simple["pattern"] = patterns[0]
        for pattern in patterns[1:]:
            _add_condition(simple, {"pattern": pattern})

    def _key_names(self, schema: Schema, simple: Schema) -> None:
        """Turns `propertyNames` into properties, or into one pattern for them."""
        if "patternProperties" in simple:
            patterned = simple["patternProperties"].items()
            simple["patternProperties"] = {self._one_pattern(pattern): value for pattern, value in patterned}
        names = self._inlined(schema.get("propertyNames"))
        limits = names.keys() & {"enum", "const", "pattern", "minLength", "maxLength", "anyOf", "allOf", "oneOf", "not"}
        if str(names.get("format")) in STRING_FORMATS:
            limits.add("format")
        values = simple.get("additionalProperties", True)
        if not limits or (values is False and "patternProperties" not in simple):
            return
        if "patternProperties" in simple:
            self._leave("propertyNames")
            return
        if limits & {"enum", "const"}:
            keys = names["enum"] if isinstance(names.get("enum"), list) else [names.get("const")]
            simple["properties"] = dict.fromkeys(map(str, keys), values) | simple.get("properties", {})
        elif "format" in limits and len(limits) == 1:
            simple["patternProperties"] = {f"^(?:{STRING_FORMATS[names['format']]})$": values}
        elif limits == {"pattern"}:
            simple["patternProperties"] = {self._one_pattern(str(names["pattern"])): values}
        elif limits <= {"minLength", "maxLength"}:
            simple["patternProperties"] = {
                f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$": values
            }
        else:
            self._leave("propertyNames")
            return
        simple["additionalProperties"] = False

    def _one_pattern(self, pattern: str) -> str:
        patterns, is_exact = translate(pattern)
        if len(patterns) > 1 or not is_exact:
            self._leave("look-around in a pattern")
        return patterns[0]

    def _unevaluated(self, schema: Schema, simple: Schema) -> None:
        """With no other schema applied to the same value, these keywords mean what their older relatives do."""
        for key, relative in _UNEVALUATED.items():
            if schema.get(key, True) is True or relative in schema:
                continue
            if schema.keys() & {"allOf", "anyOf", "oneOf", *_REFERENCES}:
                self._refuse(key)
            else:
                simple[relative] = self._rewrite_any(schema[key])

    def _unique(self, schema: Schema, simple: Schema) -> None:
        if not schema.get("uniqueItems") or simple.get("maxItems") in (0, 1):
            return
        values = self._values_of(schema.get("items"))
        is_array = simple.get("type") in ("array", ["array"], ["array", "null"], ["null", "array"])
        if values is None or len(values) > MAX_UNIQUE_VALUES or not is_array:
            self._leave("uniqueItems")
            return
        orders = (itertools.permutations(values, length) for length in range(len(values) + 1))
        _add_condition(simple, {"enum": [*map(list, itertools.chain(*orders)), None]})

    def _values_of(self, given: Any) -> list[Any] | None:
        """Each once, if the schema lists them. MCP gives values their titles as a union of constants."""
        schema = self._inlined(given)
        options = schema.get("anyOf", schema.get("oneOf"))
        values = schema.get("enum", [True, False] if schema.get("type") == "boolean" else None)
        if "const" in schema:
            values = [schema["const"]]
        elif isinstance(options, list) and all(isinstance(option, dict) and "const" in option for option in options):
            values = [option["const"] for option in options]
        return list({repr(value): value for value in values}.values()) if isinstance(values, list) else None

    def _unions(self, schema: Schema, simple: Schema) -> None:
        """`oneOf` is taken as `anyOf`, so its usual kinds are made to exclude each other."""
        options = simple.get("oneOf", simple.get("anyOf"))
        if not isinstance(options, list) or not all(isinstance(option, dict) for option in options):
            return
        discriminator = schema.get("discriminator")
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if isinstance(tag, str):  # Pydantic does not require a tag that has a default, but cannot do without it
            for option in options:
                if "$ref" in option:
                    self._tags.append((option["$ref"].removeprefix(DEFINITIONS), tag))
                else:
                    _require(option, tag)
        keys = [option.get("required") if len(option) == 1 else None for option in options]
        if "oneOf" in simple and all(isinstance(own, list) and len(own) == 1 for own in keys):
            names = [str(option["required"][0]) for option in options]
            for option, name in zip(options, names, strict=True):
                option["properties"] = {other: False for other in names if other != name}

    def _inlined(self, schema: Any) -> Schema:
        """With the keywords of the schema that it refers to."""
        if not isinstance(schema, dict):
            return {}
        target = self._references.follow(schema, schema["$ref"]) if "$ref" in schema else {}
        return target | schema if isinstance(target, dict) else schema

    def _leave(self, keyword: str) -> None:
        if self._for_grammar:
            _warn_once(keyword)

    def _refuse(self, keyword: str) -> None:
        if self._for_grammar:
            raise InputError(f"the schema cannot be used: no grammar can enforce its {keyword!r}")


def _without_unset(value: Any) -> Any:
    """Go, C# and PHP write a keyword that has no value as null, or as an empty list."""
    if isinstance(value, list):
        return list(map(_without_unset, value))
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if key in ("const", "enum") and item is not None:
            kept[key] = item
        elif key == "const" or not (item is None or (key, item) == ("properties", [])):
            kept[key] = _without_unset(item)
    return kept


@cache
def _warn_once(keyword: str) -> None:
    logger.warning("A schema has %s, which no grammar can enforce; check the answers yourself.", keyword)


def _add_condition(simple: Schema, condition: Schema) -> None:
    others = simple.get("allOf", [])
    simple["allOf"] = [*others, condition] if isinstance(others, list) else others


def _require(simple: Any, key: str) -> None:
    required = simple.get("required", []) if isinstance(simple, dict) else None
    if isinstance(required, list) and key not in required:
        simple["required"] = [*required, key]


def _clamp_bounds(simple: Schema) -> None:
    """Generators give the limits of a 64-bit integer or of a float as bounds."""
    for key in _BOUNDS:
        bound = simple.get(key)
        if isinstance(bound, int | float):
            simple[key] = max(bound, -MAX_NUMBER) if "inimum" in key else min(bound, MAX_NUMBER)


def _count_keys(simple: Schema) -> None:
    """llguidance counts keys only if every declared one is required, which leaves out "give at least one"."""
    declared = simple.get("properties", {})
    required = simple.get("required", [])
    if not declared or not isinstance(required, list):
        return
    optional = [key for key in declared if key not in required]
    least = simple.get("minProperties")
    if optional and isinstance(least, int) and least <= len(required) + 1:
        del simple["minProperties"]
        if least > len(required):
            _add_condition(simple, {"anyOf": [{"required": [key]} for key in optional]})
    most = simple.get("maxProperties")
    if optional and isinstance(most, int) and most >= len(declared) and "patternProperties" not in simple:
        del simple["maxProperties"]
        simple["additionalProperties"] = False
