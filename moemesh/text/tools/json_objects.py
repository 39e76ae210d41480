"""Reads calls that are JSON objects, and arguments that are. Models of every format slip into these."""

import re
from enum import Enum, auto

from moemesh.text.streaming.scanner import Parsing, Scanner
from moemesh.text.streaming.writer import ReplyWriter, to_json
from moemesh.text.tools.call_parser import CallParser
from moemesh.text.tools.declarations import MAX_NAME, NAME_LETTERS
from moemesh.text.tools.loose_json import copy_value, read_value, string_content

FENCES = ("```json", "```")
OBJECT_STARTS = ("{", "[", *FENCES)  # what `parse_objects` reads from
TOOL_LIST = "<tools>"  # the prompt's tag for the declarations, in which Qwen2.5-Coder puts its calls
_NAME_KEYS = ("name", "function", "tool", "tool_name")
_ARGUMENTS_KEYS = ("arguments", "parameters", "args", "params", "input")
_IGNORED_KEYS = ("type", "id")
_KEY_LETTERS = re.compile(r"[\w -]*")


class Proof(Enum):
    """What an object must show to count as a call."""

    NONE = auto()  # a marker has announced it
    KEYS = auto()  # it has a call's keys and no others
    NAME = auto()  # besides, it names a declared tool


def parse_objects(
    tool_format: CallParser, scanner: Scanner, reply: ReplyWriter, proof: Proof = Proof.NONE
) -> Parsing[None]:
    """Reads one call, or several in a list or in a row, perhaps in a code fence."""
    is_fenced = yield from scanner.accept(*FENCES)
    is_list = yield from scanner.accept("[")
    is_call = yield from _ObjectParser(tool_format, scanner, reply, proof).parse()
    if not is_call:
        return

    while True:
        yield from scanner.accept_all("}")
        mark = scanner.mark()
        yield from scanner.accept(",", ";")
        is_call = yield from _ObjectParser(tool_format, scanner, reply, proof).parse()
        if not is_call:
            scanner.rewind(mark)
            break

    yield from scanner.accept(",", ";")
    if is_list or proof is Proof.NONE:
        yield from scanner.accept("]")
    if is_fenced:
        yield from scanner.accept("```")


def parse_unannounced_objects(
    tool_format: CallParser, scanner: Scanner, reply: ReplyWriter, is_first: bool
) -> Parsing[None]:
    """Reads objects whose opener is missing. They are calls if a closer follows, or if they are the whole answer."""
    trial = ReplyWriter()
    is_in_tool_list = yield from scanner.accept(TOOL_LIST)
    yield from parse_objects(tool_format, scanner, trial, Proof.NAME)
    if not trial.num_calls:
        return

    are_calls = False
    if tool_format.closer in tool_format.markers:
        are_calls = yield from scanner.is_next(tool_format.closer)
    if not are_calls and is_in_tool_list:
        list_end = yield from scanner.accept("</tools>")
        are_calls = list_end is not None
    if not are_calls and is_first:
        are_calls = yield from scanner.is_at_end()
    if are_calls:
        reply.add_calls(trial.whole_calls())


def parse_arguments(scanner: Scanner, reply: ReplyWriter) -> Parsing[None]:
    """Reads the object that holds a call's arguments, which may be fenced, quoted or left out."""
    is_fenced = yield from scanner.accept(*FENCES)
    if (yield from scanner.is_next("{")):
        yield from copy_value(scanner, reply.add_arguments)
        yield from scanner.accept_all("}")
    elif (yield from scanner.is_next('"', "[", "null")):
        value = yield from read_value(scanner)
        reply.add_arguments(_as_arguments(value))
    else:
        reply.add_arguments("{}")
    if is_fenced:
        yield from scanner.accept("```")


def read_name(scanner: Scanner) -> Parsing[str]:
    """Reads what may be a tool's name, with or without quotes."""
    yield from scanner.skip_space()
    yield from scanner.accept_all('"', "'")
    name = yield from scanner.read_span(NAME_LETTERS, 2 * MAX_NAME)
    yield from scanner.accept('"', "'", after_space=False)
    return name


class _ObjectParser:
    """Reads one object. Its arguments are passed on as they come, unless they come before the name."""

    def __init__(self, tool_format: CallParser, scanner: Scanner, reply: ReplyWriter, proof: Proof) -> None:
        self._format = tool_format
        self._scanner = scanner
        self._reply = reply
        self._proof = proof
        self._name: str | None = None
        self._is_started = False  # whether the call and its arguments have been written
        self._held_arguments: str | None = None
        self._other_fields: dict[str, str] = {}  # the JSON of each

    def parse(self) -> Parsing[bool]:
        """Returns whether the object was a call."""
        scanner = self._scanner
        if not (yield from scanner.accept("{")):
            return False
        yield from scanner.accept("{")  # Qwen2.5's template shows doubled braces

        while key := (yield from _read_key(scanner)):
            may_be_nested = key == "function" and self._name is None  # as in OpenAI's shape
            if may_be_nested and (yield from scanner.accept("{")):
                continue

            has_arguments = self._is_started or self._held_arguments is not None
            if key in _NAME_KEYS and self._name is None:
                may_be_call = yield from self._parse_name()
            elif key in _ARGUMENTS_KEYS and not has_arguments:
                may_be_call = yield from self._parse_arguments()
            else:
                may_be_call = yield from self._parse_other_field(key)
            if not may_be_call:
                return False
            yield from scanner.accept(",")

        if not self._is_started:
            is_call = yield from self._write_held_call()
            if not is_call:
                return False
        yield from scanner.accept("}")
        return True

    # Each of the next three reads a field's value, and returns whether the object can still be a call.

    def _parse_name(self) -> Parsing[bool]:
        value = yield from read_value(self._scanner)
        name = string_content(value)
        self._name = name.strip() if name else ""
        return self._proof is not Proof.NAME or self._format.names.find(self._name) is not None

    def _parse_arguments(self) -> Parsing[bool]:
        if self._name is None or not (yield from self._scanner.is_next("{")):
            self._held_arguments = yield from read_value(self._scanner)
            return True

        started = self._format.start_call(self._reply, self._name)
        if started is None:
            return False
        self._is_started = True
        yield from copy_value(self._scanner, self._reply.add_arguments)
        return True

    def _parse_other_field(self, key: str) -> Parsing[bool]:
        is_unproven = self._proof is not Proof.NONE and not self._is_started
        if is_unproven and key not in _IGNORED_KEYS:
            return False
        self._other_fields[key] = yield from read_value(self._scanner)
        return True

    def _write_held_call(self) -> Parsing[bool]:
        """Writes the call once all its fields are read. Returns False if the object is no call."""
        if self._name is None:
            return False
        needs_proof = self._proof is not Proof.NONE
        if needs_proof and not (yield from self._scanner.is_next("}")):
            return False
        started = self._format.start_call(self._reply, self._name, must_be_declared=needs_proof)
        if started is None:
            return False

        if self._held_arguments is None:
            self._reply.add_arguments(_fields_as_arguments(self._other_fields))
        else:
            self._reply.add_arguments(_as_arguments(self._held_arguments))
        return True


def _read_key(scanner: Scanner) -> Parsing[str | None]:
    """Reads a key, with or without quotes, and its colon; or else nothing."""
    mark = scanner.mark()
    yield from scanner.skip_space()
    yield from scanner.accept('"', "'")
    key = yield from scanner.read_span(_KEY_LETTERS, MAX_NAME)
    if key:
        yield from scanner.accept('"', "'")
        if (yield from scanner.accept(":", "=")):
            return key.strip()
    scanner.rewind(mark)
    return None


def _as_arguments(value: str) -> str:
    """Arguments that are a JSON string hold the object as their text."""
    content = string_content(value)
    text = value.strip() if content is None else content.strip()
    return "{}" if text in ("", "null", "[]") else text


def _fields_as_arguments(fields: dict[str, str]) -> str:
    """Makes an object of arguments that a model wrote beside the name."""
    if fields.get("type") == '"function"':
        del fields["type"]
    members = [f"{to_json(key)}: {value}" for key, value in fields.items()]
    return "{" + ", ".join(members) + "}"
