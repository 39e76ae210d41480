"""Writes grammars in llguidance's dialect of Lark. Whatever comes from a user is quoted or kept in a grammar apart."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from moemesh.text.grammars.schemas import Schema
from moemesh.text.grammars.simple_schemas import simplify

# Between JSON elements: a space, or a line break and an indent. An endless run would let a model never finish.
JSON_SPACE = r"[ \t]{1,2}|\r?\n[ \t]{0,20}"
SPACE = r"/[ \n]{1,4}/?"
ANYTHING = "/(?s:.*)/"


class Lark:
    """Each method returns an expression, to be joined with others by spaces."""

    def __init__(self, marker_tokens: Mapping[str, int], end_tokens: Collection[int]) -> None:
        self.marker_tokens = marker_tokens
        self._end_tokens = end_tokens
        self._marker = re.compile(f"({'|'.join(map(re.escape, marker_tokens)) or '(?!)'})")
        self._rules: list[str] = []
        self._others: list[dict[str, Any]] = []
        self._json_rules: dict[str, str] = {}  # by schema, since tools have many parameters of the same few types

    def markup(self, text: str) -> str:
        """A format's own text, whose markers are tokens where the vocabulary has them."""
        parts = enumerate(self._marker.split(text))
        return " ".join(f"<[{self.marker_tokens[part]}]>" if i % 2 else literal(part) for i, part in parts if part)

    def anything_until(self, end: str, without: str = "") -> str:
        """Free text that lacks the marker `without`, and then `end`."""
        if not self._marker.match(end):
            return self.rule(f"{ANYTHING} {literal(end)}", "[lazy]")
        barred = {*(self.marker_tokens[marker] for marker in self._marker.findall(end + without)), *self._end_tokens}
        return f"<[^{','.join(map(str, barred))}]>* {self.markup(end)}"

    def anything_then(self, sequels: Mapping[str, str]) -> str:
        """Free text, which may end anywhere. If it comes to one of the keys, that key's grammar must follow."""
        options = [ANYTHING]
        for trigger, sequel in sequels.items():
            if trigger in self.marker_tokens:
                options.append(f"{ANYTHING} {self.markup(trigger)} {sequel}")
            else:
                options.append(f"{self.anything_until(trigger)} {sequel}")
        return either(*options)

    def terminal(self, expression: str) -> str:
        self._rules.append(f"TEXT_{len(self._rules)}: {expression}")
        return f"TEXT_{len(self._rules) - 1}"

    def rule(self, expression: str, options: str = "") -> str:
        self._rules.append(f"rule_{len(self._rules)}{options}: {expression}")
        return f"rule_{len(self._rules) - 1}"

    def json(self, schema: Schema) -> str:
        return self.simple_json(simplify(schema))

    def simple_json(self, schema: Schema) -> str:
        """For a schema that has been through `simplify`."""
        text = json.dumps(schema)
        if text not in self._json_rules:
            self._json_rules[text] = self._other({"json_schema": with_spacing(schema)})
        return self._json_rules[text]

    def lark(self, grammar: str) -> str:
        return self._other({"lark_grammar": grammar})

    def text(self, start: str) -> str:
        """The rules alone, without the grammars that `json` and `lark` keep apart."""
        return "\n".join([f"start: {start}", *self._rules])

    def finish(self, start: str, *, forces_tokens: bool) -> str:
        head = f"%llguidance {json.dumps({'no_forcing': not forces_tokens})}"
        main = {"name": "reply", "lark_grammar": f"{head}\n{self.text(start)}"}
        return json.dumps({"grammars": [main, *self._others]})

    def _other(self, grammar: dict[str, Any]) -> str:
        self._others.append({"name": f"other_{len(self._others)}", **grammar})
        return self.rule(f"@other_{len(self._others) - 1}")


def with_spacing(schema: Schema) -> Schema:
    return schema | {"x-guidance": {"whitespace_pattern": JSON_SPACE, "coerce_one_of": True}}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def either(*expressions: str) -> str:
    return f"({' | '.join(expressions)})"
