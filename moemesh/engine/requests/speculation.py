"""Guesses a sequence's next tokens, from the last place where its latest few occurred.

A step runs each guess as one more decode of the same sequence, and samples after it as usual. A guess is kept only if
it is the very token that was sampled before it, so guessing changes no output.
"""

NGRAM = 3
LEAST_MATCH = 4  # tokens; in an MoE model a wrong guess is not free, since it brings in experts of its own


class Drafter:
    def __init__(self, tokens: list[int], longest: int) -> None:
        """`tokens` is the sequence's own list, which grows."""
        self._tokens = tokens
        self._longest = longest
        self._after = {tuple(tokens[end - NGRAM : end]): end for end in range(NGRAM, len(tokens) + 1)}
        self._source = self._matched = 0  # the text before `_source` ends as the sequence does, for this many tokens

    def propose(self) -> list[int]:
        """Call it after each new token. The longer a copy has run, the further it guesses."""
        tokens = self._tokens
        ngram = tuple(self._tokens[-NGRAM:])
        if self._matched and tokens[self._source] == tokens[-1]:
            self._source, self._matched = self._source + 1, self._matched + 1
        else:
            self._source = self._after.get(ngram, 0)
            self._matched = 0
            while (
                self._matched < min(self._source, self._longest)
                and tokens[self._source - self._matched - 1] == tokens[-self._matched - 1]
            ):
                self._matched += 1
        self._after[ngram] = len(tokens)
        count = min(self._matched - 1, self._longest) if self._matched >= LEAST_MATCH else 0
        return tokens[self._source : self._source + count]
