"""What `/metrics` reports, for Prometheus."""

import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from moemesh.engine.engine import Engine
from moemesh.engine.requests.request import Generation
from moemesh.errors import MoemeshError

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
    "prompt_tokens": "Tokens in the prompts of the sequences that have started",
    "cached_tokens": "Of those, the ones that the prefix cache had",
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
        self._engine = engine
        self._registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "moemesh", "registry": self._registry}
        self.requests = Counter("requests", "Calls answered", ["route", "status"], **common)
        self._first = Histogram("time_to_first_token_seconds", "From a request's arrival", buckets=_SECONDS, **common)
        self._each = Histogram("time_per_token_seconds", "A completion's mean", buckets=_SECONDS, **common)
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def observe_start(self, request: Generation, arrival: float) -> None:
        if request.first_token_time is not None:
            self._first.observe(request.first_token_time - arrival)

    def observe_end(self, request: Generation) -> None:
        later_tokens = len(request.tokens) - request.prompt_length - 1
        if request.first_token_time is not None and later_tokens > 0:
            self._each.observe((time.monotonic() - request.first_token_time) / later_tokens)

    def render(self) -> bytes:
        """Waits for the step in hand."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Any]:
        try:
            stats = self._engine.stats()
        except MoemeshError:  # it has stopped
            return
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
