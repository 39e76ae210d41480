"""Every metric of `/metrics`. Each has its names in one string: ours, and those that vLLM and SGLang give it."""

import itertools
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from prometheus_client import Counter, Histogram, Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from moemesh.engine.views import Glance
from moemesh.serve.sglang_terms import accept_length

type Labelled = list[tuple[dict[str, str], float]]

# From a millisecond to 750 seconds, with five in each power of ten.
_SECONDS = [round(digit * 10.0**power, 4) for power, digit in itertools.product(range(-3, 3), (1, 2, 3, 5, 7.5))]
_TOKENS = [digit * 10**power for power, digit in itertools.product(range(7), (1, 2, 5))]
_USUAL_RANK = 16  # of an adapter, for as long as none is loaded

ERROR_KINDS = {
    400: "invalid_request",  # which any status without a kind of its own is too
    401: "unauthenticated",
    403: "forbidden",
    404: "not_found",
    413: "too_large",
    429: "queue_full",
    500: "internal",
    503: "unavailable",
}
# The reasons for which a sequence may end, but for "error", and vLLM's word for each.
VLLM_REASONS = {"stop": "stop", "tool_calls": "stop", "length": "length", "abort": "abort", "cancelled": "abort"}


class WeightedHistogram(Collector):
    """The library's takes one observation at a time, which is too slow for each token of a long completion."""

    def __init__(self, meaning: str, bounds: Sequence[float]) -> None:
        self._meaning = meaning
        self._bounds = [*bounds, float("inf")]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float, times: int) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def collect(self) -> Iterator[Metric]:
        buckets = zip(map(floatToGoString, self._bounds), itertools.accumulate(self._counts.copy()), strict=True)
        yield HistogramMetricFamily("unnamed", self._meaning, list(buckets), self._sum)


class Counts:
    """What the server itself has seen."""

    def __init__(self) -> None:
        self.by_names: dict[str, Collector] = {}

        self.calls = self._counter("moemesh_requests_total", "Calls answered", "route", "status")
        self.errors = self._counter("moemesh_errors_total", "Calls that ended in an error", "kind")
        self.finished = self._counter("moemesh_finished_total", "Sequences that ended", "reason")
        self.successes = self._counter("vllm:request_success_total", "Sequences that did not fail", "finished_reason")
        self.answered = self._counter("sglang:num_requests_total", "Sequences that were answered")
        # Each starts at 0, or a rate would miss its first event.
        for kind in ERROR_KINDS.values():
            self.errors.labels(kind)
        for reason in [*VLLM_REASONS, "error"]:
            self.finished.labels(reason)
        for reason in VLLM_REASONS.values():
            self.successes.labels(reason)

        self.first_token = self._histogram(
            "moemesh_time_to_first_token_seconds vllm:time_to_first_token_seconds sglang:time_to_first_token_seconds",
            "Time from a request's arrival to its first token",
        )
        self.pace = self._histogram(
            "moemesh_time_per_token_seconds vllm:request_time_per_output_token_seconds",
            "A completion's mean time for each token after the first",
        )
        self.between_tokens = self._named(
            "vllm:time_per_output_token_seconds vllm:inter_token_latency_seconds sglang:inter_token_latency_seconds",
            WeightedHistogram("Each token after a completion's first, at that completion's mean time", _SECONDS),
        )
        self.latency = self._histogram(
            "vllm:e2e_request_latency_seconds sglang:e2e_request_latency_seconds",
            "Time from a request's arrival to its last token",
        )
        self.prompt_tokens = self._histogram(
            "vllm:request_prompt_tokens sglang:prompt_tokens_histogram", "A prompt's tokens", _TOKENS
        )
        self.computed_tokens = self._histogram(
            "vllm:request_prefill_kv_computed_tokens", "A prompt's uncached tokens", _TOKENS
        )
        self.generated_tokens = self._histogram(
            "vllm:request_generation_tokens sglang:generation_tokens_histogram", "A completion's tokens", _TOKENS
        )

    def _counter(self, names: str, meaning: str, *labels: str) -> Counter:
        return self._named(names, Counter("unnamed", meaning, labels, registry=None))

    def _histogram(self, names: str, meaning: str, bounds: Sequence[float] = _SECONDS) -> Histogram:
        return self._named(names, Histogram("unnamed", meaning, buckets=bounds, registry=None))

    def _named[C: Collector](self, names: str, collector: C) -> C:
        self.by_names[names] = collector
        return collector


class EngineState(NamedTuple):
    glance: Glance
    arriving_adapters: list[str]


class Row(NamedTuple):
    """One of the engine's metrics."""

    names: str
    meaning: str
    read: Callable[[EngineState], float | Labelled]

    @property
    def is_counter(self) -> bool:
        return self.names.endswith("_total")


def _cache_config(state: EngineState) -> Labelled:
    stats = state.glance.stats
    return [({"block_size": str(stats.page_size), "num_gpu_blocks": str(stats.total_pages)}, 1)]


def _adapters(state: EngineState) -> Labelled:
    """Adapters share a sum of ranks and not a number of places, so `max_lora` takes further ones to be as large."""
    ranks = state.glance.adapter_ranks
    room = state.glance.lora_rank
    next_rank = max(ranks.values(), default=min(room, _USUAL_RANK))
    further = (room - sum(ranks.values())) // max(next_rank, 1)
    labels = {
        "max_lora": str(len(ranks) + further),
        "running_lora_adapters": ",".join(sorted(ranks)),
        "waiting_lora_adapters": ",".join(sorted(set(state.arriving_adapters) - set(ranks))),
    }
    return [(labels, time.time())]


def _stat(field: str, names: str, meaning: str) -> Row:
    return Row(names, meaning, attrgetter(f"glance.stats.{field}"))


ENGINE_ROWS: list[Row] = [
    _stat("running", "moemesh_running vllm:num_requests_running sglang:num_running_reqs", "Sequences that are running"),
    _stat("waiting", "moemesh_waiting vllm:num_requests_waiting sglang:num_queue_reqs", "Sequences in the queue"),
    _stat(
        "cache_usage",
        "moemesh_cache_usage_ratio vllm:kv_cache_usage_perc vllm:gpu_cache_usage_perc sglang:token_usage",
        "The share of the pages in use, in the fuller pool",
    ),
    _stat("total_pages", "moemesh_total_pages", "Pages of the cache"),
    _stat("free_pages", "moemesh_free_pages", "Pages that no request uses"),
    _stat("cached_pages", "moemesh_cached_pages", "Free pages that still hold a prefix"),
    _stat("total_window_pages", "moemesh_total_window_pages", "Pages of the windowed layers' cache"),
    _stat("free_window_pages", "moemesh_free_window_pages", "Window pages that no request uses"),
    _stat("total_host_pages", "moemesh_total_host_pages", "Pages of the cache in host memory"),
    _stat("cached_host_pages", "moemesh_cached_host_pages", "Pages in host memory that hold a prefix"),
    Row("vllm:cache_config_info", "The size of a page, and their number", _cache_config),
    Row(
        "sglang:max_total_num_tokens",
        "Tokens that the cache holds",
        lambda state: state.glance.stats.total_pages * state.glance.stats.page_size,
    ),
    Row("vllm:lora_requests_info", "The adapters that are loaded or loading, and the time", _adapters),
    _stat("is_paused", "moemesh_is_paused", "Whether generation is paused"),
    _stat("is_sleeping", "moemesh_is_sleeping", "Whether the cache or the weights sleep"),
    _stat("are_weights_offloaded", "moemesh_are_weights_offloaded", "Whether the weights are on the host"),
    _stat("weight_version", "moemesh_weight_version", "Updates that the weights have had"),
    _stat(
        "prompt_tokens",
        "moemesh_prompt_tokens_total vllm:prompt_tokens_total vllm:prefix_cache_queries_total "
        "sglang:prompt_tokens_total",
        "Tokens in the prompts of the sequences that have started",
    ),
    _stat(
        "cached_tokens",
        "moemesh_cached_tokens_total vllm:prefix_cache_hits_total sglang:cached_tokens_total",
        "Tokens of prompts that the prefix cache had",
    ),
    _stat("host_cached_tokens", "moemesh_host_cached_tokens_total", "Cached tokens that came back from host memory"),
    _stat(
        "drafted_tokens",
        "moemesh_drafted_tokens_total vllm:spec_decode_num_draft_tokens_total",
        "Guesses that were verified",
    ),
    _stat(
        "accepted_tokens",
        "moemesh_accepted_tokens_total vllm:spec_decode_num_accepted_tokens_total",
        "Guesses that were kept",
    ),
    _stat("draft_depth", "moemesh_draft_depth", "The most guesses of a sequence, as last chosen"),
    Row(
        "sglang:spec_accept_length",
        "Tokens that a sequence has gained in a step, on average",
        lambda state: accept_length(state.glance.stats),
    ),
    _stat(
        "generated_tokens",
        "moemesh_generated_tokens_total vllm:generation_tokens_total sglang:generation_tokens_total",
        "Tokens generated",
    ),
    _stat(
        "preemptions", "moemesh_preemptions_total vllm:num_preemptions_total", "Times that a sequence gave up its pages"
    ),
    _stat("steps", "moemesh_steps_total", "Steps run"),
    _stat("compilations", "moemesh_compilations_total", "Programs compiled"),
    _stat("busy_seconds", "moemesh_busy_seconds_total", "Time spent running steps"),
    _stat("rebalances", "moemesh_rebalances_total", "Rebalances that moved experts"),
    _stat("moved_slots", "moemesh_moved_slots_total", "Slots that rebalances changed"),
    Row(
        "moemesh_rebalance_failed",
        "Whether the latest rebalance failed",
        lambda state: bool(state.glance.stats.rebalance_error),
    ),
    Row(
        "moemesh_expert_utilization",
        "Mean over largest device load",
        lambda state: [({"steps": str(steps)}, mean) for steps, mean in state.glance.stats.utilization.items()],
    ),
]
