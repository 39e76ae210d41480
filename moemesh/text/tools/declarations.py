"""The tools that a request declares, and their names as models write them."""

import re
from collections.abc import Mapping

from moemesh import checks
from moemesh.errors import InputError, LimitError, brief
from moemesh.text.grammars.schemas import Schema, read_schema
from moemesh.type_aliases import Json

MAX_TOOLS = 1024
MAX_NAME = 256
NAME_LETTERS = re.compile(r"[\w.:/-]*")
_NAMESPACE = re.compile(r"^(functions?|tools?)[.:/_-]+")
_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")  # OpenAI's, MCP's and Anthropic's
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}

type Tools = dict[str, Schema]  # the schema of each tool's parameters, by the tool's name


def read_tools(declarations: object) -> Tools:
    """Checks a request's `tools`, which are OpenAI's declarations or the bare functions in them."""
    if declarations is None:
        return {}
    if not isinstance(declarations, list | tuple):
        raise InputError(f"tools must be a list of function declarations, not {brief(declarations)}")
    if len(declarations) > MAX_TOOLS:
        raise LimitError(f"a request may have {MAX_TOOLS} tools at most")

    tools: Tools = {}
    for declaration in declarations:
        function = _function_of(declaration)
        name = function.get("name")
        if not isinstance(name, str) or not is_name(name) or name in tools:
            raise InputError(
                f"a tool needs a name of its own, in letters, digits and _.:/- only; got {brief(declaration)}"
            )
        schema = read_schema(f"the parameters of {name}", _parameters_of(function))
        tools[name] = schema | {"type": "object"}
    return tools


def strict_names(declarations: Json) -> frozenset[str]:
    """The tools whose calls must fit their schemas even when no call is forced. `read_tools` has checked them."""
    names = set()
    for declaration in declarations or ():
        function = _function_of(declaration)
        name = function["name"]
        strict = function.get("strict", declaration.get("strict"))
        if strict is not None and checks.flag(f"strict, in the tool {name},", strict):
            names.add(name)
    return frozenset(names)


def is_name(text: str) -> bool:
    """Whether a tool could have this name."""
    return 0 < len(text) <= MAX_NAME and NAME_LETTERS.fullmatch(text) is not None


class ToolNames:
    """Finds the declared tool that a model means, when it changes the name's case or punctuation or adds a prefix."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._by_letters: dict[str, list[str]] = {}
        for name in tools:
            self._by_letters.setdefault(_letters(name), []).append(name)

    def find(self, *spellings: str) -> str | None:
        """Returns None unless exactly one tool fits. The likeliest spelling comes first."""
        unprefixed = [_NAMESPACE.sub("", spelling) for spelling in spellings]
        candidates = [*spellings, *unprefixed]
        for candidate in candidates:
            if candidate in self._tools:
                return candidate

        for candidate in candidates:
            letters = _letters(candidate)
            names = self._by_letters.get(letters, [])
            if letters and len(names) == 1:
                return names[0]
        return None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


def _function_of(declaration: object) -> Mapping[str, Json]:
    """The part of a declaration that has the name. It is empty for what is no declaration."""
    if not isinstance(declaration, Mapping):
        return {}
    function = declaration.get("function", declaration)
    return function if isinstance(function, Mapping) else {}


def _parameters_of(function: Mapping[str, Json]) -> object:
    for key in _SCHEMA_KEYS:
        if function.get(key):
            return function[key]
    return _NO_PARAMETERS
