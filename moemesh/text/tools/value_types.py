"""Finds the types that a schema allows a value to have."""

from collections.abc import Sequence
from typing import NamedTuple

from moemesh.errors import InputError, LimitError, brief
from moemesh.text.grammars.schemas import Schema, type_of
from moemesh.text.grammars.simple_schemas import DEFINITIONS
from moemesh.type_aliases import Json, JsonObject

MAX_ALTERNATIVES = 4096  # and references, in one parameter
_SCHEMAS_PER_STEP = 64  # to copy a list of this many counts as one alternative
_DISJOINT_TYPES = ("string", "number", "boolean", "object", "array", "null")
_ALL_TYPES = (*_DISJOINT_TYPES, "integer")
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")


class ValueType(NamedTuple):
    """One type that a value may have."""

    name: str  # as JSON Schema names it
    constraints: tuple[Schema, ...] = ()  # a value of this type must fit them all
    values: list[Json] | None = None  # the only ones allowed, if the schema lists them


ANY_VALUE = tuple(ValueType(name) for name in _DISJOINT_TYPES)


class _Branch(NamedTuple):
    """One way through a schema's unions."""

    plain: list[Schema]  # the schemas found so far, which have no reference or union left
    unread: list[Json]


class TypeFinder:
    """Works on the parts of one tool's simplified schema, whose `$defs` are `definitions`."""

    def __init__(self, tool_name: str, definitions: JsonObject) -> None:
        self._tool_name = tool_name
        self._definitions = definitions

    def find(self, schemas: list[Json]) -> list[ValueType]:
        """The types of the values that fit all of `schemas`. It follows references and multiplies unions out."""
        found: list[ValueType] = []
        branches = [_Branch([], schemas)]
        budget = MAX_ALTERNATIVES
        while branches:
            branch = branches.pop()
            if not branch.unread:
                found += self._types_of(branch.plain)
                continue

            budget -= 1 + len(branch.unread) // _SCHEMAS_PER_STEP
            if budget < 0:
                raise LimitError(f"a tool's parameter may have {MAX_ALTERNATIVES} alternatives and references at most")
            branches += reversed(self._read_next(branch))
        return found

    def invalid(self, schema: object) -> InputError:
        """The error for a faulty part of the schema."""
        return InputError(f"the parameters of {self._tool_name} are not a valid schema: {brief(schema)}")

    def _read_next(self, branch: _Branch) -> list[_Branch]:
        """The branches that follow from reading one keyword of the first unread schema."""
        schema, *rest = branch.unread
        if schema is False:
            return []
        if schema is True:
            return [_Branch(branch.plain, rest)]
        if not isinstance(schema, dict):
            raise self.invalid(schema)

        combiners = [keyword for keyword in _COMBINERS if keyword in schema]
        if not combiners:
            return [_Branch([*branch.plain, schema], rest)]

        keyword = combiners[0]
        value = schema[keyword]
        siblings = _without(schema, keyword)
        if keyword == "$ref":
            target = self._definitions[value.removeprefix(DEFINITIONS)]
            return [_Branch(branch.plain, [siblings, target, *rest])]
        if not isinstance(value, list):
            raise self.invalid(schema)
        if keyword == "allOf":
            return [_Branch(branch.plain, [siblings, *value, *rest])]
        return [_Branch(branch.plain, [siblings, option, *rest]) for option in value]

    def _types_of(self, schemas: list[Schema]) -> list[ValueType]:
        """The types that all of these plain schemas allow."""
        names = list(_ALL_TYPES)
        values: list[Json] | None = None
        constraints = []
        for schema in schemas:
            allowed = self._named_types(schema)
            names = [name for name in names if _is_among(name, allowed)]
            values = _common_values(values, self._listed_values(schema))
            constraint = _without(schema, "type")
            if constraint:
                constraints.append(constraint)
        if "number" in names:
            names.remove("integer")

        if values is None:
            return [ValueType(name, tuple(constraints)) for name in names]
        types = []
        for name in names:
            own_values = [value for value in values if _is_among(type_of(value), [name])]
            if own_values:
                types.append(ValueType(name, tuple(constraints), own_values))
        return types

    def _named_types(self, schema: Schema) -> Sequence[str]:
        if "type" not in schema:
            return _ALL_TYPES
        names = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        if any(name not in _ALL_TYPES for name in names):
            raise self.invalid(schema)
        return names

    def _listed_values(self, schema: Schema) -> list[Json] | None:
        if "const" in schema:
            return [schema["const"]]
        values = schema.get("enum")
        if not isinstance(values, list | None):
            raise self.invalid(schema)
        return values


def _is_among(type_name: str, allowed: Sequence[str]) -> bool:
    """An integer is a number too."""
    return type_name in allowed or (type_name == "integer" and "number" in allowed)


def _common_values(earlier: list[Json] | None, later: list[Json] | None) -> list[Json] | None:
    """None stands for every value."""
    if earlier is None:
        return later
    if later is None:
        return earlier
    return [value for value in later if value in earlier]


def _without(schema: Schema, keyword: str) -> Schema:
    return {key: value for key, value in schema.items() if key != keyword}
