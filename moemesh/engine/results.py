"""What the engine returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

from moemesh.errors import brief
from moemesh.text.reply import ToolCall

type FinishReason = Literal["stop", "length", "tool_calls", "abort"]


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    """Log-probabilities under the model itself, before any bias, penalty, temperature or filter."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str  # without the stop string or token
    token_ids: list[int]  # the new tokens, up to and including the one that ended it
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    prompt_tokens: int
    reasoning: str | None = None  # from `chat`, where the model's format sets it apart from the text
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop: str | int | None = None  # the stop string or end token that ended it
    reasoning_tokens: int = 0
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which did not have to run
    weight_version: int = 0  # the updates that the engine had taken
    # With `return_experts`, int32 [tokens, moe_layers, top_k]: of the prompt and all new tokens but the last.
    experts: Any = field(default=None, compare=False)

    def __repr__(self) -> str:
        parts = {name: getattr(self, name) for name in ("reasoning", "tool_calls", "weight_version")}
        shown = "".join(f", {name}={brief(value)}" for name, value in parts.items() if value)
        content = repr(self.text) if self.text or self.tool_calls else f"token_ids={brief(self.token_ids)}"
        counts = f"prompt_tokens={self.prompt_tokens}, completion_tokens={self.completion_tokens}"
        return f"Completion({content}{shown}, finish_reason={self.finish_reason!r}, {counts})"

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message in OpenAI's shape, to add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text or (None if self.tool_calls else "")}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message

    @property
    def completion_tokens(self) -> int:
        return len(self.token_ids)


@dataclass(slots=True, kw_only=True)  # not frozen, which would triple the cost of making one
class Delta:
    """A streamed piece of completion number `index`. Its last piece also carries the whole."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    completion: Completion | None = None

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completion.finish_reason if self.completion else None


@dataclass(frozen=True, kw_only=True)
class Rebalance:
    """The utilisations are those of the load that it was planned for."""

    moved_slots: int
    utilization_before: float
    utilization_after: float


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals since the engine was loaded, and the state of its queue and cache."""

    compilations: int  # programs compiled, or fetched from the persistent cache
    kernels: dict[str, str]  # the versions of each operation that have run, joined by "+"; or "unused"
    expert_bytes_read: list[int]  # from the checkpoint, for each device
    page_size: int
    total_pages: int
    free_pages: int  # that no request uses
    cached_pages: int  # of those, the ones that still hold a prefix
    running: int
    waiting: int
    preemptions: int
    steps: int
    prompt_tokens: int
    cached_tokens: int  # of those, the ones found in the prefix cache
    generated_tokens: int
    drafted_tokens: int  # guesses of `speculate`
    accepted_tokens: int  # of those, the right ones
    busy_seconds: float  # spent with requests in hand, compiling excluded
    is_paused: bool
    weight_version: int
    utilization: dict[int, float]  # mean over largest device load, in the last 10, 100 and 1,000 steps
    rebalances: int
    moved_slots: int
    rebalance_error: str | None  # of the latest attempt

    @property
    def tokens_per_second(self) -> float:
        return self.generated_tokens / self.busy_seconds if self.busy_seconds else 0.0
