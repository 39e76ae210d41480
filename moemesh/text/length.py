"""Refuses a prompt that cannot fit the context, before the work and memory of tokenising it are spent."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from moemesh.errors import InputError
from moemesh.text.reply import ToolCall

# Real text averages 2 to 6 characters a token. Input beyond both of these is refused by its size alone.
MAX_CHARACTERS_PER_TOKEN = 32
ALWAYS_READ_CHARACTERS = 2**20
# Templates leave out earlier reasoning, so a conversation that fits may have much more of it.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_REASONING_DISCOUNT = 8
_MAX_GROWTH = 4  # from the largest input to what a template makes of it

_SLICE_CHARACTERS = 2**15  # tokenisers take some hundred bytes of memory for each
_TOKENS_PER_CUT = 128  # more than cutting a text in two can add
_USUAL_BYTES_PER_TOKEN = 5


def too_long(size: str, token_limit: int) -> InputError:
    return InputError(
        f"the prompt is too long: it has {size}, and the context holds {token_limit} tokens, the reply "
        "included; shorten it, or load the model with a larger max_context"
    )


def check_characters(value: Any, token_limit: int) -> None:
    """Weighs every string, key and number in `value`, which is not yet known to be JSON. Stops at the limit."""
    limit = _character_limit(token_limit)
    size = 0
    pending = [value]
    while pending and size <= limit:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() // 4
        elif isinstance(item, list | tuple | Mapping):
            size += 2 * len(item) + 2  # its punctuation in JSON
            if size <= limit:
                size += _open(item, pending)
        elif isinstance(item, ToolCall):
            pending.append(vars(item))
        elif hasattr(item, "model_dump") and not isinstance(item, type):  # as the openai client returns messages
            pending.append(item.model_dump())
    if size > limit:
        raise too_long(f"{size} characters" if isinstance(value, str) else f"over {limit} characters", token_limit)


def join_within(pieces: Iterable[str], token_limit: int | None) -> str:
    """For what a template writes, which can be far more than it is given: some repeat the tools at many turns."""
    if token_limit is None:
        return "".join(pieces)
    limit = _MAX_GROWTH * _character_limit(token_limit)
    kept = []
    size = 0
    for piece in pieces:
        kept.append(piece)
        size += len(piece)
        if size > limit:
            raise too_long(f"over {limit} characters", token_limit)
    return "".join(kept)


def _character_limit(token_limit: int) -> int:
    return max(MAX_CHARACTERS_PER_TOKEN * token_limit, ALWAYS_READ_CHARACTERS)


def _open(container: Any, pending: list[Any]) -> int:
    """Adds what it holds to `pending`, except for reasoning, whose weight it returns."""
    if not isinstance(container, Mapping):
        pending += container
        return 0
    weight = 0
    for key, item in container.items():
        if key in _REASONING_KEYS and isinstance(item, str) and container.get("role") == "assistant":
            weight += len(item) // _REASONING_DISCOUNT
        else:
            pending += key, item
    return weight


def check_tokens(text: str, count_tokens: Callable[[str], int], token_limit: int) -> None:
    """Counts a suspiciously long text a slice at a time, and stops once it is sure not to fit."""
    usual_bytes = max(_USUAL_BYTES_PER_TOKEN * token_limit, _SLICE_CHARACTERS)
    if len(text) <= usual_bytes and len(text.encode()) <= usual_bytes:
        return
    at_least = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        at_least += count_tokens(text[start : start + _SLICE_CHARACTERS]) - _TOKENS_PER_CUT
        if at_least > token_limit:
            raise too_long(f"at least {at_least} tokens", token_limit)
