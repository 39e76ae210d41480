"""Finds what a JSON Schema's references point at. Nothing is ever fetched."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin

from moemesh.errors import InputError, brief
from moemesh.text.grammars.schemas import Schema

# The keywords whose values are schemas: one or a list, and a dict of them.
SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
NAMED_SUBSCHEMAS = ("properties", "patternProperties")
_DATA = ("const", "enum", "default", "examples")
_ROOT = "https://schema.invalid/root"  # an address to resolve relative ones against


class References:
    def __init__(self, root: Schema) -> None:
        self._addresses: dict[int, str] = {}  # of the document that each part is in, by the part's id()
        self._targets: dict[str, Schema] = {_ROOT: root}  # by address, with any anchor
        self._index(root, _ROOT)

    def follow(self, schema: Schema, reference: object) -> Schema | bool:
        """What a reference that stands in `schema` points at."""
        address, _, fragment = _resolve(self._addresses.get(id(schema), _ROOT), str(reference)).partition("#")
        fragment = unquote(fragment)
        target: Any
        if fragment and not fragment.startswith("/"):
            target = self._targets.get(f"{address}#{fragment}")
        else:
            target = self._targets.get(address)
            for step in fragment.split("/")[1:]:
                members = {str(index): item for index, item in enumerate(target)} if type(target) is list else target
                target = members.get(step.replace("~1", "/").replace("~0", "~")) if type(members) is dict else None
        if not isinstance(target, dict | bool):
            raise InputError(f"the schema cannot be used: it refers to {brief(reference)}, which it does not hold")
        return target

    def _index(self, schema: Schema, address: str) -> None:
        if isinstance(schema.get("$id"), str):
            own = _resolve(address, schema["$id"]).removesuffix("#")
            self._targets.setdefault(own, schema)
            address = own.partition("#")[0]
        for key in ("$anchor", "$dynamicAnchor"):
            if isinstance(schema.get(key), str):
                self._targets.setdefault(f"{address}#{schema[key]}", schema)
        self._addresses[id(schema)] = address
        for part in _parts(schema):
            self._index(part, address)


def _parts(schema: Schema) -> Iterator[Schema]:
    """Under unknown keywords too, as in OpenAPI's `components`."""
    for key, value in schema.items():
        if key in (*NAMED_SUBSCHEMAS, "$defs", "definitions") and isinstance(value, dict):
            value = list(value.values())
        if key not in _DATA:
            yield from (part for part in (value if isinstance(value, list) else [value]) if isinstance(part, dict))


def _resolve(address: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin ignores an address that is a URN
        return address + reference
    try:
        return urljoin(address, reference)
    except ValueError:
        return reference
