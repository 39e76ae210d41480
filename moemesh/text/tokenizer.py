"""The interface that the engine has to any tokenizer."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from moemesh import checks
from moemesh.errors import InputError, brief
from moemesh.text.length import check_characters, check_tokens, too_long
from moemesh.text.reply import Piece
from moemesh.text.tokenizers.markers import MarkerGuard

logger = logging.getLogger(__name__)

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # of reasoning, as OpenAI names them
_LOOKS_LIKE_MARKER = re.compile(r"<.+>|\[.+\]", re.DOTALL)


class ChatFormat(ABC):
    @abstractmethod
    def encode(
        self, tokenizer: "Tokenizer", messages: Any, tools: Any, options: Mapping[str, Any], token_limit: int | None
    ) -> list[int]: ...

    def options_for(self, effort: str | None, must_call: bool, schema: Any) -> dict[str, Any]:
        """The template options that tell the model what a request wants."""
        thinks = effort != "none"
        return {"enable_thinking": thinks, "thinking": thinks, "reasoning_effort": effort} if effort else {}


class Tokenizer(ABC):
    """Converts between text and token ids."""

    vocab_size: int
    eos_token_ids: tuple[int, ...]
    _added_tokens: Mapping[str, int]  # those that are matched whole, before any other
    _special_ids: frozenset[int]  # of the added tokens that have no text in a reply
    _chat_format: ChatFormat | None = None
    tool_format: str  # how the model writes calls to tools
    _format_doubt: str | None = None  # why `tool_format` is only a guess, until that has been reported

    def encode(
        self, text: str, *, markers: bool = False, add_special_tokens: bool = True, token_limit: int | None = None
    ) -> list[int]:
        """The tokens of a text.

        Args:
            markers: whether the spelling of a control token, such as `<|end_of_text|>`, becomes that token.
                Leave it off for text that you did not write.
            add_special_tokens: whether to add what the model expects around a prompt, such as a BOS token.
            token_limit: a text with more tokens is refused, at little cost however long it is.
        """
        if token_limit is not None:
            check_characters(text, checks.integer("token_limit", token_limit, 0))
        check_text("the text", text)
        guard = self._no_guard if markers else self._guard
        return self._encode_within(guard.protect(text), add_special_tokens, token_limit)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        token_limit: int | None = None,
        **template_options: Any,
    ) -> list[int]:
        """The prompt for the assistant's next turn. Text in the messages never becomes a control token.

        All that the messages and tools say is in it, except for reasoning that the model's format leaves out, or else
        they are refused. `token_limit` is as in `encode`.
        """
        chat_format = self._need_chat_format()
        if token_limit is not None:
            check_characters([messages, tools, template_options], checks.integer("token_limit", token_limit, 0))
            if isinstance(messages, Sequence) and not isinstance(messages, str) and len(messages) > token_limit:
                raise too_long(f"{len(messages)} messages", token_limit)
        return chat_format.encode(self, messages, tools, template_options, token_limit)

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        pieces: list[bytes] = []
        for token_id in token_ids:
            token = checks.integer("a token id", token_id, 0)
            if not (skip_special_tokens and token in self._special_ids):
                pieces.append(self.token_bytes(token, first=not pieces))
        return b"".join(pieces).decode(errors="replace")

    def _encode_within(self, text: str, add_special_tokens: bool, token_limit: int | None) -> list[int]:
        """`_encode_protected`, for a text that must have `token_limit` tokens at most."""
        if token_limit is None:
            return self._encode_protected(text, add_special_tokens)
        check_tokens(text, lambda part: len(self._encode_protected(part, False)), token_limit)
        token_ids = self._encode_protected(text, add_special_tokens)
        if len(token_ids) > token_limit:
            raise too_long(f"{len(token_ids)} tokens", token_limit)
        return token_ids

    def _need_chat_format(self) -> ChatFormat:
        if self._chat_format is None:
            raise InputError("this model has no chat template; give it a plain prompt (--raw) instead")
        return self._chat_format

    def _report_guessed_format(self) -> None:
        doubt = self._format_doubt
        self._format_doubt = None
        if doubt:
            logger.warning("Guessing tool_format=%r (--tool-format sets it), because %s.", self.tool_format, doubt)

    def _tokens_among(self, markers: Collection[str]) -> dict[str, int]:
        return {marker: self._added_tokens[marker] for marker in markers if marker in self._added_tokens}

    @abstractmethod
    def token_bytes(self, token_id: int, *, first: bool = False) -> bytes:
        """What a token adds to a text, which may be part of a character. Some drop a space when `first`."""

    @abstractmethod
    def _encode_protected(self, text: str, add_special_tokens: bool) -> list[int]:
        """Encodes text in which a `MarkerGuard` has broken the markers that must stay text."""

    @abstractmethod
    def _make_grammar_tokenizer(self) -> Any: ...

    @cached_property
    def _for_grammars(self) -> Any:
        """The same vocabulary as llguidance's tokenizer, which takes about a second to make."""
        return self._make_grammar_tokenizer()

    @cached_property
    def _plain_pieces(self) -> Mapping[int, Piece | None]:
        return _PlainPieces(self)

    @cached_property
    def _guard(self) -> MarkerGuard:
        """Guards special tokens, and added ones such as `<tool_call>`. Some vocabularies add plain words too."""
        return MarkerGuard(
            text
            for text, token_id in self._added_tokens.items()
            if token_id in self._special_ids or _LOOKS_LIKE_MARKER.fullmatch(text)
        )

    @cached_property
    def _reply_guard(self) -> MarkerGuard:
        """For the model's earlier replies, whose text holds `<think>` and the like as the tokens they were."""
        return MarkerGuard(text for text, token_id in self._added_tokens.items() if token_id in self._special_ids)

    @cached_property
    def _no_guard(self) -> MarkerGuard:
        return MarkerGuard([])


class _PlainPieces(dict[int, Piece | None]):
    """Each token's text, found when first needed. None for an added token, or one that is not whole characters."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(dict.fromkeys(tokenizer._added_tokens.values()))
        self._token_bytes = tokenizer.token_bytes

    def __missing__(self, token_id: int) -> Piece | None:
        try:
            self[token_id] = Piece(self._token_bytes(token_id).decode())
        except UnicodeDecodeError:
            self[token_id] = None
        return self[token_id]


def check_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} must be a string, not {brief(text)}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode: it has a lone surrogate at {error.start}") from None
    return text
