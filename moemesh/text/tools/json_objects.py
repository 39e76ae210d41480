"""Reads calls that are JSON objects, and arguments that are. Models of every format slip into these."""

import re
from enum import Enum, auto

from moemesh.text.reply import Reply, join, to_json
from moemesh.text.streaming.scanner import Parsing, Scanner
from moemesh.text.tools.base import ToolFormat
from moemesh.text.tools.declarations import MAX_NAME, NAME_LETTERS
from moemesh.text.tools.loose_json import copy_value, read_value, unquoted

FENCES = ("```json", "```")
TOOL_LIST = "<tools>"  # the prompt's tag for the declarations, in which Qwen2.5-Coder puts its calls
_NAME_KEYS = ("name", "function", "tool", "tool_name")
_ARGUMENTS_KEYS = ("arguments", "parameters", "args", "params", "input")
_IGNORED_KEYS = ("type", "id")
_KEY_LETTERS = re.compile(r"[\w -]*")


class Proof(Enum):
    """What shows that an object is a call."""

    NONE = auto()  # a marker has announced it
    KEYS = auto()  # it has a call's keys and no others
    NAME = auto()  # besides, it names a declared tool


def parse_objects(form: ToolFormat, scanner: Scanner, reply: Reply, proof: Proof = Proof.NONE) -> Parsing[None]:
    """One call, or several in a list or in a row, perhaps in a code fence."""
    is_fenced = yield from scanner.accept(*FENCES)
    is_list = yield from scanner.accept("[")
    if not (yield from _parse_object(form, scanner, reply, proof)):
        return
    while True:
        yield from scanner.accept_all("}")
        mark = scanner.mark()
        yield from scanner.accept(",", ";")
        if not (yield from _parse_object(form, scanner, reply, proof)):
            scanner.rewind(mark)
            break
    yield from scanner.accept(",", ";")
    if is_list or proof is Proof.NONE:
        yield from scanner.accept("]")
    if is_fenced:
        yield from scanner.accept("```")


def parse_unannounced_objects(form: ToolFormat, scanner: Scanner, reply: Reply, is_first: bool) -> Parsing[None]:
    """Objects whose opener is missing are calls if the closer follows, or if they are the whole answer."""
    trial = Reply()
    is_listed = yield from scanner.accept(TOOL_LIST)
    yield from parse_objects(form, scanner, trial, Proof.NAME)
    if not trial.calls:
        return
    is_closed = form.closer in form.markers and (yield from scanner.is_next(form.closer))
    is_closed = is_closed or (is_listed and (yield from scanner.accept("</tools>")))
    if is_closed or (is_first and (yield from scanner.is_at_end())):
        reply.add_calls(join(trial.pieces).tool_calls)


def parse_arguments(scanner: Scanner, reply: Reply) -> Parsing[None]:
    """An object, which may be fenced, quoted or left out."""
    is_fenced = yield from scanner.accept(*FENCES)
    if (yield from scanner.is_next("{")):
        yield from copy_value(scanner, reply.arguments)
        yield from scanner.accept_all("}")
    elif (yield from scanner.is_next('"', "[", "null")):
        reply.arguments(_as_arguments((yield from read_value(scanner))))
    else:
        reply.arguments("{}")
    if is_fenced:
        yield from scanner.accept("```")


def read_name(scanner: Scanner) -> Parsing[str]:
    yield from scanner.skip_space()
    yield from scanner.accept_all('"', "'")
    name = yield from scanner.span(NAME_LETTERS, 2 * MAX_NAME)
    yield from scanner.accept('"', "'", after_space=False)
    return name


def _parse_object(form: ToolFormat, scanner: Scanner, reply: Reply, proof: Proof) -> Parsing[bool]:
    """Whether it was a call. Arguments are passed on as they come, unless they come before the name."""
    if not (yield from scanner.accept("{")):
        return False
    yield from scanner.accept("{")  # Qwen2.5's template shows doubled braces
    name: str | None = None
    arguments: str | None = None
    others: dict[str, str] = {}
    is_started = False
    while key := (yield from _read_key(scanner)):
        if key == "function" and name is None and (yield from scanner.accept("{")):  # OpenAI's shape
            continue
        if key in _NAME_KEYS and name is None:
            name = (unquoted((yield from read_value(scanner))) or "").strip()
            if proof is Proof.NAME and form.names.find(name) is None:
                return False
        elif key in _ARGUMENTS_KEYS and arguments is None:
            if name is not None and (yield from scanner.is_next("{")):
                if form.start_call(reply, name) is None:
                    return False
                is_started = True
                arguments = ""
                yield from copy_value(scanner, reply.arguments)
            else:
                arguments = yield from read_value(scanner)
        elif proof is not Proof.NONE and not is_started and key not in _IGNORED_KEYS:
            return False
        else:
            others[key] = yield from read_value(scanner)
        yield from scanner.accept(",")

    if not is_started:
        if name is None or (proof is not Proof.NONE and not (yield from scanner.is_next("}"))):
            return False
        if not form.start_call(reply, name, must_be_declared=proof is not Proof.NONE):
            return False
        reply.arguments(_flattened(others) if arguments is None else _as_arguments(arguments))
    yield from scanner.accept("}")
    return True


def _read_key(scanner: Scanner) -> Parsing[str | None]:
    """A key, with or without quotes, and its colon; or else nothing."""
    mark = scanner.mark()
    yield from scanner.skip_space()
    yield from scanner.accept('"', "'")
    key = yield from scanner.span(_KEY_LETTERS, MAX_NAME)
    if key:
        yield from scanner.accept('"', "'")
        if (yield from scanner.accept(":", "=")):
            return key.strip()
    scanner.rewind(mark)
    return None


def _as_arguments(value: str) -> str:
    """Arguments that are a JSON string hold the object as their text."""
    content = unquoted(value)
    text = (value if content is None else content).strip()
    return "{}" if text in ("", "null", "[]") else text


def _flattened(fields: dict[str, str]) -> str:
    """Arguments that a model wrote beside the name."""
    if fields.get("type") == '"function"':
        del fields["type"]
    return "{" + ", ".join(f"{to_json(key)}: {value}" for key, value in fields.items()) + "}"
