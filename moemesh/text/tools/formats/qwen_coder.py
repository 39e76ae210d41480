"""The formats that put a call's keys and values in tags like XML's."""

import re
from functools import cached_property, partial

from moemesh.text.grammars.lark import Lark, either, literal
from moemesh.text.grammars.schemas import Schema
from moemesh.text.reply import Reply
from moemesh.text.streaming.scanner import STAND_INS, Parsing, Scanner
from moemesh.text.tools.declarations import MAX_NAME, Tools
from moemesh.text.tools.formats.pythonic import Pythonic
from moemesh.text.tools.json_objects import FENCES, parse_arguments, parse_objects, read_name
from moemesh.text.tools.keyed import KeyedFormat

_IN_TAG = re.compile(f"[^<>\n{STAND_INS}]*")
_BEFORE_TAG = re.compile(f"[^<{STAND_INS}]*")
_FUNCTION_TAGS = ("<function=", "<function name=", "<function:", "<function>", "<function ", "function=")
_PARAMETER_TAGS = ("<parameter=", "<parameter name=", "<parameter:", "parameter=")
_MISSPELT_CLOSER = "</parameter"  # as in </parameter/> and </parameter1>


class QwenCoder(KeyedFormat):
    """<tool_call><function=f><parameter=a>1</parameter></function></tool_call>, each part on a line of its own."""

    markers = ("<tool_call>", "</tool_call>")
    tags = ("</function>", "</parameter>", "<function=>")
    openers = ("<tool_call>",)
    separator = "</tool_call>\n<tool_call>"
    closer = "</tool_call>"
    value_closer = "\n</parameter>"
    after_value = ("<parameter=", "<function=", "</function>", "</tool_call>", "<tool_call>", _MISSPELT_CLOSER)
    next_value = ("<parameter=", "<function=")

    @cached_property
    def bare_starts(self) -> tuple[str, ...]:
        return ("<function=",)

    @property
    def triggers(self) -> tuple[str, ...]:
        return *self.openers, *self.bare_starts

    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        is_fenced = yield from scanner.accept("```xml", *FENCES)
        if (yield from scanner.is_next("{", "[")):
            yield from parse_objects(self, scanner, reply)
        else:
            tag = yield from scanner.accept(*_FUNCTION_TAGS, "<parameter=", "<")
            written = yield from read_name(scanner)
            yield from scanner.accept(">")
            is_usual = tag in _FUNCTION_TAGS
            if is_usual or (yield from scanner.is_next(*_PARAMETER_TAGS, "</function>", self.closer, "{")):
                yield from self._parse_call(scanner, reply, written, must_be_declared=not is_usual)
        if is_fenced:
            yield from scanner.accept("```")

    def parse_bare_calls(self, scanner: Scanner, reply: Reply, is_first: bool) -> Parsing[None]:
        yield from scanner.accept("<function=")
        written = yield from read_name(scanner)
        yield from scanner.accept(">")
        if (yield from scanner.is_next(*_PARAMETER_TAGS, "</function>", self.closer, "{")):
            yield from self._parse_call(scanner, reply, written, must_be_declared=True)

    def _parse_call(self, scanner: Scanner, reply: Reply, written: str, *, must_be_declared: bool) -> Parsing[None]:
        name = self.start_call(reply, written, must_be_declared=must_be_declared)
        if name is None:
            return
        if (yield from scanner.is_next("{")):
            yield from parse_arguments(scanner, reply)
        else:
            yield from self._parse_parameters(scanner, reply, name)
        yield from scanner.accept_all("</function>", "</function_invocation>")

    def _parse_parameters(self, scanner: Scanner, reply: Reply, name: str) -> Parsing[None]:
        asides = []
        unused = set(self.signatures.keys(name))
        is_key = partial(self._is_key, scanner, name, unused)
        while True:
            yield from _skip_idle_tags(scanner)
            mark = scanner.mark()
            aside = "" if (yield from scanner.is_next(*_PARAMETER_TAGS)) else (yield from _text_before_tag(scanner))
            tag = yield from scanner.accept(*_PARAMETER_TAGS, "<")
            key = yield from _read_key(scanner)
            if tag is None or not key or (tag == "<" and key not in self.signatures.keys(name)):
                scanner.rewind(mark)
                break
            stem, equals, value = key.partition("=")
            if equals and key not in unused and stem in unused:  # as in <parameter=key=value</parameter>
                key = stem
                scanner.put_back(value)
            asides.append(aside.strip())
            unused.discard(key)
            reply.key(key)
            yield from scanner.accept("\n", "\r\n", after_space=False)
            closers = ("\n</parameter>", "</parameter>", *((f"\n</{key}>", f"</{key}>") if tag == "<" else ()))
            choices = self.signatures.choices(name, key)
            yield from self.parse_value(scanner, reply, choices, closers, is_key)
        reply.end_keys()
        yield from scanner.accept("</function>")
        scanner.put_back("\n".join(filter(None, asides)))

    def _is_key(self, scanner: Scanner, name: str, unused: set[str], tag: str) -> Parsing[bool]:
        key = yield from _read_key(scanner)
        if tag.endswith("<function="):
            return key in self.tools
        return key in unused or (tag.startswith("\n") and not self.signatures.keys(name))

    def call_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        return f"{literal('\n<function=')} {self._from_name_grammar(lark, name, parameters)}"

    def free_answer_grammar(self, lark: Lark, tools: Tools, *, many: bool) -> str:
        """After some text the model often leaves out the opener, and that call must be valid too."""
        call = lark.rule(either(*(self._from_name_grammar(lark, name, schema) for name, schema in tools.items())))
        function = literal("\n<function=")
        more = f"({lark.markup(self.separator)} {function} {call})*" if many else ""
        calls = lark.rule(f"{call} {more} {lark.markup(self.closer)}")
        return lark.anything_then({self.openers[0]: f"{function} {calls}", "<function=": calls})

    def _from_name_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        return f"{literal(f'{name}>')} {self.arguments_grammar(lark, name, parameters)} {literal('\n</function>\n')}"

    def before_value(self, lark: Lark, key: str, kind: str) -> str:
        return lark.terminal(f"{literal('\n<parameter=')} {key} {literal('>\n')}")


def _skip_idle_tags(scanner: Scanner) -> Parsing[None]:
    """Closers, however they are spelt, and openers that name no parameter."""
    while tag := (yield from scanner.accept(_MISSPELT_CLOSER, "<parameter=>", "<parameter>")):
        if tag == _MISSPELT_CLOSER:
            yield from _read_key(scanner)


def _read_key(scanner: Scanner) -> Parsing[str]:
    key = yield from scanner.span(_IN_TAG, MAX_NAME)
    yield from scanner.accept(">", after_space=False)
    return key.strip(" \"'")


def _text_before_tag(scanner: Scanner) -> Parsing[str]:
    yield from scanner.skip_space()
    return (yield from scanner.span(_BEFORE_TAG, MAX_NAME))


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
        return tuple(name + space + tag for name in self.tools for space in ("", "\n") for tag in self.after_value[:2])

    def parse_calls(self, scanner: Scanner, reply: Reply) -> Parsing[None]:
        if (yield from scanner.is_next("{", "[", *FENCES)):
            yield from parse_objects(self, scanner, reply)
            return
        if (yield from scanner.is_next(*self._as_python.headings)):
            yield from self._as_python.parse_calls(scanner, reply)
            return
        written = yield from read_name(scanner)
        tag = yield from scanner.is_next(*self.markers, "{")
        if tag in ("</arg_key>", "<arg_value>") and written not in self.tools:  # the first key has no opener
            name = max(filter(written.startswith, self.tools), key=len, default=written)
            scanner.put_back(written.removeprefix(name))
            written = name
        if tag is None and not (yield from self._is_name_whole(scanner)):
            return
        started = self.start_call(reply, written, must_be_declared=tag not in ("<arg_key>", self.closer, "{"))
        if started is not None and tag == "{":
            yield from parse_arguments(scanner, reply)
        elif started is not None:
            yield from self._parse_pairs(scanner, reply, started)

    @cached_property
    def _as_python(self) -> Pythonic:
        return Pythonic(self.tools)

    def _is_name_whole(self, scanner: Scanner) -> Parsing[bool]:
        """Whether a word that no tag follows is a heading, and not the start of a sentence."""
        if (yield from scanner.peek()) in ("", "\n"):
            return True
        mark = scanner.mark()
        yield from _text_before_tag(scanner)
        is_key = yield from scanner.is_next("</arg_key>", "<arg_key>")
        scanner.rewind(mark)
        return is_key is not None

    def _parse_pairs(self, scanner: Scanner, reply: Reply, name: str) -> Parsing[None]:
        asides: list[str] = []
        while key := (yield from self._read_key(scanner, name, asides)):
            reply.key(key)
            yield from scanner.accept_all("</arg_key>")
            if not (yield from scanner.accept("<arg_value>", "</arg_value><arg_value>")):
                yield from scanner.skip_space()
            elif not self.is_enforced:
                yield from scanner.accept("<arg_value>", after_space=False)
            choices = self.signatures.choices(name, key)
            yield from self.parse_value(scanner, reply, choices, ("</arg_value>",), partial(_is_glm_key, scanner))
        reply.end_keys()
        scanner.put_back("\n".join(asides))

    def _read_key(self, scanner: Scanner, name: str, asides: list[str]) -> Parsing[str | None]:
        """The next key, if it has either of its tags or its value's opener. Any words before it go to `asides`."""
        yield from scanner.accept_all("</arg_value>", "</arg_key>")
        mark = scanner.mark()
        keys = self.signatures.keys(name)
        is_misopened = yield from scanner.accept("<tool_call>")
        aside = ""
        text = (yield from _text_before_tag(scanner)).strip()
        is_opened = not is_misopened and (yield from scanner.is_next("<arg_key>"))
        if is_opened:
            aside = text
            yield from scanner.accept_all("<arg_key>")
            start = scanner.mark()
            text = (yield from _text_before_tag(scanner)).strip()
        key = None
        if (yield from scanner.is_next("</arg_key>", "<arg_value>")):
            key = text if text in keys or not is_misopened else None
        elif is_opened:  # the key runs into its value
            key = max(filter(text.startswith, keys), key=len, default=None)
            scanner.rewind(start)
            yield from scanner.accept(key or "")
        if not key:
            scanner.rewind(mark)
        elif aside:
            asides.append(aside)
        return key

    def call_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        return rf'{literal(name)} {self.arguments_grammar(lark, name, parameters)} "\n"?'

    def before_value(self, lark: Lark, key: str, kind: str) -> str:
        key_start, key_end, value_start = map(lark.markup, self.markers[2:5])
        return rf'"\n"? {key_start} {key} {key_end} "\n"? {value_start}'


def _is_glm_key(scanner: Scanner, tag: str) -> Parsing[bool]:
    if tag == "</arg_key>":
        return True
    yield from _text_before_tag(scanner)
    return (yield from scanner.is_next("</arg_key>", "<arg_value>")) is not None
