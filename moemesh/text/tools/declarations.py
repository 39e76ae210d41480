"""The tools that a request declares, and their names as models write them."""

import re
from collections.abc import Mapping
from typing import Any

from moemesh import checks
from moemesh.errors import InputError, LimitError, brief
from moemesh.text.grammars.schemas import Schema, read_schema

MAX_TOOLS = 1024
MAX_NAME = 256
NAME_LETTERS = re.compile(r"[\w.:/-]*")
_NAMESPACE = re.compile(r"^(functions?|tools?)[.:/_-]+")
_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")  # OpenAI's, MCP's and Anthropic's
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}

type Tools = dict[str, Schema]  # each one's parameters


def read_tools(declarations: Any) -> Tools:
    """From OpenAI's declarations, or the bare functions in them."""
    if not isinstance(declarations, list | tuple | None):
        raise InputError(f"tools must be a list of function declarations, not {brief(declarations)}")
    if len(declarations or ()) > MAX_TOOLS:
        raise LimitError(f"a request may have {MAX_TOOLS} tools at most")
    tools: Tools = {}
    for declaration in declarations or ():
        function = _function_of(declaration)
        name = function.get("name")
        if not isinstance(name, str) or not is_name(name) or name in tools:
            raise InputError(
                f"a tool needs a name of its own, in letters, digits and _.:/- only; got {brief(declaration)}"
            )
        parameters = next(filter(None, map(function.get, _SCHEMA_KEYS)), _NO_PARAMETERS)
        tools[name] = read_schema(f"the parameters of {name}", parameters) | {"type": "object"}
    return tools


def strict_names(declarations: Any) -> frozenset[str]:
    """The tools whose calls must fit their schemas even when no call is forced. `read_tools` has checked them."""
    names = set()
    for declaration in declarations or ():
        function = _function_of(declaration)
        is_strict = function.get("strict", declaration.get("strict"))
        if is_strict is not None and checks.flag(f"strict, in the tool {function['name']},", is_strict):
            names.add(function["name"])
    return frozenset(names)


def is_name(text: str) -> bool:
    return 0 < len(text) <= MAX_NAME and NAME_LETTERS.fullmatch(text) is not None


class Names:
    """Finds the declared tool that a model means, when it changes the name's case or punctuation or adds a prefix."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._by_letters: dict[str, list[str]] = {}
        for name in tools:
            self._by_letters.setdefault(_letters(name), []).append(name)

    def find(self, *spellings: str) -> str | None:
        """None unless exactly one tool fits. An earlier spelling is the likelier."""
        spellings += tuple(_NAMESPACE.sub("", spelling) for spelling in spellings)
        for spelling in spellings:
            if spelling in self._tools:
                return spelling
        for letters in filter(None, map(_letters, spellings)):
            names = self._by_letters.get(letters, [])
            if len(names) == 1:
                return names[0]
        return None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


def _function_of(declaration: Any) -> Mapping[str, Any]:
    function = declaration.get("function", declaration) if isinstance(declaration, Mapping) else None
    return function if isinstance(function, Mapping) else {}
