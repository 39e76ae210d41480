"""The regular expressions in JSON Schemas, as llguidance takes them.

A schema's pattern is in JavaScript's or Python's dialect, and may match any part of a string. llguidance has Rust's
dialect, which has no look-around, and its terminals match whole strings.
"""

from dataclasses import replace
from functools import cache, lru_cache
from itertools import dropwhile, takewhile
from typing import TYPE_CHECKING, Literal, NamedTuple

from moemesh.text.grammars.pattern_syntax import LOOK_AROUND, MAX_DEPTH, Branches, Term, parse_pattern, write_pattern

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_ANYTHING = "(?s:.*)"
_NOTHING = r"[^\s\S]"

type _Anchor = Literal["^", "$"]


class Translation(NamedTuple):
    patterns: list[str]  # in Rust's dialect; a string must match them all
    is_exact: bool  # whether they enforce all of the original


def translate(pattern: str) -> Translation:
    """Look-ahead at the pattern's start becomes a pattern of its own. Other look-around is left out."""
    flags, branches = parse_pattern(pattern)
    trees = [branches]
    is_exact = True
    if len(branches) == 1:
        trees, is_exact = _split_off_look_ahead(branches[0])

    plain_trees = [_without_look_around(tree) for tree in trees]
    patterns = [flags + _write_with_anchors_at_edges(tree) for tree in plain_trees]
    return Translation(patterns, is_exact and plain_trees == trees)


def whole_match(pattern: str) -> str:
    """A regex with no anchors for the strings in which a translated pattern finds a match."""
    flags, branches = parse_pattern(pattern)
    return flags + _write_whole(branches)


@lru_cache(maxsize=256)
def can_all_match(patterns: tuple[str, ...]) -> bool:
    """Whether some string has a match of each translated pattern."""
    from llguidance import LLMatcher

    schema = {"type": "string", "allOf": [{"pattern": pattern} for pattern in patterns]}
    grammar = LLMatcher.grammar_from_json_schema(schema)
    return "Unsatisfiable" not in LLMatcher.validate_grammar(grammar)


def has_match(pattern: str, text: str) -> bool:
    """Searches with llguidance, since a user's pattern can take Python's `re` exponential time."""
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_regex(whole_match(pattern))
    matcher = LLMatcher(_bytes_tokenizer(), grammar, log_level=0)
    tokens = list(text.encode(errors="replace"))
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@cache
def _bytes_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


# Look-around


def _split_off_look_ahead(terms: list[Term]) -> tuple[list[Branches], bool]:
    """Returns the pattern without its leading look-aheads and then a tree for each, and whether none was lost."""
    leading = list(takewhile(lambda term: term.text in ("^", "(?=", "(?!") and not term.quantifier, terms))
    if not leading:
        return [[terms]], True

    rest = [Term("^"), *terms[len(leading) :]]
    trees = [[rest]]
    is_exact = True
    for term in leading:
        if term.text == "(?=":
            trees.append([[Term("^"), replace(term, text="(?:")]])
        elif term.text == "(?!" and term.branches:
            for branch in term.branches:
                opposite = _opposite(branch)
                if opposite is None:
                    is_exact = False
                else:
                    _, tree = parse_pattern(opposite)
                    trees.append(tree)
    return trees, is_exact


def _opposite(terms: list[Term]) -> str | None:
    """A pattern for the strings that do not start with a match of `terms`, if those have one of the usual shapes."""
    terms = [term for term in terms if term.text != "^"]
    is_whole = bool(terms) and terms[-1].text == "$"
    if is_whole:
        terms.pop()
    if len(terms) > MAX_DEPTH or not all(term.is_character for term in terms):
        return None

    shape = [".*" if str(term) == ".*" else term.quantifier for term in terms]
    if not any(shape):  # (?!abc) and (?!abc$)
        rest = r"[\s\S]" if is_whole else _NOTHING
        for term in reversed(terms):
            rest = f"(?:$|{_other_than(term.text)}|{term.text}{rest})"
        return f"^{rest}"

    last = terms[-1].text
    other = _other_than(last)
    if is_whole and shape == ["*"]:  # (?!a*$)
        return other
    if is_whole and shape == ["+"]:  # (?!a+$)
        return f"{other}|^$"
    if shape == [".*", ""]:  # (?!.*a$) and (?!.*a)
        return f"^$|{other}$" if is_whole else f"^{other}*$"

    is_doubled = shape == [".*", "{2}"] or (shape == [".*", "", ""] and terms[1] == terms[2])
    if is_doubled and not is_whole:  # (?!.*aa)
        return f"^(?:{last}?{other})*{last}?$"
    return None


def _other_than(character: str) -> str:
    """The complement of a character or a class."""
    if character.startswith("[^"):
        return f"[{character[2:]}"
    if character.startswith("["):
        return f"[^{character[1:]}"
    if character == ".":
        return r"\n"
    return f"[^{character}]"


def _without_look_around(branches: Branches) -> Branches:
    plain: Branches = []
    for terms in branches:
        kept = []
        for term in terms:
            if term.text in (*LOOK_AROUND, r"\b", r"\B"):
                continue
            if term.branches is not None:
                term = replace(term, branches=_without_look_around(term.branches))
            kept.append(term)
        plain.append(kept)
    return plain


# Anchors


def _write_with_anchors_at_edges(branches: Branches) -> str:
    """llguidance takes anchors only at the edges, so a pattern with one elsewhere is written to match whole strings."""
    for terms in branches:
        for index, term in enumerate(terms):
            is_at_start = term.text == "^" and index == 0
            is_at_end = term.text == "$" and index == len(terms) - 1
            if is_at_start or is_at_end:
                continue
            if _has_anchor(term, "^") or _has_anchor(term, "$"):
                return f"^(?:{_write_whole(branches)})$"
    return write_pattern(branches)


def _write_whole(branches: Branches) -> str:
    from_start = _pad(branches, "^", _ANYTHING)
    to_end = _pad(from_start, "$", _ANYTHING)
    return write_pattern(to_end)


def _pad(branches: Branches, anchor: _Anchor, filler: str) -> Branches:
    """Takes the anchors off one edge of each branch, and puts `filler` there if it has none.

    An anchor that is not at the edge is made to match nothing, so a few strings are lost, and none is gained.
    """
    direction = 1 if anchor == "^" else -1
    padded: Branches = []
    for terms in branches:
        for inward in _pad_branch(terms[::direction], anchor, filler):
            padded.append([term for term in inward[::direction] if term.text])
    return padded


def _pad_branch(terms: list[Term], anchor: _Anchor, filler: str) -> Branches:
    """Pads one branch, whose terms run inward from the anchor's edge. It may become two."""
    unanchored = list(dropwhile(lambda term: term.text == anchor, terms))
    if len(unanchored) < len(terms):
        filler = ""
    padding = Term(filler)
    edge = unanchored[0] if unanchored else Term("")
    rest = [_forbid(term, anchor) for term in unanchored[1:]]

    if edge.branches is None or not _has_anchor(edge, anchor) or edge.quantifier not in ("", "?", "+", "*"):
        return [[padding, _forbid(edge, anchor), *rest]]

    # The edge is a group with the anchor inside. Only its first repetition is at the edge.
    repetitions = [replace(edge, branches=_pad(edge.branches, anchor, filler), quantifier="")]
    if edge.quantifier in ("+", "*"):
        repetitions.append(replace(_forbid(edge, anchor), quantifier="*"))
    with_group = [*repetitions, *rest]
    if edge.quantifier in ("?", "*"):
        without_group = [padding, *rest]
        return [without_group, with_group]
    return [with_group]


def _has_anchor(term: Term, anchor: _Anchor) -> bool:
    return _forbid(term, anchor) != term


def _forbid(term: Term, anchor: _Anchor) -> Term:
    """Makes each such anchor in the term match nothing."""
    if term.branches is None:
        return replace(term, text=_NOTHING) if term.text == anchor else term
    branches = []
    for terms in term.branches:
        branches.append([_forbid(inner, anchor) for inner in terms])
    return replace(term, branches=branches)
