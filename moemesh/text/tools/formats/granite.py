"""Granite's calls: a JSON list after one marker."""

from collections.abc import Sequence

from moemesh.text.grammars.lark import SPACE, Lark
from moemesh.text.tools.calls import Call
from moemesh.text.tools.declarations import Tools
from moemesh.text.tools.formats.qwen import Qwen


class Granite(Qwen):
    """<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]. The small models often spell the marker another way."""

    markers: tuple[str, ...] = ("<|tool_call|>",)
    tags: tuple[str, ...] = ("</tool_call>",)
    openers: tuple[str, ...] = ("<|tool_call|>", "<tool_call>")
    separator = ","
    closer = "]"

    @property
    def triggers(self) -> tuple[str, ...]:
        return self.openers

    @classmethod
    def write_calls(cls, calls: Sequence[Call]) -> str:
        objects = ", ".join(call.to_json() for call in calls)
        return f"{cls.openers[0]}[{objects}]"

    def after_opener_grammar(self, lark: Lark, tools: Tools, *, many: bool) -> str:
        calls = super().after_opener_grammar(lark, tools, many=many)
        return f'{SPACE} "[" {calls}'
