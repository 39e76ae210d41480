"""The regular expressions in JSON Schemas, as llguidance takes them.

A schema's pattern is in JavaScript's or Python's dialect, and may match any part of a string. llguidance has Rust's
dialect, which has no look-around, and its terminals match whole strings.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import dropwhile

from moemesh.errors import InputError, LimitError, brief

MAX_DEPTH = 64
_ANYTHING = "(?s:.*)"
_NOTHING = r"[^\s\S]"
_FLAGS = re.compile(r"\(\?[a-zA-Z]+\)")
_ESCAPE = r"\\(?:[pPux]\{[^}]{0,64}\}|[pP][A-Z]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
_TOKEN = re.compile(
    rf"""(?P<quantifier>(?:[*+?]|\{{(?:[0-9]+,?[0-9]*|,[0-9]+)\}})[?+]?)
    | (?P<opener>\((?:\?(?:<?[=!]|P?<\w+>|[a-zA-Z-]*:|>))?(?!\?))
    | \(\?[a-zA-Z-]+\) | \[\^\] | \[\^?\]?(?:\[:\w+:\]|\\.|[^]\\])*+\]? | {_ESCAPE} | .""",
    re.VERBOSE | re.DOTALL,
)
_IN_CLASS = re.compile(rf"\[:\w+:\]|{_ESCAPE}|.", re.DOTALL)
_RESPELT = {r"\A": "^", r"\Z": "$", r"\z": "$", "[^]": r"[\s\S]", "{": r"\{", r"\<": "<", r"\>": ">", r"\0": r"\x00"}
_RESPELT_IN_CLASS = {"[": r"\[", "]": r"\]", "&": r"\&", "~": r"\~", r"\b": r"\x08", r"\0": r"\x00"}
_RESPELT_IN_CLASS |= {r"\<": "<", r"\>": ">"}
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_MINUTE})"
_CLOCK_SPAN = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_CALENDAR_SPAN = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_MAIL_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_URI_LETTER = f"(?:[a-zA-Z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_SEGMENT = f"(?:{_URI_LETTER}|[:@])"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _ipv6() -> str:
    def groups(low: int, high: int) -> str:
        return f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{low - 1},{high - 1}}}"

    shortened = [f"{groups(before, before)}::(?:{groups(1, 7 - before)})?" for before in range(1, 7)]
    return "|".join([groups(8, 8), f"::(?:{groups(1, 7)})?", f"{groups(7, 7)}::", *shortened])


def _uri() -> str:
    authority = rf"//(?:(?:{_URI_LETTER}|:)*@)?(?:{_URI_LETTER}*|\[(?:{_ipv6()})\])(?::[0-9]*)?"
    tail = f"(?:{_SEGMENT}|[/?])*"
    return rf"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{authority}|/?{_SEGMENT}+)(?:/{_SEGMENT}*)*(?:\?{tail})?(?:#{tail})?"


def _base64(letters: str) -> str:
    return f"(?:{letters}{{4}})*(?:{letters}{{2}}==|{letters}{{3}}=)?"


# Each matches a whole string. Any other format only describes its strings, as `path` and `password` do.
STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_CALENDAR_SPAN}(?:{_CLOCK_SPAN})?|{_CLOCK_SPAN}|[0-9]+W)",
    "email": rf"{_MAIL_WORD}(?:\.{_MAIL_WORD})*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": _ipv6(),
    "ipvanyaddress": rf"{_BYTE}(?:\.{_BYTE}){{3}}|{_ipv6()}",
    "uri": _uri(),
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
}


@dataclass(frozen=True)
class _Term:
    text: str  # a character, a class or an anchor; or what opens a group
    branches: "_Branches | None" = None  # of a group
    quantifier: str = ""

    def __str__(self) -> str:
        inside = "" if self.branches is None else f"{_write(self.branches)})"
        return self.text + inside + self.quantifier

    @property
    def is_character(self) -> bool:
        """Whether it matches exactly one, but for its quantifier."""
        return self.branches is None and self.text not in ("^", "$", r"\b", r"\B") and self.text[0] != "("


type _Branches = list[list[_Term]]


def translate(pattern: str) -> tuple[list[str], bool]:
    """Patterns in Rust's dialect that a string must all match, and whether they enforce all of `pattern`.

    Look-ahead at the start becomes a pattern of its own. Other look-around is left out.
    """
    flags, branches = _parse(pattern)
    conditions: list[_Branches] = []
    is_exact = True
    if len(branches) == 1:
        terms = branches[0]
        start = 0
        while start < len(terms) and terms[start].text in ("^", "(?=", "(?!") and not terms[start].quantifier:
            start += 1
        for term in terms[:start]:
            if term.text == "(?=":
                conditions.append([[_Term("^"), replace(term, text="(?:")]])
            for branch in term.branches or () if term.text == "(?!" else ():
                opposite = _opposite(branch)
                conditions += [_parse(opposite)[1]] if opposite else []
                is_exact &= opposite is not None
        branches = [[_Term("^"), *terms[start:]]] if start else branches
    wholes = [branches, *conditions]
    plain = [_without_look_around(whole) for whole in wholes]
    return [flags + _write_anchored(whole) for whole in plain], is_exact and plain == wholes


def whole_match(pattern: str) -> str:
    """A regex with no anchors for the strings in which a translated pattern finds a match."""
    flags, branches = _parse(pattern)
    return flags + _write_whole(branches)


@lru_cache(maxsize=256)
def can_all_match(patterns: tuple[str, ...]) -> bool:
    """Whether some string has a match of each translated pattern."""
    from llguidance import LLMatcher

    schema = {"type": "string", "allOf": [{"pattern": pattern} for pattern in patterns]}
    return "Unsatisfiable" not in LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))


def _parse(pattern: str) -> tuple[str, _Branches]:
    """Its leading flags, such as (?i), and the rest."""
    flags = _FLAGS.match(pattern)
    tokens = _TOKEN.finditer(pattern, flags.end() if flags else 0)
    try:
        return flags[0] if flags else "", _parse_group(tokens, 0)
    except SyntaxError as error:
        raise InputError(f"the schema cannot be used: the pattern {brief(pattern)} has {error}") from None


def _parse_group(tokens: Iterator[re.Match[str]], depth: int) -> _Branches:
    if depth > MAX_DEPTH:
        raise LimitError(f"a schema's pattern may be nested {MAX_DEPTH} deep at most")
    branches: _Branches = [[]]
    for token in tokens:
        text = token[0]
        terms = branches[-1]
        if text == ")" and depth:
            return branches
        if text in ("(", ")") and not token["opener"]:
            raise SyntaxError("a bracket that opens or closes no group that moemesh knows")
        if text == "|":
            branches.append([])
        elif token["opener"]:
            is_kept = text in _LOOK_AROUND or text.endswith(":")
            terms.append(_Term(text if is_kept else "(?:", _parse_group(tokens, depth + 1)))
        elif token["quantifier"]:
            if not terms:
                raise SyntaxError("nothing to repeat")
            greedy = text[0] + text[1:].rstrip("?+")  # laziness does not change which strings match
            terms[-1] = replace(terms[-1], quantifier=terms[-1].quantifier + greedy.replace("{,", "{0,"))
        else:
            terms.append(_Term(_respell(text)))
    if depth:
        raise SyntaxError("a group that is never closed")
    return branches


def _respell(text: str) -> str:
    if text in _RESPELT or len(text) < 3 or text[0] + text[-1] != "[]":
        return _RESPELT.get(text, text)
    members = (_RESPELT_IN_CLASS.get(member, member) for member in _IN_CLASS.findall(text[1:-1]))
    return "[" + "".join(members) + "]"


def _write(branches: _Branches) -> str:
    return "|".join("".join(map(str, terms)) for terms in branches)


def _write_whole(branches: _Branches) -> str:
    return _write(_pad(_pad(branches, "^"), "$"))


def _write_anchored(branches: _Branches) -> str:
    """llguidance takes anchors only at the edges."""
    for terms in branches:
        for place, term in enumerate(terms):
            is_at_edge = (term.text, place) in (("^", 0), ("$", len(terms) - 1))
            if not is_at_edge and (_has_anchor(term, "^") or _has_anchor(term, "$")):
                return f"^(?:{_write_whole(branches)})$"
    return _write(branches)


def _without_look_around(branches: _Branches) -> _Branches:
    def plain(term: _Term) -> _Term:
        return term if term.branches is None else replace(term, branches=_without_look_around(term.branches))

    return [[plain(term) for term in terms if term.text not in (*_LOOK_AROUND, r"\b", r"\B")] for terms in branches]


def _opposite(terms: list[_Term]) -> str | None:
    """A pattern for the strings that do not start with a match of `terms`, if those have one of the usual shapes."""
    terms = [term for term in terms if term.text != "^"]
    is_whole = bool(terms) and terms[-1].text == "$"
    terms = terms[: len(terms) - is_whole]
    if len(terms) > MAX_DEPTH or not all(term.is_character for term in terms):
        return None
    shape = [".*" if str(term) == ".*" else term.quantifier for term in terms]
    last = terms[-1].text if terms else "."
    if not any(shape):  # (?!abc) and (?!abc$)
        rest = r"[\s\S]" if is_whole else _NOTHING
        for term in reversed(terms):
            rest = f"(?:$|{_other_than(term.text)}|{term.text}{rest})"
        return f"^{rest}"
    if is_whole and shape in (["*"], ["+"]):  # (?!a*$)
        return _other_than(last) + ("|^$" if shape == ["+"] else "")
    if shape == [".*", ""]:  # (?!.*a) and (?!.*a$)
        return f"^$|{_other_than(last)}$" if is_whole else f"^{_other_than(last)}*$"
    if not is_whole and (shape == [".*", "{2}"] or (shape == [".*", "", ""] and terms[1] == terms[2])):  # (?!.*aa)
        return f"^(?:{last}?{_other_than(last)})*{last}?$"
    return None


def _other_than(character: str) -> str:
    if character.startswith("["):
        return f"[{character[2:]}" if character.startswith("[^") else f"[^{character[1:]}"
    return r"\n" if character == "." else f"[^{character}]"


def _pad(branches: _Branches, anchor: str, filler: str = _ANYTHING) -> _Branches:
    """Takes the anchors off each branch's edge, and puts `filler` where there is none.

    One that is not at the edge matches nothing, so a few strings are lost, and none is gained.
    """
    step = 1 if anchor == "^" else -1
    padded: _Branches = []
    for terms in branches:
        inward = list(dropwhile(lambda term: term.text == anchor, terms[::step]))
        padding = _Term(filler if len(inward) == len(terms) else "")
        edge, *rest = inward or [_Term("")]
        rest = [_forbid(term, anchor) for term in rest]
        if edge.branches is not None and _has_anchor(edge, anchor) and edge.quantifier in ("", "?", "+", "*"):
            start = [replace(edge, branches=_pad(edge.branches, anchor, padding.text), quantifier="")]
            if edge.quantifier in ("+", "*"):
                start.append(replace(_forbid(edge, anchor), quantifier="*"))
            if edge.quantifier in ("?", "*"):
                padded.append([padding, *rest][::step])
        else:
            start = [padding, _forbid(edge, anchor)]
        padded.append([*start, *rest][::step])
    return [[term for term in terms if term.text] for terms in padded]


def _has_anchor(term: _Term, anchor: str) -> bool:
    return _forbid(term, anchor) != term


def _forbid(term: _Term, anchor: str) -> _Term:
    if term.branches is None:
        return replace(term, text=_NOTHING) if term.text == anchor else term
    return replace(term, branches=[[_forbid(inner, anchor) for inner in terms] for terms in term.branches])
