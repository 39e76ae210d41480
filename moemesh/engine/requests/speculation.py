"""Guesses a sequence's next tokens, from the last place where its latest few occurred.

A step runs each guess as one more decode of the same sequence, and samples after it as usual. A guess is kept only if
it is the very token that was sampled before it, so guessing changes no output.
"""

NGRAM = 3
LEAST_MATCH = 4  # tokens; in an MoE model a wrong guess is not free, since it brings in experts of its own


class Drafter:
    """Guesses that a sequence goes on copying an earlier part of itself.

    Args:
        tokens: the sequence's own list, which grows.
        longest: the most tokens to guess at once.
    """

    def __init__(self, tokens: list[int], longest: int) -> None:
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
        if self._matched and tokens[self._source] == tokens[-1]:  # the copy goes on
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
