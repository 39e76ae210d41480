"""Keeps a user's text from becoming a control token.

A chat template joins its own markers and the user's text into one string. Before that, each marker that the
user's text spells is broken by an invisible pair of characters. The tokenizer finds the markers that are
still whole, and only then removes the breaks.
"""

import re
from collections.abc import Iterable

# Unicode reserves these noncharacters for a program's internal use. A user's own ESCAPE is escaped in turn.
ESCAPE = "\ufdd0"
BREAK = ESCAPE + "\ufdd1"
LITERAL_ESCAPE = ESCAPE + "\ufdd2"


class MarkerGuard:
    def __init__(self, markers: Iterable[str]) -> None:
        markers = sorted(marker for marker in markers if len(marker) > 1)
        self._starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._longest = max(map(len, markers), default=0)
        # A lookahead matches overlapping markers too.
        self._before_marker = re.compile(f"(?=(?:{'|'.join(map(re.escape, markers)) or '(?!)'}))(.)", re.DOTALL)

    def protect(self, text: str) -> str:
        text = self._before_marker.sub(rf"\1{BREAK}", text.replace(ESCAPE, LITERAL_ESCAPE))
        # What follows in the prompt could complete a marker that this text only begins.
        end = len(text.rstrip())
        for start in reversed(range(max(end - self._longest, 0), end)):
            if text[start:end] in self._starts:
                return text[:end] + BREAK + text[end:]
        return text


def unprotect(text: str) -> str:
    return text.replace(BREAK, "").replace(LITERAL_ESCAPE, ESCAPE)
