"""Values whose strings have no quotes, so that only the schema tells the string 12 from the number."""

from collections.abc import Sequence

from moemesh.errors import InputError, brief
from moemesh.text.grammars.lark import ANYTHING, either, literal, regex
from moemesh.text.grammars.patterns import whole_match
from moemesh.text.reply import Reply, to_json
from moemesh.text.tools.loose_json import container, scalar, unquoted
from moemesh.text.tools.parameters import Choice

_SPACE = " \t\r\n"
_TYPES = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}  # by the first letter in JSON
_CONSTANTS = ("true", "false", "null", "True", "False", "None")
# All that `_typed` could take for each type, if the value may also be a string.
_LOOKS = {
    "null": "null|None",
    "boolean": "[Tt]rue|[Ff]alse",
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "array": r"\[(?s:.*)\]",
    "object": r"\{(?s:.*)\}",
}
_UNDECIDED = 16  # characters; a longer text is no constant


class ValueWriter:
    """Writes one value as JSON. A string is passed on as it comes, from the moment that it can be nothing else."""

    def __init__(self, reply: Reply, choices: Sequence[Choice]) -> None:
        self._reply = reply
        self._choices = choices
        self._types = {choice.type for choice in choices}
        self._held: list[str] = []
        self._start = ""  # of what is held, without leading space
        self._is_string = False
        if self._types == {"string"}:
            self._start_string()

    def add(self, text: str) -> None:
        if self._is_string:
            self._reply.in_string(text)
            return
        self._held.append(text)
        if len(self._start) < _UNDECIDED:
            self._start = (self._start + text).lstrip(_SPACE)[:_UNDECIDED]
            if "string" in self._types and len(self._start) == _UNDECIDED and not self._may_be_other():
                self._start_string()

    def close(self) -> None:
        text = "".join(self._held)
        self._reply.arguments('"' if self._is_string else self._typed(text) or to_json(text))

    def _start_string(self) -> None:
        self._is_string = True
        self._reply.arguments('"')
        self._reply.in_string("".join(self._held))

    def _may_be_other(self) -> bool:
        if self._start[0] in "-0123456789":
            return bool(self._types & {"integer", "number"})
        if self._start[0] in "[{":
            return _TYPES[self._start[0]] in self._types
        return self._start.rstrip(_SPACE) in _CONSTANTS

    def _typed(self, text: str) -> str | None:
        """The JSON of a value that is not the string `text`."""
        word = text.strip(_SPACE)
        value = scalar(word) or container(word)
        if "string" not in self._types:
            content = unquoted(word)  # of a number or an object that is in quotes
            return value or (content and (scalar(content) or container(content)))
        if value is None or any(text in (choice.values or ()) for choice in self._choices):
            return None
        kind = _TYPES.get(value[0], "integer" if value.lstrip("-").isdigit() else "number")
        if kind in ("array", "object"):
            is_plain = word[0] + word[-1] in ("[]", "{}")
        else:
            is_plain = word == value or word in _CONSTANTS  # so +47 and 0x1F stay strings
        is_allowed = kind in self._types or (kind == "integer" and "number" in self._types)
        return value if is_plain and is_allowed else None


def string_grammar(choice: Choice, rivals: Sequence[Choice]) -> str:
    """A terminal for the strings of `choice`, but those that would be read as an invalid value of a rival."""
    terms = [ANYTHING]
    for part in choice.parts:
        low = part.get("minLength", 0)
        high = part.get("maxLength", "")
        if type(low) is not int or (high != "" and type(high) is not int):
            raise InputError(f"a tool's string has a length that is not valid: {brief(part)}")
        if low or high != "":
            terms.append(f"/(?s:.){{{low},{high}}}/")
        if "pattern" in part:
            terms.append(regex(whole_match(part["pattern"])))
    if choice.values is not None:
        return " & ".join([either(*(literal(str(value)) for value in choice.values)), *terms[1:]])
    for kind in sorted({rival.type for rival in rivals if rival.parts and rival.type in _LOOKS}):
        terms.append(rf"~/[ \t\r\n]*({_LOOKS[kind]})[ \t\r\n]*/")
    return " & ".join(terms)
