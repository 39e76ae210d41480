"""The log-probabilities of `/v1/completions`, which say where each token lies in the text."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moemesh.engine.results import TokenLogprob
from moemesh.serve.http.encoding import array_of
from moemesh.serve.http.openai.shapes import LEAST_LOGPROB, token_text
from moemesh.serve.http.wire import Json
from moemesh.text.tokenizers.base import TokenizerBackend


class PlacedToken(NamedTuple):
    token_id: int
    score: TokenLogprob | None  # a prompt's first token has none
    offset: int  # of the character in which it begins
    opens_text: bool  # some vocabularies then drop its leading space


class TokenPlacer:
    """Decodes tokens as a reply's text is decoded. A special token has no text, and lies where the next begins."""

    def __init__(self, tokenizer: TokenizerBackend | None, start: int = 0, *, opens_text: bool = False) -> None:
        self._tokenizer = tokenizer
        self._length = start
        self._opens_text = opens_text
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def place(self, token_id: int, score: TokenLogprob | None) -> PlacedToken:
        if self._tokenizer is None or token_id in self._tokenizer.special_ids:
            return PlacedToken(token_id, score, self._length, False)
        opens_text = self._opens_text
        self._opens_text = False
        raw = self._tokenizer.token_bytes(token_id, first=opens_text)
        # Its first byte may end a character that earlier tokens began, or show that they began none.
        self._length += len(self._utf8.decode(raw[:1]))
        has_ended_character = bool(raw) and not self._utf8.buffer
        offset = self._length - has_ended_character
        self._length += len(self._utf8.decode(raw[1:]))
        return PlacedToken(token_id, score, offset, opens_text)


@dataclass(frozen=True)
class Echo:
    text: str = ""
    tokens: Sequence[PlacedToken] = ()


def echo_of(
    tokenizer: TokenizerBackend | None, prompt: object, token_ids: list[int], scores: list[TokenLogprob] | None
) -> Echo:
    """With scores, the text is what the tokens spell. That is the prompt, unless the tokenizer normalised it."""
    if scores is None and isinstance(prompt, str):
        return Echo(prompt)
    text = tokenizer.decode(token_ids) if tokenizer else ""
    if scores is None:
        return Echo(text)
    keeps_space = prompt == f" {text}" and _starts_with_a_dropped_space(tokenizer, token_ids)
    placer = TokenPlacer(tokenizer, opens_text=not keeps_space)
    tokens = [placer.place(token_id, score) for token_id, score in zip(token_ids, [None, *scores], strict=True)]
    return Echo(f" {text}" if keeps_space else text, tokens)


def text_logprobs(tokenizer: TokenizerBackend | None, *parts: Sequence[PlacedToken]) -> Json:
    def spelt(token: PlacedToken) -> str:
        return token_text(tokenizer, token.token_id, first=token.opens_text)

    def logprob(token: PlacedToken) -> float | None:
        return None if token.score is None else max(token.score.logprob, LEAST_LOGPROB)

    def alternatives(token: PlacedToken) -> Json | None:
        if token.score is None:
            return None
        by_text: Json = {}
        for token_id, value in [*token.score.top.items(), (token.token_id, token.score.logprob)]:
            # Of two tokens that are spelt alike, the likelier comes first.
            by_text.setdefault(token_text(tokenizer, token_id, first=token.opens_text), max(value, LEAST_LOGPROB))
        return by_text

    return {
        "tokens": array_of(spelt, *parts),
        "token_logprobs": array_of(logprob, *parts),
        "top_logprobs": array_of(alternatives, *parts),
        "text_offset": array_of(lambda token: token.offset, *parts),
    }


def _starts_with_a_dropped_space(tokenizer: TokenizerBackend | None, token_ids: list[int]) -> bool:
    if tokenizer is None:
        return False
    ordinary = [token_id for token_id in token_ids if token_id not in tokenizer.special_ids][:1]
    return any(tokenizer.token_bytes(one) == b" " + tokenizer.token_bytes(one, first=True) for one in ordinary)
