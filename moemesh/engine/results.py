"""The public types that the engine, and the gRPC client, return."""

from dataclasses import dataclass, field
from typing import Any, Literal

from moemesh.errors import brief
from moemesh.text.reply import ToolCall
from moemesh.type_aliases import JsonObject

type FinishReason = Literal["stop", "length", "tool_calls", "abort"]


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    """Log-probabilities under the model itself, unless the option `logprobs_mode` asked for others."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first
    rank: int | None = None  # 1 for the likeliest token. Only a prompt's tokens have one


@dataclass(frozen=True, kw_only=True)
class Completion:
    """All that one request generated."""

    text: str  # without the stop string or token
    token_ids: list[int]  # the new tokens, up to and including the one that ended it
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    prompt_tokens: int
    is_prompt_truncated: bool = False  # whether `truncation` or `truncate_prompt_tokens` left something out
    reasoning: str | None = None  # from `chat`, where the model's format sets it apart from the text
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop: str | int | None = None  # the stop string or end token that ended it
    reasoning_tokens: int = 0
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, those that the prefix cache had
    weight_version: int = 0  # how many updates the weights had had when it ran
    adapter_version: int | None = None  # how many times its adapter's name had been loaded; None without an adapter
    # With the option of this name: of each token of the prompt but the first. None if it was aborted before that.
    prompt_logprobs: list[TokenLogprob] | None = None
    # With `return_experts`, int32 [tokens, moe_layers, top_k]: of the prompt and all new tokens but the last.
    # LongCat's identities are numbered on from its experts.
    experts: Any = field(default=None, compare=False)  # a NumPy array, but `import moemesh` does not import NumPy

    def __repr__(self) -> str:
        has_content = self.text or self.tool_calls
        parts = [repr(self.text) if has_content else f"token_ids={brief(self.token_ids)}"]
        if self.reasoning:
            parts.append(f"reasoning={brief(self.reasoning)}")
        if self.tool_calls:
            parts.append(f"tool_calls={brief(self.tool_calls)}")
        if self.weight_version:
            parts.append(f"weight_version={self.weight_version}")
        if self.adapter_version is not None:
            parts.append(f"adapter_version={self.adapter_version}")
        if self.is_prompt_truncated:
            parts.append("is_prompt_truncated=True")
        parts.append(f"finish_reason={self.finish_reason!r}")
        parts.append(f"prompt_tokens={self.prompt_tokens}")
        parts.append(f"completion_tokens={self.completion_tokens}")
        return f"Completion({', '.join(parts)})"

    @property
    def message(self) -> JsonObject:
        """The reply as a message in OpenAI's shape, to add to the conversation."""
        only_calls = self.tool_calls and not self.text
        message: JsonObject = {"role": "assistant", "content": None if only_calls else self.text}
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


def text_delta(index: int, text: str, token: int) -> Delta:
    """The `Delta` of a token that only adds text. It spares each token the dict that a call with keywords builds."""
    delta = object.__new__(Delta)
    delta.index = index
    delta.text = text
    delta.token_ids = [token]
    delta.logprobs = None
    delta.reasoning = ""
    delta.tool_calls = []
    delta.completion = None
    return delta


@dataclass(frozen=True, kw_only=True)
class Rebalance:
    """What a rebalance did. The utilisations are those of the load that it was planned for."""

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
    free_pages: int  # the pages that no request uses
    cached_pages: int  # of those, the ones that still hold a prefix
    total_window_pages: int = 0  # the windowed layers have a pool of their own
    free_window_pages: int = 0
    total_host_pages: int = 0  # the room that `host_cache_tokens` gives
    cached_host_pages: int = 0  # of those, the ones that hold a prefix
    running: int
    waiting: int
    preemptions: int
    steps: int
    prompt_tokens: int
    cached_tokens: int  # of those, the ones found in the prefix cache
    host_cached_tokens: int = 0  # of those, the ones that came back from host memory
    generated_tokens: int
    drafted_tokens: int  # guesses of `speculate`
    accepted_tokens: int  # of those, the right ones
    draft_depth: int = 0  # the most guesses of a sequence, as last chosen
    busy_seconds: float  # spent with requests in hand, compiling excluded
    is_paused: bool
    is_sleeping: bool = False
    are_weights_offloaded: bool = False  # to the host, by a sleep
    weight_version: int
    utilization: dict[int, float]  # mean over largest device load, in the last 10, 100 and 1,000 steps
    rebalances: int
    moved_slots: int
    rebalance_error: str | None  # why the latest attempt failed, if it did

    @property
    def cache_usage(self) -> float:
        """The share of the pages that requests use: of the full pages or of the window pages, whichever is larger."""
        full_share = (self.total_pages - self.free_pages) / self.total_pages
        window_share = (self.total_window_pages - self.free_window_pages) / max(self.total_window_pages, 1)
        return max(full_share, window_share)

    @property
    def tokens_per_second(self) -> float:
        """The rate of generation while the engine was busy."""
        if not self.busy_seconds:
            return 0.0
        return self.generated_tokens / self.busy_seconds
