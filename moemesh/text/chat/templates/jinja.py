"""Runs a chat template in sandboxed Jinja, with the helpers that transformers gives it."""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import ClassVar, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.visitor
from jinja2 import nodes

from moemesh.errors import CheckpointError, InputError
from moemesh.text.chat.templates.typescript import declare_tools, sort_keys
from moemesh.text.length import join_within
from moemesh.text.tokenizers.markers import restore_breaks
from moemesh.type_aliases import JsonObject

_UNFINISHED_TAG = re.compile(r"</?(\Z|[%{])")  # at the end of a string, or before a field of a format


class TemplateRefusalError(InputError):
    """The template raised an error, on purpose or not."""


class Template:
    """A compiled template, with what its source shows about it.

    Attributes:
        fields: its attributes and whole strings, among which are all the keys and roles that it knows.
        words: its fields and its variables.
        builds_tags: whether it may put a value in angle brackets.
    """

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation])
        environment.filters |= {"tojson": to_json, "own_list": _OwnList}
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _strftime_now}

        try:
            tree = environment.parse(source)
            self.fields = _find_fields(tree)
            self.words = self.fields | {node.name for node in tree.find_all(nodes.Name)}
            self.builds_tags = _builds_tags(tree)
            marked = _MarkOwnLists().visit(tree)
            self._compiled = environment.from_string(marked.set_environment(environment))
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise CheckpointError(f"the model's chat template is not valid Jinja: {error}") from None
        self._defaults = {**named_tokens, "documents": None, "add_generation_prompt": True}

    def render(
        self,
        messages: list[JsonObject],
        tools: list[JsonObject] | None,
        options: JsonObject,
        token_limit: int | None = None,
    ) -> str:
        """Runs the template. With a `token_limit`, it stops one that writes far more than could fit."""
        pieces = self._generate(messages, tools, options)
        return restore_breaks(join_within(pieces, token_limit))

    def _generate(
        self, messages: list[JsonObject], tools: list[JsonObject] | None, options: JsonObject
    ) -> Iterator[str]:
        try:
            variables = {**self._defaults, **self._tool_variables(tools), **options, "messages": messages}
            yield from self._compiled.generate(variables)
        except Exception as error:  # a template is a program, and can fail in any way that Python can
            raise TemplateRefusalError(f"the model's chat template refused these messages: {error}") from None

    def _tool_variables(self, tools: list[JsonObject] | None) -> JsonObject:
        """From K2.5 on, Kimi's templates count on their tokenizer's code to declare the tools in TypeScript."""
        if not tools or "tools_ts_str" not in self.words:
            return {"tools": tools}
        tools = sort_keys(tools)
        return {"tools": tools, "tools_ts_str": declare_tools(tools)}


def to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The filter `tojson`. Jinja's own escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _find_fields(tree: nodes.Template) -> frozenset[str]:
    attributes = [node.attr for node in tree.find_all(nodes.Getattr)]
    constants = [node.value for node in tree.find_all(nodes.Const)]
    strings = [value for value in constants if isinstance(value, str)]
    return frozenset(attributes + strings)


def _builds_tags(tree: nodes.Template) -> bool:
    texts = [node.data for node in tree.find_all(nodes.TemplateData)]
    texts += _find_fields(tree)
    return any(_UNFINISHED_TAG.search(text) for text in texts)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _OwnList(list[object]):
    """A list that the template made with `[]`. Unlike its input it may change these, as one of Kimi-K2's does."""


class _MarkOwnLists(jinja2.visitor.NodeTransformer):
    """Makes each `[]` in a template an `_OwnList`."""

    def visit_List(self, node: nodes.List) -> nodes.Node:
        if node.items:
            return self.generic_visit(node)
        return nodes.Filter(node, "own_list", [], [], None, None, lineno=node.lineno)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        if isinstance(obj, _OwnList) and attr in ("append", "pop"):
            return True
        return super().is_safe_attribute(obj, attr, value)
