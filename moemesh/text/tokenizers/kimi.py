"""Moonshot's tokenizer, built with tiktoken from `tiktoken.model`. The checkpoint's own code is never run."""

import base64
import binascii
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import tiktoken

from moemesh.errors import CheckpointError, brief
from moemesh.files import read_text
from moemesh.text.tokenizers.base import TokenizerBackend
from moemesh.text.tokenizers.markers import unprotect
from moemesh.type_aliases import JsonObject

if TYPE_CHECKING:
    from llguidance import LLTokenizer

RESERVED_TOKENS = 256  # the ids that follow the vocabulary
END_TOKENS = ("[EOS]", "<|im_end|>", "<|end_of_msg|>")  # configs name one, but a turn may end with either kind
# Moonshot cuts text at these lengths, which changes the tokens there and keeps encoding linear in time.
MAX_PIECE = 400_000
MAX_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{MAX_RUN + 1},}}|(?<!\S)\S{{{MAX_RUN + 1},}}")

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
SPLIT_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


class _AddedToken(NamedTuple):
    text: str
    is_special: bool


class KimiBackend(TokenizerBackend):
    """Encodes with tiktoken. `config` is the content of `tokenizer_config.json`."""

    def __init__(self, path: Path, config: JsonObject, named_tokens: Mapping[str, str]) -> None:
        ranks = _read_ranks(path)
        added = _read_added_tokens(config, len(ranks), path.with_name("tokenizer_config.json"))

        self.vocab_size = len(ranks) + RESERVED_TOKENS
        self.added_tokens = {token.text: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.is_special)
        ends = {*END_TOKENS, named_tokens.get("eos_token")}
        self.eos_token_ids = tuple(token_id for text, token_id in self.added_tokens.items() if text in ends)

        self._bytes = sorted(ranks, key=ranks.__getitem__)  # by token id
        self._bytes += [token.text.encode() for token in added.values()]
        longest_first = sorted(self.added_tokens, key=len, reverse=True)
        any_marker = "|".join(map(re.escape, longest_first))
        self._marker = re.compile(f"({any_marker})")
        self._encoding = tiktoken.Encoding(
            "kimi", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=self.added_tokens
        )

    def token_bytes(self, token_id: int, *, first: bool = False) -> bytes:
        return self._bytes[token_id] if token_id < self.vocab_size else b""

    def _encode(self, protected: str, add_special_tokens: bool) -> list[int]:
        token_ids = []
        for index, part in enumerate(self._marker.split(protected)):
            is_marker = index % 2 == 1
            if is_marker:
                token_ids.append(self.added_tokens[part])
                continue
            for piece in _pieces(unprotect(part)):
                token_ids += self._encoding.encode_ordinary(piece)
        return token_ids

    def _make_grammar_tokenizer(self) -> "LLTokenizer":
        from llguidance.tiktoken import lltokenizer_from_encoding

        end_tokens = list(self.eos_token_ids) if self.eos_token_ids else [self.vocab_size - 1]
        return lltokenizer_from_encoding(self._encoding, n_vocab=self.vocab_size, eos_token=end_tokens)


def _pieces(text: str) -> Iterator[str]:
    """Cuts a text where Moonshot does: after each `MAX_PIECE` characters, and inside each run over `MAX_RUN`."""
    for start in range(0, len(text), MAX_PIECE):
        piece = text[start : start + MAX_PIECE]
        cuts = [0]
        for run in _LONG_RUN.finditer(piece):
            cuts += range(run.start() + MAX_RUN, run.end(), MAX_RUN)
        cuts.append(len(piece))
        for begin, end in pairwise(cuts):
            yield piece[begin:end]


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Reads each token's id. The file is checked here, because tiktoken panics on a vocabulary that is not whole."""
    ranks = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except (ValueError, binascii.Error):
            raise CheckpointError(f"{path}, line {number}: {brief(line)} is not base64 and a rank") from None

    has_every_rank = sorted(ranks.values()) == list(range(len(ranks)))
    has_every_byte = all(bytes([byte]) in ranks for byte in range(256))
    if not (has_every_rank and has_every_byte):
        raise CheckpointError(f"{path} is damaged: it must rank distinct tokens from 0 on, every byte among them")
    return ranks


def _read_added_tokens(config: JsonObject, first_id: int, origin: Path) -> dict[int, _AddedToken]:
    """The token for each reserved id. One that the config does not name gets a placeholder."""
    try:
        declared = _read_declared_tokens(config)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise CheckpointError(f"{origin} needs an added_tokens_decoder that names the special tokens") from None

    reserved_ids = range(first_id, first_id + RESERVED_TOKENS)
    for token_id in declared:
        if token_id not in reserved_ids:
            raise CheckpointError(
                f"{origin} names token {token_id}, but tiktoken.model ends at {first_id - 1}; it may be truncated"
            )

    placeholders = {token_id: _AddedToken(f"<|reserved_token_{token_id}|>", True) for token_id in reserved_ids}
    return placeholders | declared


def _read_declared_tokens(config: JsonObject) -> dict[int, _AddedToken]:
    entries = {int(key): entry for key, entry in config["added_tokens_decoder"].items()}
    declared = {}
    for token_id, entry in entries.items():
        text = entry["content"]
        if not isinstance(text, str) or not text:
            raise ValueError
        declared[token_id] = _AddedToken(text, bool(entry.get("special", True)))
    return declared
