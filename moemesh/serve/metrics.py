"""What `/metrics` reports, for Prometheus."""

import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from moemesh.engine.engine import Engine
from moemesh.engine.results import Completion

_SECONDS = [round(digit * 10.0**power, 4) for power in range(-3, 3) for digit in (1, 2, 3, 5, 7.5)]
# Each is a field of `Stats`.
_GAUGES = {
    "running": "Sequences that are running",
    "waiting": "Sequences in the queue",
    "total_pages": "Pages of the cache",
    "free_pages": "Pages that no request uses",
    "cached_pages": "Free pages that still hold a prefix",
    "is_paused": "Whether generation is paused",
    "weight_version": "Updates that the weights have had",
}
_COUNTERS = {
    "prompt_tokens": "Tokens in prompts",
    "cached_tokens": "Tokens of prompts that the prefix cache had",
    "generated_tokens": "Tokens generated",
    "preemptions": "Times that a sequence gave up its pages",
    "steps": "Steps run",
    "compilations": "Programs compiled",
    "rebalances": "Rebalances that moved experts",
    "moved_slots": "Slots that rebalances changed",
    "busy_seconds": "Time spent running steps",
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._registry = engine, CollectorRegistry()
        common: dict[str, Any] = {"namespace": "moemesh", "registry": self._registry}
        self.requests = Counter("requests", "Calls answered", ["route", "status"], **common)
        self._first = Histogram("time_to_first_token_seconds", "From a request's arrival", buckets=_SECONDS, **common)
        self._each = Histogram("time_per_token_seconds", "A completion's mean", buckets=_SECONDS, **common)
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def observe(self, completion: Completion, arrival: float, first_token: float | None) -> None:
        if first_token is not None:
            self._first.observe(first_token - arrival)
            if completion.completion_tokens > 1:
                self._each.observe((time.monotonic() - first_token) / (completion.completion_tokens - 1))

    def render(self) -> bytes:
        """Waits for the step in hand."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Any]:
        if self._engine._worker.has_stopped:
            return
        stats = self._engine.stats()
        for family, fields in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, meaning in fields.items():
                yield family(f"moemesh_{name}", meaning, value=getattr(stats, name))
        yield GaugeMetricFamily("moemesh_rebalance_failed", "Whether the latest did", value=bool(stats.rebalance_error))
        utilization = GaugeMetricFamily("moemesh_expert_utilization", "Mean over largest device load", labels=["steps"])
        for steps, value in stats.utilization.items():
            utilization.add_metric([str(steps)], value)
        yield utilization
        in_use = 1 - stats.free_pages / stats.total_pages
        yield GaugeMetricFamily("moemesh_cache_usage_ratio", "The share of the pages in use", value=in_use)
