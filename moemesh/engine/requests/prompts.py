"""Turns what a caller passes as a prompt into checked token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moemesh import checks
from moemesh.errors import InputError, brief
from moemesh.text.length import too_long
from moemesh.text.processor import TextProcessor
from moemesh.text.tokenizer import Tokenizer
from moemesh.text.tokenizers.base import TokenizerBackend

type Prompt = str | Sequence[int] | np.ndarray
type Messages = Sequence[Mapping[str, Any]]


def as_list(value: Any) -> Any:
    """Arrays and tuples as lists; anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple | range) else value


def is_batch(prompts: Any) -> bool:
    """Whether a list holds prompts, and not token ids."""
    return isinstance(prompts, list) and bool(prompts) and isinstance(as_list(prompts[0]), str | list)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


@dataclass(frozen=True)
class PromptEncoder:
    processor: TextProcessor | None  # None for a checkpoint without a tokenizer
    vocab_size: int
    max_context: int

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.processor.tokenizer if self.processor else None

    @property
    def tokenizer_backend(self) -> TokenizerBackend | None:
        return self.processor.backend if self.processor else None

    def encode(self, prompt: Any, *, new_tokens: int = 1) -> list[int]:
        """A string or token ids, which must leave room for `new_tokens` more."""
        if isinstance(prompt, str):
            prompt = self.need_tokenizer("a text prompt").encode(prompt, token_limit=self.max_context) if prompt else []
        prompt = as_list(prompt)
        if not isinstance(prompt, list) or is_conversation(prompt):
            raise InputError(f"a prompt is a string or a list of token ids (messages go to chat), not {brief(prompt)}")
        if not prompt:
            raise InputError("the prompt is empty; it needs at least one token")
        if len(prompt) + new_tokens > self.max_context:
            raise too_long(f"{len(prompt)} tokens", self.max_context)
        if all(type(token) is int for token in prompt) and min(prompt) >= 0 and max(prompt) < self.vocab_size:
            return list(prompt)
        return [checks.integer("a token id", as_list(token), 0, self.vocab_size - 1) for token in prompt]

    def encode_chat(self, messages: Any, tools: Any, template_options: Mapping[str, Any]) -> list[int]:
        if not all(isinstance(name, str) for name in template_options):
            raise InputError(f"the names in template_options must be strings, not {brief(list(template_options))}")
        if taken := template_options.keys() & {"self", "messages", "tools", "token_limit"}:
            raise InputError(f"template_options cannot set {min(taken)!r}")
        tokenizer = self.need_tokenizer("chat")
        return self.encode(tokenizer.encode_chat(messages, tools, self.max_context, **template_options))

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        return self.need_processor(purpose).tokenizer

    def need_processor(self, purpose: str) -> TextProcessor:
        if self.processor is None:
            raise InputError(f"{purpose} needs a tokenizer, and this checkpoint has none; use token ids")
        return self.processor
