"""Guesses a sequence's next tokens, from the last place where its latest few occurred.

A step runs each guess as one more decode of the same sequence, and samples after it as usual. A guess is kept only if
it is the very token that was sampled before it, so guessing changes no output.
"""

from itertools import accumulate
from operator import mul

NGRAM = 3
LEAST_MATCH = 4  # tokens; in an MoE model a wrong guess is not free, since it brings in experts of its own

_LONG_MATCH = 24  # tokens; copies that are at least this long count as one kind
_MEMORY = 64  # tokens, for each length
_PRIOR_WEIGHT = 3


class CopyOdds:
    """How often a copy of each length has gone on, in all of an engine's requests.

    Every token shows that, whether or not it was guessed, so it costs no step to learn.
    """

    def __init__(self) -> None:
        self._rates = [length / (length + 1) for length in range(_LONG_MATCH + 1)]
        self._weights = [_PRIOR_WEIGHT] * len(self._rates)

    def record(self, length: int, goes_on: bool) -> None:
        length = min(length, _LONG_MATCH)
        self._weights[length] = min(self._weights[length] + 1, _MEMORY)
        self._rates[length] += (goes_on - self._rates[length]) / self._weights[length]

    def chances(self, length: int, count: int) -> list[float]:
        """For each of a copy's next tokens, the chance that the copy lasts through it."""
        rates = self._rates[length : length + count]
        rates += self._rates[-1:] * (count - len(rates))
        return list(accumulate(rates, mul))


class Drafter:
    """Guesses that a sequence goes on copying an earlier part of itself.

    Args:
        tokens: the sequence's own list, which grows.
        longest: the most tokens to guess at once.
        odds: where it notes how copies fare.
    """

    def __init__(self, tokens: list[int], longest: int, odds: CopyOdds) -> None:
        self._odds = odds
        self._tokens = tokens
        self._longest = longest
        # For each n-gram, the position after its latest occurrence.
        self._after = {tuple(tokens[end - NGRAM : end]): end for end in range(NGRAM, len(tokens) + 1)}
        self._source = 0  # the position from which the guesses are copied
        self._matched = 0  # how many tokens before that position are the same as the sequence's last

    def propose(self) -> list[int]:
        """Returns the guesses that follow a new token. The longer a copy has run, the further it guesses."""
        tokens = self._tokens
        ngram = tuple(tokens[-NGRAM:])
        goes_on = self._matched > 0 and tokens[self._source] == tokens[-1]
        if self._matched >= LEAST_MATCH:
            self._odds.record(self._matched, goes_on)
        if goes_on:
            self._source += 1
            self._matched += 1
        else:
            self._source = self._after.get(ngram, 0)
            self._matched = 0
            most = min(self._source, self._longest)
            while self._matched < most and tokens[self._source - self._matched - 1] == tokens[-self._matched - 1]:
                self._matched += 1
        self._after[ngram] = len(tokens)

        if self._matched < LEAST_MATCH:
            return []
        count = min(self._matched - 1, self._longest)
        return tokens[self._source : self._source + count]

    def chances(self, count: int) -> list[float]:
        """The chance that each of the latest `count` guesses is kept."""
        return self._odds.chances(self._matched, count)
