"""The formats in which a call's arguments are JSON."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

from moemesh.text.lark import SPACE, Lark, literal
from moemesh.text.reply import Reply, to_json
from moemesh.text.scanner import Parsing, Scanner
from moemesh.text.schemas import nested
from moemesh.text.tools.base import ToolFormat


class Qwen(ToolFormat):
    """<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"""

    markers: tuple[str, ...] = "<tool_call>", "</tool_call>"
    openers: tuple[str, ...] = ("<tool_call>",)
    separator, closer, arguments_key = "</tool_call>\n<tool_call>", "</tool_call>", "arguments"

    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[bool]:
        if not (yield from scanner.accept("{")):
            return False
        yield from self.parse_object(scanner, reply)
        yield from scanner.accept(self.closer)
        return True

    def parse_object(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        """From after its brace. Arguments are passed on as they come, unless they come before the name."""
        fields: dict[str, list[str]] = {}
        is_named = has_arguments = False
        while (yield from scanner.accept('"')):
            key, _ = yield from scanner.collect('"')
            yield from scanner.accept(":")
            key = "arguments" if key == "parameters" else key
            if key == "arguments" and is_named and not has_arguments and (yield from scanner.is_next("{")):
                has_arguments = True
                yield from scanner.value(reply.arguments)
            else:
                yield from scanner.value(fields.setdefault(key, []).append)
            if key == "name" and not is_named:
                is_named = True
                reply.start_call(_unquoted(fields["name"]), self.new_id())
            yield from scanner.accept(",")
        if not is_named:
            reply.text("{" + ", ".join(f'"{key}": {"".join(parts)}' for key, parts in fields.items()))
            return
        if not has_arguments:
            reply.arguments(_unquoted(fields.get("arguments", ["{}"])))
        yield from scanner.accept("}")

    def call_grammar(self, lark: Lark, name: str) -> str:
        key, parameters = self.arguments_key, self.tools[name]
        properties = {"name": {"const": name}, key: nested(parameters, parameters, f"/properties/{key}")}
        schema = {"type": "object", "properties": properties, "required": ["name", key], "additionalProperties": False}
        return f"{SPACE} {lark.json(schema)} {SPACE}"


class Granite(Qwen):
    """<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]. The small models often spell the marker another way."""

    markers: tuple[str, ...] = ("<|tool_call|>",)
    openers: tuple[str, ...] = "<|tool_call|>", "<tool_call>"
    separator, closer = ",", "]"

    @classmethod
    def write_calls(cls, calls: Sequence[tuple[str, Any]]) -> str:
        return cls.openers[0] + to_json([{"name": name, "arguments": arguments} for name, arguments in calls])

    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[bool]:
        if not (yield from scanner.accept("[")) and not (yield from scanner.is_next("{")):
            return False
        while (yield from scanner.accept("{")):
            yield from self.parse_object(scanner, reply)
            yield from scanner.accept(",")
        yield from scanner.accept("]")
        return True

    def calls_grammar(self, lark: Lark, names: Sequence[str], *, many: bool) -> str:
        opener = lark.markup(self.openers[0])
        return f'{opener} {SPACE} "["' + super().calls_grammar(lark, names, many=many).removeprefix(opener)


class Mistral(Granite):
    """[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}}]"""

    markers = openers = ("[TOOL_CALLS]",)

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9]  # the template refuses any other length


class Llama(Qwen):
    """{"name": "f", "parameters": {"a": 1}}, as the whole answer."""

    markers, openers, separator, closer, arguments_key = (), ("",), ";", "", "parameters"

    def parse_answer(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        starts = [f'{{{space}"{key}"' for space in ("", " ") for key in ("name", "type")]
        while (yield from scanner.is_next(*starts)):
            yield from scanner.accept("{")
            yield from self.parse_object(scanner, reply)
            yield from scanner.accept(self.separator)
        yield from scanner.until(sink=reply.text)

    def call_grammar(self, lark: Lark, name: str) -> str:
        return f'{literal(f'{{"name": {to_json(name)}, "parameters": ')} {lark.json(self.tools[name])} "}}"'


class KimiK2(ToolFormat):
    """A section of calls, each of which has a heading and then its arguments. The heading is also the call's id."""

    markers = (
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    )
    openers, closer = markers[:1], markers[-1]

    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[bool]:
        _, begin, middle, end, _ = self.markers
        while (yield from scanner.accept(begin)):
            heading, _ = yield from scanner.collect(middle)
            yield from self.parse_heading(heading.strip(), scanner, reply)
            if (yield from scanner.is_next("{")):
                yield from scanner.value(reply.arguments)
            else:
                reply.arguments("{}")
            yield from scanner.until(end)
        yield from scanner.accept(self.closer)
        return True

    def parse_heading(self, heading: str, scanner: Scanner, reply: Reply) -> Parsing[None]:
        reply.start_call(heading.removeprefix("functions.").rsplit(":", 1)[0], heading)
        yield from scanner.skip_space()

    def call_grammar(self, lark: Lark, name: str) -> str:
        begin, middle, end = map(lark.markup, self.markers[1:4])
        return f"{begin} {self.inner_grammar(name, middle, lark.json(self.tools[name]))} {end}"

    def inner_grammar(self, name: str, middle: str, arguments: str) -> str:
        return f"{literal(f'functions.{name}:')} /[0-9]{{1,4}}/ {middle} {arguments}"


class DeepSeek(KimiK2):
    """From V3.1 on, the heading is the name."""

    markers = (
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    )
    openers, closer = markers[:1], markers[-1]

    def parse_heading(self, heading: str, scanner: Scanner, reply: Reply) -> Parsing[None]:
        if heading == "function" and not (yield from scanner.is_next("{")):
            heading, _ = yield from scanner.collect("```json")
        reply.start_call(heading.strip(), self.new_id())

    def inner_grammar(self, name: str, middle: str, arguments: str) -> str:
        return f"{literal(name)} {middle} {arguments}"


class DeepSeekV3(DeepSeek):
    """In V3 and R1 the heading is "function", and the name follows it, above a fenced block."""

    separator = "\n"

    def inner_grammar(self, name: str, middle: str, arguments: str) -> str:
        return f'"function" {middle} {literal(f"{name}\n```json\n")} {arguments} {literal("\n```")}'


def _unquoted(parts: list[str]) -> str:
    """The content of a JSON string. Any other value stays as it is written."""
    text = "".join(parts).strip()
    try:
        return json.loads(text).encode(errors="replace").decode() if text.startswith('"') else text
    except ValueError:
        return text
