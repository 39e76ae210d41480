"""Turns what a caller passes as a prompt into checked token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moemesh import checks
from moemesh.errors import InputError, brief
from moemesh.text.tokenizer import Tokenizer

type Prompt = str | Sequence[int] | np.ndarray
type Messages = Sequence[Mapping[str, Any]]

# No vocabulary averages this many characters a token, so a longer text is refused before it is encoded.
MAX_CHARACTERS_PER_TOKEN = 256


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
    tokenizer: Tokenizer | None
    vocab_size: int
    max_context: int

    def encode(self, prompt: Any, *, new_tokens: int = 1) -> list[int]:
        """A string or token ids, which must leave room for `new_tokens` more."""
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            prompt = self.need_tokenizer("a text prompt").encode(prompt) if prompt else []
        prompt = as_list(prompt)
        if not isinstance(prompt, list) or is_conversation(prompt):
            raise InputError(f"a prompt is a string or a list of token ids (messages go to chat), not {brief(prompt)}")
        if not prompt:
            raise InputError("the prompt is empty; it needs at least one token")
        if len(prompt) + new_tokens > self.max_context:
            raise self._too_long(f"{len(prompt)} tokens")
        if all(type(token) is int for token in prompt) and min(prompt) >= 0 and max(prompt) < self.vocab_size:
            return list(prompt)
        return [checks.integer("a token id", as_list(token), 0, self.vocab_size - 1) for token in prompt]

    def encode_chat(self, messages: Any, tools: Any, template_options: Mapping[str, Any]) -> list[int]:
        if taken := template_options.keys() & {"self", "messages", "tools"}:
            raise InputError(f"template_options cannot set {min(taken)!r}")
        if is_conversation(messages):
            contents = (message.get("content") for message in messages if isinstance(message, Mapping))
            self._check_characters(sum(len(content) for content in contents if isinstance(content, str)))
        return self.encode(self.need_tokenizer("chat").encode_chat(messages, tools, **template_options))

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(f"{purpose} needs a tokenizer, and this checkpoint has none; use token ids")
        return self.tokenizer

    def _check_characters(self, count: int) -> None:
        if count > MAX_CHARACTERS_PER_TOKEN * self.max_context:
            raise self._too_long(f"{count} characters")

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"the prompt is too long: it has {size}, and the context holds {self.max_context} tokens, the reply "
            "included; shorten it, or load the model with a larger max_context"
        )
