"""The formats that give each argument a key and a value of its own, with strings left unquoted."""

import ast
import html
import json
import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from moemesh.errors import InputError, brief
from moemesh.text.kimi_k3_chat import CLOSE, OPEN, SEPARATOR, escape_attribute
from moemesh.text.lark import Lark, either, literal, regex
from moemesh.text.reply import Reply, to_json
from moemesh.text.scanner import Parsing, Scanner
from moemesh.text.schemas import Schema, alternatives, nested, type_of
from moemesh.text.tools.base import ToolFormat

_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')


def decode_value(text: str) -> Any:
    """JSON, or else a Python literal, or else the text itself."""
    for decode in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(to_json(decode(text.strip())))
    return text


class KeyedFormat(ToolFormat):
    def parameters(self, name: str) -> Iterator[tuple[str, list[Schema], bool]]:
        """Each one's key, its schemas, and whether it is required."""
        root = self.tools[name]
        declared, required = root.get("properties", {}), root.get("required", [])
        if not isinstance(declared, dict) or not isinstance(required, list) or set(map(type, required)) - {str}:
            raise InputError(f"the parameters of {name} are not a valid schema: {brief(root)}")
        for key in {**declared, **dict.fromkeys(required)}:
            yield key, alternatives(declared.get(key), root), key in required

    def types_of(self, name: str, key: str) -> set[str]:
        root = self.tools.get(name, {})
        with suppress(InputError, AttributeError, TypeError):
            return {schema["type"] for schema in alternatives(root.get("properties", {}).get(key), root)}
        return set()

    def parse_value(self, scanner: Scanner, reply: Reply, types: set[str], *ends: str) -> Parsing[None]:
        """Only the schema tells the string 12 from the number."""
        if types == {"string"}:
            reply.arguments('"')
            yield from scanner.until(*ends, sink=reply.in_string)
            reply.arguments('"')
        elif types and types <= {"object", "array"} and (yield from scanner.is_next('{"', '["', "[{")):
            yield from scanner.value(reply.arguments)
            yield from scanner.until(*ends)
        else:
            text, _ = yield from scanner.collect(*ends)
            kind = type_of(value := decode_value(text))
            is_text = "string" in types and (kind == "string" or not types & {kind, kind.replace("integer", "number")})
            reply.arguments(to_json(text if is_text else value))

    def arguments_grammar(self, lark: Lark, name: str) -> str:
        def argument(key: str, schema: Schema) -> str:
            start, end = self.around_value(lark, key, schema["type"])
            if schema["type"] != "string":
                return f"{start} {lark.json(nested(schema, self.tools[name]))} {lark.markup(end)}"
            text = lark.terminal(_raw_string(schema))
            if any(end.startswith(marker) for marker in lark.marker_tokens):
                return f"{start} {text} {lark.markup(end)}"
            return f"{start} {lark.rule(f'{text} {literal(end)}', '[lazy]')}"

        return " ".join(
            either(*(argument(key, schema) for schema in schemas)) + ("" if is_required else "?")
            for key, schemas, is_required in self.parameters(name)
        )

    @abstractmethod
    def around_value(self, lark: Lark, key: str, kind: str) -> tuple[str, str]:
        """The grammar of what precedes a value, and the text that follows it."""


class QwenCoder(KeyedFormat):
    """<tool_call><function=f><parameter=a>1</parameter></function></tool_call>, each part on a line of its own."""

    markers, openers = ("<tool_call>", "</tool_call>"), ("<tool_call>",)
    separator, closer = "</tool_call>\n<tool_call>", "</tool_call>"

    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[bool]:
        if not (yield from scanner.accept("<function=")):
            return False
        name, _ = yield from scanner.collect(">")
        reply.start_call(name, self.new_id())
        while (yield from scanner.accept("<parameter=")):
            key, _ = yield from scanner.collect(">")
            reply.key(key)
            while not scanner.pending:
                yield
            scanner.take(scanner.pending.startswith("\n"))
            yield from self.parse_value(scanner, reply, self.types_of(name, key), "\n</parameter>", "</parameter>")
        reply.end_keys()
        yield from scanner.until(self.closer)
        return True

    def call_grammar(self, lark: Lark, name: str) -> str:
        return " ".join(
            [literal(f"\n<function={name}>"), self.arguments_grammar(lark, name), literal("\n</function>\n")]
        )

    def around_value(self, lark: Lark, key: str, kind: str) -> tuple[str, str]:
        return literal(f"\n<parameter={key}>\n"), "\n</parameter>"


class Glm(KeyedFormat):
    """<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>, with or without line breaks."""

    markers = "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
    openers, separator, closer = ("<tool_call>",), "</tool_call><tool_call>", "</tool_call>"

    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[bool]:
        name, found = yield from scanner.collect("<arg_key>", self.closer)
        reply.start_call(name := name.strip(), self.new_id())
        while found != self.closer:
            key, _ = yield from scanner.collect("</arg_key>")
            reply.key(key := key.strip())
            yield from scanner.until("<arg_value>")
            yield from self.parse_value(scanner, reply, self.types_of(name, key), "</arg_value>")
            found = yield from scanner.until("<arg_key>", self.closer)
        reply.end_keys()
        return True

    def call_grammar(self, lark: Lark, name: str) -> str:
        return rf'{literal(name)} {self.arguments_grammar(lark, name)} "\n"?'

    def around_value(self, lark: Lark, key: str, kind: str) -> tuple[str, str]:
        key_start, key_end, value_start = map(lark.markup, self.markers[2:5])
        return rf'"\n"? {key_start} {literal(key)} {key_end} "\n"? {value_start}', "</arg_value>"


def _opening(tag: str) -> str:
    return f"{OPEN}{tag}{SEPARATOR}"


def _closing(tag: str) -> str:
    return f"{CLOSE}{tag}{SEPARATOR}"


class KimiK3(KeyedFormat):
    """The whole reply is nested elements. It starts inside the one that the prompt opened."""

    markers = OPEN, CLOSE, SEPARATOR
    openers, closer = (_opening("tools"),), _closing("tools")

    @classmethod
    def all_markers(cls) -> tuple[str, ...]:
        return cls.markers

    @classmethod
    def opens_reasoning(cls, end_of_prompt: str) -> bool:
        return end_of_prompt.endswith(_opening("think"))

    def parse(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        sink = reply.reasoning if self.thinks else reply.text
        while True:
            marker = yield from scanner.until(OPEN, CLOSE, sink=sink)
            tag, _ = yield from scanner.collect(SEPARATOR)
            sink = reply.reasoning if (marker, tag) == (OPEN, "think") else reply.text
            if (marker, tag) == (OPEN, "tools"):
                yield from self.parse_calls(scanner, reply)

    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[bool]:
        while (yield from scanner.accept(f"{OPEN}call")):
            reply.start_call((yield from _attributes(scanner)).get("tool", ""), self.new_id())
            if (yield from scanner.accept(f"{OPEN}json")):
                yield from _attributes(scanner)
                yield from scanner.until(_closing("json"), sink=reply.arguments)
            else:
                while (yield from scanner.accept(f"{OPEN}argument")):
                    attributes = yield from _attributes(scanner)
                    reply.key(attributes.get("key", ""))
                    yield from self.parse_value(
                        scanner, reply, {attributes.get("type", "string")}, _closing("argument")
                    )
                reply.end_keys()
            yield from scanner.until(_closing("call"))
        return True

    def reply_grammar(self, lark: Lark, text: str | None, calls: str | None) -> str:
        end = lark.markup(_closing("response"))
        answer = either(*filter(None, (text and f"{text} ({end})?", calls and f"{end} {calls}")))
        return f"{lark.anything_until(_closing('think') + _opening('response'))} {answer}" if self.thinks else answer

    def call_grammar(self, lark: Lark, name: str) -> str:
        start, end = lark.markup(f'{OPEN}call tool="{name}" index="'), lark.markup(f'"{SEPARATOR}')
        heading = f"{start} /[1-9][0-9]?/ {end}"
        return f"{heading} {self.arguments_grammar(lark, name)} {lark.markup(_closing('call'))}"

    def around_value(self, lark: Lark, key: str, kind: str) -> tuple[str, str]:
        tag = f'argument key="{escape_attribute(key)}" type="{"number" if kind == "integer" else kind}"'
        return f"{lark.markup(OPEN)} {literal(tag)} {lark.markup(SEPARATOR)}", _closing("argument")


def _attributes(scanner: Scanner) -> Parsing[dict[str, str]]:
    tag, _ = yield from scanner.collect(SEPARATOR)
    return {key: html.unescape(value) for key, value in _ATTRIBUTE.findall(tag)}


def _raw_string(schema: Schema) -> str:
    if "enum" in schema:
        return either(*map(literal, schema["enum"]))
    low, high, pattern = schema.get("minLength", 0), schema.get("maxLength", ""), schema.get("pattern")
    if type(low) is not int or (high != "" and type(high) is not int) or not isinstance(pattern, str | None):
        raise InputError(f"a tool's string has a length or pattern that is not valid: {brief(schema)}")
    sized = f"/(?s:.){{{low},{high}}}/"
    if not pattern:
        return sized
    before, after = ("" if is_anchored else "(?s:.*)" for is_anchored in (pattern[0] == "^", pattern[-1] == "$"))
    return f"{sized} & {regex(f'{before}(?:{pattern.removeprefix("^").removesuffix("$")}){after}')}"
