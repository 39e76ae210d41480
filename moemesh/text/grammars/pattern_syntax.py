"""Parses a regex in JavaScript's or Python's dialect into a tree, and writes the tree out in Rust's."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from moemesh.errors import InputError, LimitError, brief

MAX_DEPTH = 64
_FLAGS = re.compile(r"\(\?[a-zA-Z]+\)")
_ESCAPE = r"\\(?:[pPux]\{[^}]{0,64}\}|[pP][A-Z]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
_TOKEN = re.compile(
    rf"""(?P<quantifier>(?:[*+?]|\{{(?:[0-9]+,?[0-9]*|,[0-9]+)\}})[?+]?)
    | (?P<opener>\((?:\?(?:<?[=!]|P?<\w+>|[a-zA-Z-]*:|>))?(?!\?))
    | \(\?[a-zA-Z-]+\) | \[\^\] | \[\^?\]?(?:\[:\w+:\]|\\.|[^]\\])*+\]? | {_ESCAPE} | .""",
    re.VERBOSE | re.DOTALL,
)
_IN_CLASS = re.compile(rf"\[:\w+:\]|{_ESCAPE}|.", re.DOTALL)
# What Rust spells differently, outside a character class and inside one.
_RESPELT = {r"\A": "^", r"\Z": "$", r"\z": "$", "[^]": r"[\s\S]", "{": r"\{", r"\<": "<", r"\>": ">", r"\0": r"\x00"}
_RESPELT_IN_CLASS = {
    "[": r"\[",
    "]": r"\]",
    "&": r"\&",
    "~": r"\~",
    r"\b": r"\x08",
    r"\0": r"\x00",
    r"\<": "<",
    r"\>": ">",
}
LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")


@dataclass(frozen=True)
class Term:
    """One element of a regex, with its quantifier."""

    text: str  # a character, a class or an anchor; or what opens a group
    branches: "Branches | None" = None  # of a group
    quantifier: str = ""

    def __str__(self) -> str:
        inside = "" if self.branches is None else write_pattern(self.branches) + ")"
        return self.text + inside + self.quantifier

    @property
    def is_character(self) -> bool:
        """Whether it matches exactly one character, but for its quantifier."""
        is_anchor = self.text in ("^", "$", r"\b", r"\B")
        return self.branches is None and not is_anchor and self.text[0] != "("


type Branches = list[list[Term]]  # the alternatives that `|` separates


def parse_pattern(pattern: str) -> tuple[str, Branches]:
    """Returns the pattern's leading flags, such as (?i), and the tree of the rest."""
    leading = _FLAGS.match(pattern)
    flags = leading[0] if leading else ""
    tokens = _TOKEN.finditer(pattern, len(flags))
    try:
        return flags, _parse_group(tokens, 0)
    except SyntaxError as error:
        raise InputError(f"the schema cannot be used: the pattern {brief(pattern)} has {error}") from None


def write_pattern(branches: Branches) -> str:
    written = ["".join(map(str, terms)) for terms in branches]
    return "|".join(written)


def _parse_group(tokens: Iterator[re.Match[str]], depth: int) -> Branches:
    """Reads up to the bracket that closes the group, or at depth 0 to the end."""
    if depth > MAX_DEPTH:
        raise LimitError(f"a schema's pattern may be nested {MAX_DEPTH} deep at most")

    branches: Branches = [[]]
    for token in tokens:
        text = token[0]
        terms = branches[-1]
        if text == ")" and depth > 0:
            return branches
        if text in ("(", ")") and not token["opener"]:
            raise SyntaxError("a bracket that opens or closes no group that moemesh knows")

        if text == "|":
            branches.append([])
        elif token["opener"]:
            is_kept = text in LOOK_AROUND or text.endswith(":")  # any other group becomes a plain one
            opener = text if is_kept else "(?:"
            terms.append(Term(opener, _parse_group(tokens, depth + 1)))
        elif token["quantifier"]:
            if not terms:
                raise SyntaxError("nothing to repeat")
            terms[-1] = _quantified(terms[-1], text)
        else:
            terms.append(Term(_respell(text)))

    if depth > 0:
        raise SyntaxError("a group that is never closed")
    return branches


def _quantified(term: Term, quantifier: str) -> Term:
    greedy = quantifier[0] + quantifier[1:].rstrip("?+")  # laziness does not change which strings match
    with_minimum = greedy.replace("{,", "{0,")
    return replace(term, quantifier=term.quantifier + with_minimum)


def _respell(text: str) -> str:
    if text in _RESPELT:
        return _RESPELT[text]
    is_class = len(text) >= 3 and text.startswith("[") and text.endswith("]")
    if not is_class:
        return text
    members = [_RESPELT_IN_CLASS.get(member, member) for member in _IN_CLASS.findall(text[1:-1])]
    return "[" + "".join(members) + "]"
