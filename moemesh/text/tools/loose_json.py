"""Reads a JSON or Python value as a model writes it, and passes it on as JSON while it arrives.

Valid JSON passes unchanged. What has only one reading is mended: Python's quotes and constants, a line break or a
stray backslash in a string, a bare key, a trailing comma, a missing bracket. The rest stays invalid, for the caller
to see.
"""

import ast
import json
import re
from contextlib import suppress

from moemesh.text.reply import to_json
from moemesh.text.streaming.scanner import STAND_INS, Parsing, Scanner, Sink

_CLOSERS = {"{": "}", "[": "]", "(": "]"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_NUMBER = re.compile(r"[+-]?[0-9.][0-9a-fA-FxXoO_.]{0,64}")
_WORD = re.compile(rf"""[^][{{}}(),:"'<`\n{STAND_INS}]*""")
_MARKUP = re.compile(f"[<`{STAND_INS}]")
_HEX = re.compile("[0-9a-fA-F]*")
_HEX_LENGTHS = {"x": 2, "u": 4, "U": 8}
_PYTHON_ESCAPES = {"'": "'", "0": "\0", "\n": ""}


def copy_value(scanner: Scanner, sink: Sink) -> Parsing[None]:
    """Markup outside a string ends the value early."""
    closers: list[str] = []
    has_comma = False  # held back, since it may be a trailing one
    yield from scanner.skip_space()
    while True:
        space = yield from scanner.skip_space()
        letter = yield from scanner.peek()
        if not letter or _MARKUP.match(letter) or (letter in ",:)]}" and not closers):
            sink("".join(reversed(closers)))
            return
        if letter == ",":
            scanner.take(1)
            sink(space)
            has_comma = True
            continue
        sink("," + space if has_comma and letter not in ")]}" else space)
        has_comma = False

        if letter in ")]}":
            if (letter == "}") == (closers[-1] == "}"):  # or else it closes something further out
                scanner.take(1)
            sink(closers.pop())
        elif letter in _CLOSERS:
            closers.append(_CLOSERS[scanner.take(1)])
            sink(letter.replace("(", "["))
        elif letter == ":":
            sink(scanner.take(1))
        elif letter in "\"'":
            if not (yield from _copy_string(scanner, sink)):
                return
        else:
            yield from _copy_word(scanner, sink, may_be_key=closers[-1:] == ["}"])
        if not closers:
            return


def read_value(scanner: Scanner) -> Parsing[str]:
    parts: list[str] = []
    yield from copy_value(scanner, parts.append)
    return "".join(parts)


def unquoted(value: str) -> str | None:
    """The content of a JSON string, or None for any other value."""
    if value.startswith('"'):
        with suppress(ValueError):
            return str(json.loads(value)).encode(errors="replace").decode()
    return None


def scalar(word: str) -> str | None:
    """The JSON for a number or constant in either language's spelling, or None."""
    if _JSON_NUMBER.fullmatch(word):
        return word
    if _PYTHON_NUMBER.fullmatch(word):
        with suppress(ValueError):
            return to_json(float(word) if "." in word else int(word, 0))
    return _CONSTANTS.get(word.lower())


def container(text: str) -> str | None:
    """The JSON for a whole text that is a list or a dict in either language's spelling, or None."""
    if text.startswith(tuple(_CLOSERS)):
        with suppress(ValueError, RecursionError):
            to_json(json.loads(text))  # which refuses NaN
            return text
        with suppress(ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
            value = ast.literal_eval(text)
            return to_json(value) if isinstance(value, dict | list | tuple) else None
    return None


def _copy_word(scanner: Scanner, sink: Sink, *, may_be_key: bool) -> Parsing[None]:
    """A number, a constant, or anything else without quotes, which becomes a string."""
    mark = scanner.mark()
    depth = 0
    while True:
        yield from scanner.span(_WORD)
        letter = yield from scanner.peek()
        if not letter or _MARKUP.match(letter) or (not depth and letter != "("):
            break
        depth += (letter == "(") - (letter == ")")  # an expression, such as f(1, 2), is kept whole
        scanner.take(1)
    text = scanner.since(mark)
    word = text.rstrip()
    value = None if may_be_key and letter == ":" else scalar(word)
    sink((value or to_json(word)) + text[len(word) :])


def _copy_string(scanner: Scanner, sink: Sink) -> Parsing[bool]:
    """False if the reply ends inside it."""
    quote = scanner.take(1)
    if (yield from scanner.accept(quote * 2, after_space=False)):
        quote *= 3
    sink('"')
    while True:
        end = yield from scanner.until(quote, "\\", sink=lambda text: sink(to_json(text)[1:-1]))
        if end is None:
            return False
        if end == quote:
            sink('"')
            return True
        sink((yield from _read_escape(scanner)))


def _read_escape(scanner: Scanner) -> Parsing[str]:
    """From after the backslash. One that escapes nothing is itself part of the string."""
    letter = yield from scanner.peek()
    if letter and letter in '"\\/bfnrt':
        return "\\" + scanner.take(1)
    if letter in _PYTHON_ESCAPES:
        return to_json(_PYTHON_ESCAPES[scanner.take(1)])[1:-1]
    if letter in _HEX_LENGTHS:
        mark = scanner.mark()
        scanner.take(1)
        digits = yield from scanner.span(_HEX, _HEX_LENGTHS[letter])
        if len(digits) == _HEX_LENGTHS[letter] and int(digits, 16) < 0x110000:
            return f"\\u{digits}" if letter == "u" else to_json(chr(int(digits, 16)))[1:-1]
        scanner.rewind(mark)
    return "\\\\"
