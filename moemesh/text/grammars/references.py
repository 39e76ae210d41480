"""Finds what a JSON Schema's references point at. Nothing is ever fetched."""

from collections.abc import Iterator
from urllib.parse import unquote, urljoin

from moemesh.errors import InputError, brief
from moemesh.text.grammars.schemas import Schema

SUBSCHEMAS = (  # the keywords that hold a schema, or a list of them
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "oneOf",
)
NAMED_SUBSCHEMAS = ("properties", "patternProperties")  # the keywords that hold a dict of schemas
_DATA = ("const", "enum", "default", "examples")  # the keywords that hold values, which may only look like schemas
_ROOT = "https://schema.invalid/root"  # an address to resolve relative ones against


class References:
    """An index of one schema's parts."""

    def __init__(self, root: Schema) -> None:
        self._addresses: dict[int, str] = {}  # of the document that each part is in, by the part's id()
        self._targets: dict[str, Schema] = {_ROOT: root}  # by address, with any anchor
        self._index(root, _ROOT)

    def follow(self, schema: Schema, reference: object) -> Schema | bool:
        """What a reference that stands in `schema` points at."""
        base = self._addresses.get(id(schema), _ROOT)
        address, _, fragment = _resolve(base, str(reference)).partition("#")
        fragment = unquote(fragment)

        target: object
        if fragment and not fragment.startswith("/"):  # an anchor
            target = self._targets.get(f"{address}#{fragment}")
        else:  # a JSON Pointer
            target = self._targets.get(address)
            for step in fragment.split("/")[1:]:
                target = _member(target, step)

        if not isinstance(target, dict | bool):
            raise InputError(f"the schema cannot be used: it refers to {brief(reference)}, which it does not hold")
        return target

    def _index(self, schema: Schema, address: str) -> None:
        if isinstance(schema.get("$id"), str):
            own_address = _resolve(address, schema["$id"]).removesuffix("#")
            self._targets.setdefault(own_address, schema)
            address = own_address.partition("#")[0]
        for key in ("$anchor", "$dynamicAnchor"):
            if isinstance(schema.get(key), str):
                self._targets.setdefault(f"{address}#{schema[key]}", schema)

        self._addresses[id(schema)] = address
        for part in _parts(schema):
            self._index(part, address)


def _member(container: object, step: str) -> object:
    """Follows one step of a JSON Pointer. Returns None if there is no such member."""
    if isinstance(container, list):
        container = {str(index): item for index, item in enumerate(container)}
    if not isinstance(container, dict):
        return None
    key = step.replace("~1", "/").replace("~0", "~")
    return container.get(key)


def _parts(schema: Schema) -> Iterator[Schema]:
    """The schemas directly inside one. Unknown keywords count too, such as OpenAPI's `components`."""
    for key, value in schema.items():
        if key in _DATA:
            continue
        if key in (*NAMED_SUBSCHEMAS, "$defs", "definitions") and isinstance(value, dict):
            candidates = list(value.values())
        elif isinstance(value, list):
            candidates = value
        else:
            candidates = [value]
        yield from (part for part in candidates if isinstance(part, dict))


def _resolve(address: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin ignores an address that is a URN
        return address + reference
    try:
        return urljoin(address, reference)
    except ValueError:
        return reference
