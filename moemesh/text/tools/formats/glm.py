"""GLM's calls: the tool's name, and then each key and each value in a pair of markers."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial

from moemesh.text.grammars.lark import Lark, literal
from moemesh.text.grammars.schemas import Schema
from moemesh.text.streaming.scanner import Parsing, Scanner
from moemesh.text.streaming.writer import ReplyWriter
from moemesh.text.tools.calls import Call, unquoted_json
from moemesh.text.tools.formats.pythonic import Pythonic
from moemesh.text.tools.json_objects import OBJECT_STARTS, parse_arguments, parse_objects, read_name
from moemesh.text.tools.keyed import KeyedFormat, read_text_before_tag

_AFTER_NAME = ("<arg_key>", "</tool_call>")
_AFTER_KEY = ("</arg_key>", "<arg_value>")


class Glm(KeyedFormat):
    """<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>, with or without line breaks."""

    markers = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    openers = ("<tool_call>",)
    separator = "</tool_call><tool_call>"
    closer = "</tool_call>"
    value_closer = "</arg_value>"
    after_value = ("<arg_key>", "</tool_call>", "<tool_call>", "</arg_key><arg_key>", "</arg_key></tool_call>")
    next_value = ("<arg_key>", "</arg_key>")

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        starts = []
        for name in self.tools:
            starts += [f"{name}{tag}" for tag in _AFTER_NAME]
            starts += [f"{name}\n{tag}" for tag in _AFTER_NAME]
        return tuple(starts)

    @cached_property
    def _pythonic(self) -> Pythonic:
        """For a model that slips into Python."""
        return Pythonic(self.tools)

    # Parsing

    def parse_calls(self, scanner: Scanner, reply: ReplyWriter) -> Parsing[None]:
        if (yield from scanner.is_next(*OBJECT_STARTS)):
            yield from parse_objects(self, scanner, reply)
            return
        if (yield from scanner.is_next(*self._pythonic.headings)):
            yield from self._pythonic.parse_calls(scanner, reply)
            return

        written = yield from read_name(scanner)
        tag = yield from scanner.which_is_next(*self.markers, "{")
        if tag in _AFTER_KEY and written not in self.tools:  # the name runs into a key that has no opener
            tool_name = _longest_prefix(written, self.tools)
            if tool_name is not None:
                scanner.put_back(written.removeprefix(tool_name))
                written = tool_name
        if tag is None and not (yield from _is_name_whole(scanner)):
            return

        is_surely_call = tag in _AFTER_NAME or tag == "{"
        name = self.start_call(reply, written, must_be_declared=not is_surely_call)
        if name is None:
            return
        if tag == "{":
            yield from parse_arguments(scanner, reply)
        else:
            yield from self._parse_pairs(scanner, reply, name)

    def _parse_pairs(self, scanner: Scanner, reply: ReplyWriter, name: str) -> Parsing[None]:
        """Reads each key and its value. Any words between them are put back afterwards, to be read as text."""
        is_key = partial(_is_key, scanner)
        asides: list[str] = []
        while key := (yield from self._read_key(scanner, name, asides)):
            reply.start_argument(key)
            yield from scanner.accept_all("</arg_key>")
            is_opened = yield from scanner.accept("<arg_value>", "</arg_value><arg_value>")
            if not is_opened:
                yield from scanner.skip_space()
            elif not self.is_enforced:
                yield from scanner.accept("<arg_value>", after_space=False)  # the marker may be doubled
            yield from self.parse_value(scanner, reply, self.signatures.types(name, key), ("</arg_value>",), is_key)

        reply.end_arguments()
        scanner.put_back("\n".join(asides))

    def _read_key(self, scanner: Scanner, name: str, asides: list[str]) -> Parsing[str | None]:
        """Reads a key that has either of its tags or its value's opener. Any words before it go to `asides`."""
        yield from scanner.accept_all("</arg_value>", "</arg_key>")
        mark = scanner.mark()
        declared_keys = self.signatures.keys(name)
        is_misopened = yield from scanner.accept("<tool_call>")  # in place of <arg_key>
        text = yield from read_text_before_tag(scanner)

        key = None
        if not is_misopened and (yield from scanner.is_next("<arg_key>")):
            key = yield from _read_opened_key(scanner, declared_keys)
            if key and text:
                asides.append(text)
        elif (yield from scanner.is_next(*_AFTER_KEY)):
            is_another_call = is_misopened and text not in declared_keys
            key = None if is_another_call else text

        if not key:
            scanner.rewind(mark)
        return key

    # Writing

    @classmethod
    def write_calls(cls, calls: Sequence[Call]) -> str:
        text = ""
        for call in calls:
            text += f"<tool_call>{call.name}"
            for key, value in call.keyed_arguments.items():
                text += f"<arg_key>{key}</arg_key><arg_value>{unquoted_json(value)}</arg_value>"
            text += "</tool_call>"
        return text

    # Grammars

    def call_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        return rf'{literal(name)} {self.arguments_grammar(lark, name, parameters)} "\n"?'

    def before_value_grammar(self, lark: Lark, key: str, type_name: str) -> str:
        key_start = lark.markup("<arg_key>")
        key_end = lark.markup("</arg_key>")
        value_start = lark.markup("<arg_value>")
        return rf'"\n"? {key_start} {key} {key_end} "\n"? {value_start}'


def _is_name_whole(scanner: Scanner) -> Parsing[bool]:
    """Whether a word that no tag follows is a tool's name, and not the start of a sentence."""
    following = yield from scanner.peek()
    if following in ("", "\n"):
        return True
    mark = scanner.mark()
    yield from read_text_before_tag(scanner)
    has_key = yield from scanner.is_next("</arg_key>", "<arg_key>")
    scanner.rewind(mark)
    return has_key


def _read_opened_key(scanner: Scanner, declared_keys: Sequence[str]) -> Parsing[str | None]:
    """Reads <arg_key> and a key. If the key runs into its value, only a declared one can be told from it."""
    yield from scanner.accept_all("<arg_key>")
    mark = scanner.mark()
    text = yield from read_text_before_tag(scanner)
    if (yield from scanner.is_next(*_AFTER_KEY)):
        return text

    key = _longest_prefix(text, declared_keys)
    scanner.rewind(mark)
    yield from scanner.accept(key or "")
    return key


def _is_key(scanner: Scanner, tag: str) -> Parsing[bool]:
    """Whether a tag inside a value belongs to the next key."""
    if tag == "</arg_key>":
        return True
    yield from read_text_before_tag(scanner)
    return (yield from scanner.is_next(*_AFTER_KEY))


def _longest_prefix(text: str, candidates: Iterable[str]) -> str | None:
    prefixes = [candidate for candidate in candidates if text.startswith(candidate)]
    return max(prefixes, key=len, default=None)
