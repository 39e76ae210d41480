"""Moonshot's tokenizer, built with tiktoken from `tiktoken.model`. The checkpoint's own code is never run."""

import base64
import binascii
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tiktoken

from moemesh.errors import CheckpointError, brief
from moemesh.files import read_text
from moemesh.text.tokenizer import Tokenizer
from moemesh.text.tokenizers.markers import unprotect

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


class KimiTokenizer(Tokenizer):
    def __init__(self, path: Path, settings: Mapping[str, Any], named_tokens: Mapping[str, str]) -> None:
        ranks = _read_ranks(path)
        declared = _declared_tokens(settings, len(ranks), path.with_name("tokenizer_config.json"))
        self.vocab_size = len(ranks) + RESERVED_TOKENS
        added = {n: declared.get(n, (f"<|reserved_token_{n}|>", True)) for n in range(len(ranks), self.vocab_size)}
        self._added_tokens = {text: token_id for token_id, (text, _) in added.items()}
        self._special_ids = frozenset(token_id for token_id, (_, is_special) in added.items() if is_special)
        self._bytes = [*sorted(ranks, key=ranks.__getitem__), *(text.encode() for text, _ in added.values())]
        self._marker = re.compile(f"({'|'.join(map(re.escape, sorted(self._added_tokens, key=len, reverse=True)))})")
        self._encoding = tiktoken.Encoding(
            "kimi", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=self._added_tokens
        )
        ends = {*END_TOKENS, named_tokens.get("eos_token")}
        self.eos_token_ids = tuple(token_id for text, token_id in self._added_tokens.items() if text in ends)

    def token_bytes(self, token_id: int, *, first: bool = False) -> bytes:
        return self._bytes[token_id] if token_id < self.vocab_size else b""

    def _encode_protected(self, text: str, add_special_tokens: bool) -> list[int]:
        token_ids = []
        for index, part in enumerate(self._marker.split(text)):
            if index % 2:
                token_ids.append(self._added_tokens[part])
            else:
                for piece in _pieces(unprotect(part)):
                    token_ids += self._encoding.encode_ordinary(piece)
        return token_ids

    def _make_grammar_tokenizer(self) -> Any:
        from llguidance.tiktoken import lltokenizer_from_encoding

        ends = [*self.eos_token_ids] or [self.vocab_size - 1]
        return lltokenizer_from_encoding(self._encoding, n_vocab=self.vocab_size, eos_token=ends)


def _pieces(text: str) -> Iterator[str]:
    for start in range(0, len(text), MAX_PIECE):
        piece = text[start : start + MAX_PIECE]
        cuts = [cut for run in _LONG_RUN.finditer(piece) for cut in range(run.start() + MAX_RUN, run.end(), MAX_RUN)]
        yield from (piece[first:stop] for first, stop in zip([0, *cuts], [*cuts, len(piece)], strict=True))


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Checked here, because tiktoken panics on a vocabulary that is not whole."""
    ranks = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except (ValueError, binascii.Error):
                raise CheckpointError(f"{path}, line {number}: {brief(line)} is not base64 and a rank") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise CheckpointError(f"{path} is damaged: it must rank distinct tokens from 0 on, every byte among them")
    return ranks


def _declared_tokens(settings: Mapping[str, Any], first: int, origin: Path) -> dict[int, tuple[str, bool]]:
    """The text of each added token, and whether it is special."""
    try:
        entries = {int(key): entry for key, entry in settings["added_tokens_decoder"].items()}
        declared = {key: (entry["content"], bool(entry.get("special", True))) for key, entry in entries.items()}
        if not all(isinstance(text, str) and text for text, _ in declared.values()):
            raise ValueError
    except (KeyError, TypeError, ValueError, AttributeError):
        raise CheckpointError(f"{origin} needs an added_tokens_decoder that names the special tokens") from None
    if outside := [key for key in declared if not first <= key < first + RESERVED_TOKENS]:
        raise CheckpointError(
            f"{origin} names token {outside[0]}, but tiktoken.model ends at {first - 1}; it may be truncated"
        )
    return declared
