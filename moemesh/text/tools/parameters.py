"""A tool's schema taken apart into its keys and their types, for the formats that write each argument apart."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from moemesh.errors import InputError, LimitError, brief
from moemesh.text.grammars.patterns import whole_match
from moemesh.text.grammars.schemas import Schema, type_of
from moemesh.text.grammars.simple_schemas import DEFINITIONS, simplify
from moemesh.text.tools.declarations import Tools

MAX_ALTERNATIVES = 4096  # and references, in one parameter
FREE_KEY = "/[A-Za-z0-9_$@.-]{1,64}/"  # the grammar of a key that the schema does not name
_TYPES = ("string", "number", "boolean", "object", "array", "null")


class Choice(NamedTuple):
    """One type that a value may have. A value of that type must fit all of `parts`."""

    type: str
    parts: tuple[Schema, ...] = ()
    values: list[Any] | None = None  # if they are listed


class Parameter(NamedTuple):
    key: str | None  # None for any key; if it is not required, for any number of them
    choices: list[Choice]
    is_required: bool


ANY_VALUE = tuple(map(Choice, _TYPES))


class Parameters:
    def __init__(self, name: str, schema: Schema, *, for_grammar: bool = True) -> None:
        self._name = name
        root = simplify(schema, for_grammar=for_grammar)
        self._definitions = root.pop("$defs", {})
        self._objects = [choice.parts for choice in self._choices([root]) if choice.type == "object"]
        self.keys = list(dict.fromkeys(key for parts in self._objects for key in self._keys_in(parts)))

    def forms(self) -> list[list[Parameter]]:
        """The parameters under each alternative of the schema."""
        forms = [form for form in map(self._form, self._objects) if form is not None]
        if not forms:
            raise InputError(f"the schema cannot be used: no arguments fit the parameters of {self._name}")
        return forms

    def choices(self, key: str) -> list[Choice]:
        """Under the alternatives that declare the key, if any does."""
        objects = [parts for parts in self._objects if key in self._keys_in(parts)] or self._objects
        return [choice for parts in objects for choice in self._choices_of(key, parts)]

    def schema_of(self, choice: Choice) -> Schema:
        """A simplified schema that stands alone."""
        schema: Schema = {"type": choice.type}
        if choice.parts:
            schema |= choice.parts[0] if len(choice.parts) == 1 else {"allOf": list(choice.parts)}
        return schema | {"$defs": self._definitions} if '"$ref"' in json.dumps(schema) else schema

    def _form(self, parts: Sequence[Schema]) -> list[Parameter] | None:
        """None if no arguments fit."""
        required = [key for part in parts for key in part.get("required", ())]
        form = [Parameter(key, self._choices_of(key, parts), key in required) for key in self._keys_in(parts)]
        keywords = {keyword for part in parts for keyword in part}
        least = max((part.get("minProperties", 0) for part in parts), default=0)
        if not form and not keywords & {"patternProperties", "maxProperties"}:
            choices = self._choices_of("", parts)
            form = [Parameter(None, choices, True)] * (least == 1) + [Parameter(None, choices, False)]
        form = [parameter for parameter in form if parameter.choices or parameter.is_required]

        is_too_few = not isinstance(least, int) or least > sum(parameter.is_required for parameter in form)
        is_too_many = any(len(form) > part["maxProperties"] for part in parts if "maxProperties" in part)
        if is_too_few or is_too_many or keywords & {"enum", "const"}:
            raise InputError(
                f"the schema cannot be used: in this model's tool format, no grammar can enforce the enum, const, "
                f"minProperties or maxProperties at the top of the parameters of {self._name}"
            )
        return form if all(parameter.choices for parameter in form) else None

    def _keys_in(self, parts: Sequence[Schema]) -> dict[str, None]:
        keys: dict[str, None] = {}
        for part in parts:
            required = part.get("required", [])
            sizes = [part.get("minProperties", 0), part.get("maxProperties", 0)]
            if not isinstance(required, list) or set(map(type, required)) - {str} or set(map(type, sizes)) != {int}:
                raise self._invalid(part)
            keys |= dict.fromkeys([*part.get("properties", {}), *required])
        return keys

    def _choices_of(self, key: str, parts: Sequence[Schema]) -> list[Choice]:
        schemas = []
        for part in parts:
            own = [schema for pattern, schema in part.get("patternProperties", {}).items() if _matches(pattern, key)]
            if key in part.get("properties", {}):
                own.append(part["properties"][key])
            schemas += own or [part.get("additionalProperties", True)]
        return self._choices(schemas)

    def _choices(self, schemas: list[Any]) -> list[Choice]:
        """The values that fit all of `schemas`, with each reference followed and each union multiplied out."""
        found: list[Choice] = []
        paths: list[tuple[list[Schema], list[Any]]] = [([], schemas)]  # the parts so far, and the schemas to come
        budget = MAX_ALTERNATIVES
        while paths:
            parts, unread = paths.pop()
            if not unread:
                found += self._by_type(parts)
                continue
            budget -= 1 + len(unread) // 64
            if budget < 0:
                raise LimitError(f"a tool's parameter may have {MAX_ALTERNATIVES} alternatives and references at most")
            if unread[0] is not False:
                paths += reversed(self._unfold(parts, unread[0], unread[1:]))
        return found

    def _unfold(self, parts: list[Schema], schema: Any, rest: list[Any]) -> list[tuple[list[Schema], list[Any]]]:
        if schema is True:
            return [(parts, rest)]
        if not isinstance(schema, dict):
            raise self._invalid(schema)
        keyword = next((keyword for keyword in ("$ref", "allOf", "anyOf", "oneOf") if keyword in schema), None)
        if keyword is None:
            return [([*parts, schema], rest)]
        value = schema[keyword]
        siblings = {key: item for key, item in schema.items() if key != keyword}
        if keyword == "$ref":
            return [(parts, [siblings, self._definitions[value.removeprefix(DEFINITIONS)], *rest])]
        if not isinstance(value, list):
            raise self._invalid(schema)
        if keyword == "allOf":
            return [(parts, [siblings, *value, *rest])]
        return [(parts, [siblings, option, *rest]) for option in value]

    def _by_type(self, parts: list[Schema]) -> list[Choice]:
        types = [*_TYPES, "integer"]
        values: list[Any] | None = None
        for part in parts:
            named = part.get("type", types)
            named = named if isinstance(named, list) else [named]
            listed = [part["const"]] if "const" in part else part.get("enum", values)
            if not isinstance(listed, list | None) or any(kind not in (*_TYPES, "integer") for kind in named):
                raise self._invalid(part)
            types = [kind for kind in types if kind in named or (kind == "integer" and "number" in named)]
            values = listed if values is None or listed is None else [value for value in listed if value in values]
        if "number" in types:
            types.remove("integer")

        untyped = ({key: item for key, item in part.items() if key != "type"} for part in parts)
        limits = tuple(filter(None, untyped))
        if values is None:
            return [Choice(kind, limits) for kind in types]
        choices = [Choice(kind, limits, [value for value in values if _is_of(value, kind)]) for kind in types]
        return [choice for choice in choices if choice.values]

    def _invalid(self, schema: Any) -> InputError:
        return InputError(f"the parameters of {self._name} are not a valid schema: {brief(schema)}")


class Signatures:
    """What a parser needs of the tools' schemas. One that is missing or faulty tells it nothing, and is no error."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._parameters: dict[str, Parameters | None] = {}

    def keys(self, name: str) -> Sequence[str]:
        parameters = self._read(name)
        return parameters.keys if parameters else ()

    def choices(self, name: str, key: str) -> Sequence[Choice]:
        parameters = self._read(name)
        with suppress(InputError):
            return (parameters.choices(key) if parameters else ()) or ANY_VALUE
        return ANY_VALUE

    def _read(self, name: str) -> Parameters | None:
        if name in self._tools and name not in self._parameters:
            self._parameters[name] = None
            with suppress(InputError):
                self._parameters[name] = Parameters(name, self._tools[name], for_grammar=False)
        return self._parameters.get(name)


def _is_of(value: Any, kind: str) -> bool:
    return type_of(value) == kind or (kind, type_of(value)) == ("number", "integer")


def _matches(pattern: str, key: str) -> bool:
    """By llguidance, since a user's pattern can take Python's `re` exponential time."""
    from llguidance import LLMatcher

    matcher = LLMatcher(_bytes_tokenizer(), LLMatcher.grammar_from_regex(whole_match(pattern)), log_level=0)
    data = list(key.encode(errors="replace"))
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


@cache
def _bytes_tokenizer() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
