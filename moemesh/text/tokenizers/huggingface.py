"""Tokenizers in Hugging Face's `tokenizer.json` format."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from moemesh.errors import CheckpointError, InputError, one_line
from moemesh.files import read_text
from moemesh.text.tokenizer import Tokenizer
from moemesh.text.tokenizers.declared_tokens import DeclaredTokens
from moemesh.text.tokenizers.markers import BREAK, ESCAPE, LITERAL_ESCAPE

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies spell printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, path: Path, declared: DeclaredTokens) -> None:
        text = read_text(path)
        try:
            self._backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises no narrower type
            raise CheckpointError(f"{path} is not a tokenizer: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        _add_tokens(self._backend, declared)
        added = self._backend.get_added_tokens_decoder()
        self._added_tokens = {token.content: token_id for token_id, token in added.items()}
        self._special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.vocab_size = max(self._backend.get_vocab().values(), default=-1) + 1
        eos = self._backend.token_to_id(declared.named.get("eos_token", ""))
        self.eos_token_ids = () if eos is None else (eos,)
        decoder = self._backend.decoder.__getstate__() if self._backend.decoder else b""
        self._is_byte_level = b'"ByteLevel"' in decoder
        self._has_byte_tokens = b'"ByteFallback"' in decoder

    def token_bytes(self, token_id: int, *, first: bool = False) -> bytes:
        token = self._backend.id_to_token(token_id)
        if token is None:
            return b""
        if self._is_byte_level:
            is_literal = token in self._added_tokens or not _BYTE_OF.keys() >= set(token)
            return token.encode() if is_literal else bytes(map(_BYTE_OF.__getitem__, token))
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        decode = self._backend.decoder.decode if self._backend.decoder else " ".join
        return (decode([token]) if first else decode(["a", token])[1:]).encode()

    def _encode_protected(self, text: str, add_special_tokens: bool) -> list[int]:
        backend = self._unprotecting_backend if ESCAPE in text else self._backend
        try:
            # The batch call lets other threads run meanwhile, and skips the offsets.
            return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        except Exception as error:  # such as an unknown word, in a vocabulary with no token for that
            raise InputError(f"the tokenizer cannot encode this text: {error}") from None

    def _make_grammar_tokenizer(self) -> Any:
        import llguidance

        try:
            return llguidance.LLTokenizer(self._backend.to_str(), self.vocab_size, [*self.eos_token_ids] or None)
        except ValueError as error:
            raise InputError(f"structured output does not work with this tokenizer: {one_line(error)}") from None

    @cached_property
    def _unprotecting_backend(self) -> tokenizers.Tokenizer:
        """A copy that finds the markers first, and then removes the breaks as it normalises the rest."""
        description = json.loads(self._backend.to_str())
        for token in description["added_tokens"]:
            token["normalized"] = False
        steps = [
            {"type": "Replace", "pattern": {"String": old}, "content": new}
            for old, new in ((BREAK, ""), (LITERAL_ESCAPE, ESCAPE))
        ]
        own = [description["normalizer"]] if description["normalizer"] else []
        description["normalizer"] = {"type": "Sequence", "normalizers": steps + own}
        return tokenizers.Tokenizer.from_str(json.dumps(description))


def _add_tokens(backend: tokenizers.Tokenizer, declared: DeclaredTokens) -> None:
    """As in transformers, a new token takes the next free id, whichever id it is declared with."""
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    named = set(declared.named.values())
    changed = {}
    for token in declared.numbered:
        own = known.get(token.content)
        if token.content in named or (own is not None and own.special):
            token.special = True
        if own is None or own.__getstate__() != token.__getstate__():
            changed[token.content] = token
    for token in declared.special:
        if token.content not in known:
            changed.setdefault(token.content, token)
    backend.add_tokens(list(changed.values()))
