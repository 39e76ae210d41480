"""Rewrites a JSON Schema, as Pydantic, Zod or a person wrote it, in the keywords that llguidance enforces.

A value that fits the result fits the original, but for what `docs/structured.md` lists as not enforced. Every
reference in the result is to a member of its `$defs`, so any part of it can stand alone beside those.
"""

import itertools
import logging
from functools import cache
from typing import TypeGuard

from moemesh.errors import InputError
from moemesh.text.grammars.patterns import can_all_match, translate
from moemesh.text.grammars.references import NAMED_SUBSCHEMAS, SUBSCHEMAS, References
from moemesh.text.grammars.schema_edits import (
    LOWER_BOUNDS,
    UPPER_BOUNDS,
    add_condition,
    clamp_bounds,
    require_key,
    rewrite_key_counts,
    without_unset,
)
from moemesh.text.grammars.schemas import Schema
from moemesh.text.grammars.string_formats import STRING_FORMATS
from moemesh.type_aliases import Json, JsonObject

logger = logging.getLogger(__name__)

DEFINITIONS = "#/$defs/"
MAX_UNIQUE_VALUES = 5  # up to 326 arrays, each of which is spelt out
_REFUSED = ("not", "if", "contains")
_REFUSED_UNLESS_EMPTY = ("dependencies", "dependentRequired", "dependentSchemas")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_COPIED = ("type", "enum", "const", "required", "multipleOf", *LOWER_BOUNDS, *UPPER_BOUNDS, *_SIZES)
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
_NAME_LIMITS = ("enum", "const", "pattern", "minLength", "maxLength", "anyOf", "allOf", "oneOf", "not")
_ARRAY_TYPES = ("array", ["array"], ["array", "null"], ["null", "array"])


def simplify(schema: Schema, *, for_grammar: bool = True) -> Schema:
    """Unless it is `for_grammar`, what cannot be enforced or understood is left out without a word."""
    return _Simplifier(without_unset(schema), for_grammar).run()


class _Simplifier:
    """In its methods, `schema` is a part as the user gave it, and `simple` is what that part is becoming."""

    def __init__(self, root: Schema, for_grammar: bool) -> None:
        self._root = root
        self._for_grammar = for_grammar
        self._references = References(root)
        self._targets: list[Schema | bool] = []  # of references; each one's name in `$defs` is its index
        self._target_indices: dict[int, int] = {}  # by the target's id()
        self._discriminators: list[tuple[str, str]] = []  # a definition's name, and the key that tells it in a union

    def run(self) -> Schema:
        simple = self._rewrite(self._root)

        definitions: JsonObject = {}
        while len(definitions) < len(self._targets):  # each may add more
            index = len(definitions)
            definitions[str(index)] = self._rewrite_value(self._targets[index])
        for name, key in self._discriminators:
            require_key(definitions[name], key)

        if definitions:
            simple["$defs"] = definitions
        return simple

    def _rewrite_value(self, value: Json) -> Json:
        """Rewrites a schema or a list of them. What is neither stays, for llguidance to refuse."""
        if isinstance(value, list):
            return [self._rewrite_value(item) for item in value]
        if not isinstance(value, dict):
            return value
        allows_nothing = value.get("not") in ({}, True)
        return False if allows_nothing else self._rewrite(value)

    def _rewrite(self, schema: Schema) -> Schema:
        simple = self._copy_keywords(schema)
        steps = (
            self._add_reference,
            self._add_patterns,
            self._add_property_names,
            self._add_unevaluated,
            self._add_unique_items,
            self._separate_options,
        )
        for step in steps:
            try:
                step(schema, simple)
            except InputError:
                if self._for_grammar:
                    raise
        clamp_bounds(simple)
        rewrite_key_counts(simple)
        return simple

    def _copy_keywords(self, schema: Schema) -> Schema:
        """Copies the keywords that llguidance takes as they are, and refuses those that nothing can replace."""
        simple = {}
        for key, value in schema.items():
            if key == "required" and isinstance(value, bool):  # as in Draft 3
                continue
            if key in _COPIED:
                simple[key] = value
            elif key in SUBSCHEMAS:
                simple[key] = self._rewrite_value(value)
            elif key in NAMED_SUBSCHEMAS and isinstance(value, dict):
                simple[key] = {name: self._rewrite_value(part) for name, part in value.items()}
            elif key in NAMED_SUBSCHEMAS and self._for_grammar:
                raise InputError(f"the schema cannot be used: its {key} must be an object")
            elif key in _REFUSED or (key in _REFUSED_UNLESS_EMPTY and value):
                self._refuse(key)
        return simple

    def _add_reference(self, schema: Schema, simple: Schema) -> None:
        """Makes any kind of reference point into `$defs`."""
        for key in _REFERENCES:
            if key not in schema:
                continue
            target = self._references.follow(schema, schema[key])
            if id(target) not in self._target_indices:
                self._target_indices[id(target)] = len(self._targets)
                self._targets.append(target)
            simple["$ref"] = f"{DEFINITIONS}{self._target_indices[id(target)]}"
            if isinstance(target, dict) and target.get("type") == simple.get("type"):
                simple.pop("type", None)  # llguidance refuses anything beside a recursive reference

    def _add_patterns(self, schema: Schema, simple: Schema) -> None:
        """Turns a string's `pattern` and `format` into patterns in llguidance's dialect."""
        if not self._for_grammar:  # a parser needs only the types
            return

        patterns: list[str] = []
        if "pattern" in schema:
            if not isinstance(schema["pattern"], str):
                raise InputError("the schema cannot be used: a pattern must be a string")
            patterns, is_exact = translate(schema["pattern"])
            if not is_exact:
                self._leave_unenforced("look-around in a pattern")

        format_pattern = _format_pattern(schema)
        if format_pattern is not None:
            with_format = [*patterns, format_pattern]
            if not patterns or can_all_match(tuple(with_format)):  # Zod's `time` has a pattern that forbids the zone
                patterns = with_format

        if patterns:
            simple["pattern"] = patterns[0]
        for pattern in patterns[1:]:
            add_condition(simple, {"pattern": pattern})

    def _add_property_names(self, schema: Schema, simple: Schema) -> None:
        """Turns `propertyNames` into properties, or into one pattern for them."""
        self._translate_key_patterns(simple)
        names = self._inlined(schema.get("propertyNames"))
        limits = names.keys() & _NAME_LIMITS
        if _format_pattern(names) is not None:
            limits.add("format")
        if not limits:
            return
        if "patternProperties" in simple:
            self._leave_unenforced("propertyNames")
            return
        value_schema = simple.get("additionalProperties", True)
        if value_schema is False:  # the keys are all declared
            return

        if limits & {"enum", "const"}:
            keys = names["enum"] if isinstance(names.get("enum"), list) else [names.get("const")]
            listed = {str(key): value_schema for key in keys}
            simple["properties"] = listed | simple.get("properties", {})
        else:
            pattern = self._names_pattern(names, limits)
            if pattern is None:
                self._leave_unenforced("propertyNames")
                return
            simple["patternProperties"] = {pattern: value_schema}
        simple["additionalProperties"] = False

    def _translate_key_patterns(self, simple: Schema) -> None:
        if "patternProperties" in simple:
            by_pattern = simple["patternProperties"]
            simple["patternProperties"] = {self._one_pattern(pattern): value for pattern, value in by_pattern.items()}

    def _names_pattern(self, names: Schema, limits: set[str]) -> str | None:
        """One pattern for all the `limits` in a `propertyNames`, if there is one."""
        if limits == {"format"}:
            return _format_pattern(names)
        if limits == {"pattern"}:
            return self._one_pattern(str(names["pattern"]))
        if limits <= {"minLength", "maxLength"}:
            shortest = names.get("minLength", 0)
            longest = names.get("maxLength", "")
            return f"^(?s:.){{{shortest},{longest}}}$"
        return None

    def _one_pattern(self, pattern: str) -> str:
        """Translates a pattern for a place that has no room for a second."""
        patterns, is_exact = translate(pattern)
        if len(patterns) > 1 or not is_exact:
            self._leave_unenforced("look-around in a pattern")
        return patterns[0]

    def _add_unevaluated(self, schema: Schema, simple: Schema) -> None:
        """With no other schema applied to the same value, these keywords mean what their older relatives do."""
        for key, relative in _UNEVALUATED.items():
            if schema.get(key, True) is True or relative in schema:
                continue
            if schema.keys() & {"allOf", "anyOf", "oneOf", *_REFERENCES}:
                self._refuse(key)
            else:
                simple[relative] = self._rewrite_value(schema[key])

    def _add_unique_items(self, schema: Schema, simple: Schema) -> None:
        """Enforces `uniqueItems` among a few listed values, by listing every array of them."""
        if not schema.get("uniqueItems") or simple.get("maxItems") in (0, 1):
            return
        values = self._listed_values(schema.get("items"))
        if values is None or len(values) > MAX_UNIQUE_VALUES or simple.get("type") not in _ARRAY_TYPES:
            self._leave_unenforced("uniqueItems")
            return

        arrays = []
        for length in range(len(values) + 1):
            arrays += [list(order) for order in itertools.permutations(values, length)]
        add_condition(simple, {"enum": [*arrays, None]})

    def _listed_values(self, given: object) -> list[Json] | None:
        """Each value that a schema allows, once, if it lists them."""
        schema = self._inlined(given)
        options = schema.get("anyOf", schema.get("oneOf"))
        if "const" in schema:
            values = [schema["const"]]
        elif _is_list_of_dicts(options) and all("const" in option for option in options):  # as MCP titles its values
            values = [option["const"] for option in options]
        elif "enum" in schema:
            values = schema["enum"]
        elif schema.get("type") == "boolean":
            values = [True, False]
        else:
            return None

        if not isinstance(values, list):
            return None
        distinct = {repr(value): value for value in values}
        return list(distinct.values())

    def _separate_options(self, schema: Schema, simple: Schema) -> None:
        """`oneOf` is taken as `anyOf`, so the options of its usual kinds are made to exclude each other."""
        options = simple.get("oneOf", simple.get("anyOf"))
        if not _is_list_of_dicts(options):
            return

        discriminator = schema.get("discriminator")
        key = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if isinstance(key, str):  # Pydantic does not require this key if it has a default, but cannot do without it
            for option in options:
                if "$ref" in option:
                    name = option["$ref"].removeprefix(DEFINITIONS)
                    self._discriminators.append((name, key))
                else:
                    require_key(option, key)

        if "oneOf" in simple and all(map(_only_requires_one_key, options)):
            keys = [str(option["required"][0]) for option in options]
            for option, own_key in zip(options, keys, strict=True):
                option["properties"] = {other: False for other in keys if other != own_key}

    def _inlined(self, schema: object) -> Schema:
        """A schema's keywords, with those of the schema that it refers to."""
        if not isinstance(schema, dict):
            return {}
        if "$ref" not in schema:
            return schema
        target = self._references.follow(schema, schema["$ref"])
        return target | schema if isinstance(target, dict) else schema

    def _leave_unenforced(self, keyword: str) -> None:
        if self._for_grammar:
            _warn_once(keyword)

    def _refuse(self, keyword: str) -> None:
        if self._for_grammar:
            raise InputError(f"the schema cannot be used: no grammar can enforce its {keyword!r}")


@cache
def _warn_once(keyword: str) -> None:
    logger.warning("A schema has %s, which no grammar can enforce; check the answers yourself.", keyword)


def _format_pattern(schema: Schema) -> str | None:
    """The pattern that enforces a schema's `format`, if there is one."""
    name = str(schema.get("format"))
    return f"^(?:{STRING_FORMATS[name]})$" if name in STRING_FORMATS else None


def _is_list_of_dicts(value: object) -> TypeGuard[list[Schema]]:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _only_requires_one_key(option: Schema) -> bool:
    required = option.get("required")
    return len(option) == 1 and isinstance(required, list) and len(required) == 1
