"""The figures by which the SMG gateway chooses among workers."""

from datetime import UTC, datetime

from smg_grpc_proto.generated import sglang_scheduler_pb2 as proto

import moemesh
from moemesh.checks import MAX_INT32
from moemesh.engine.core import EngineCore
from moemesh.engine.results import Stats
from moemesh.engine.views import LoadSnapshot
from moemesh.serve.sglang_terms import accept_length

SECTIONS = ("core", "memory", "spec", "lora", "disagg", "queues", "all")
THROUGHPUT_SECONDS = 1.0  # of work, at least, over which the throughput is taken
GIB = 2**30


class Loads:
    """Answers `GetLoads`. To the gateway, the whole engine is one data-parallel rank."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._window_start: Stats | None = None
        self._throughput: float | None = None  # over the latest whole window

    def report(self, request: proto.GetLoadsRequest) -> proto.GetLoadsResponse:
        """Gives the sections that the request includes. It waits for the step in hand."""
        sections = set(request.include)
        if not sections or "all" in sections:
            sections = set(SECTIONS)

        loads = [] if request.dp_rank else [self._load(sections)]
        return proto.GetLoadsResponse(
            timestamp=datetime.now(UTC).isoformat(),
            version=moemesh.__version__,
            dp_rank_count=len(loads),
            loads=loads,
            aggregate=_aggregate(loads[0]) if loads else proto.AggregateMetrics(),
        )

    def _load(self, sections: set[str]) -> proto.SchedulerLoad:
        snapshot = self._core.load_snapshot()
        stats = snapshot.stats
        capacity = stats.total_pages * stats.page_size
        used = capacity - stats.free_pages * stats.page_size
        return proto.SchedulerLoad(
            num_running_reqs=stats.running,
            num_waiting_reqs=stats.waiting,
            num_total_reqs=stats.running + stats.waiting,
            num_used_tokens=used,
            num_waiting_uncached_tokens=min(snapshot.waiting_uncached_tokens, MAX_INT32),
            max_total_num_tokens=capacity,
            token_usage=stats.cache_usage,
            gen_throughput=self._recent_throughput(stats),
            cache_hit_rate=stats.cached_tokens / max(stats.prompt_tokens, 1),
            utilization=stats.running / snapshot.request_slots,
            max_running_requests=snapshot.request_slots,
            memory=self._memory(capacity) if "memory" in sections else None,
            speculative=_speculation(stats) if "spec" in sections else None,
            lora=_adapters(snapshot) if "lora" in sections else None,
            queues=_queues(snapshot) if "queues" in sections else None,
        )

    def _recent_throughput(self, stats: Stats) -> float:
        """Tokens a second in the latest window of work, or since the start until a window has passed."""
        start = self._window_start
        if start is None:
            self._window_start = stats
        elif stats.busy_seconds - start.busy_seconds >= THROUGHPUT_SECONDS:
            tokens = stats.generated_tokens - start.generated_tokens
            self._throughput = tokens / (stats.busy_seconds - start.busy_seconds)
            self._window_start = stats

        if stats.is_paused or not stats.running:
            return 0.0
        return stats.tokens_per_second if self._throughput is None else self._throughput

    def _memory(self, capacity: int) -> proto.MemoryMetrics:
        use = self._core.memory_use()
        return proto.MemoryMetrics(weight_gb=use.weights / GIB, kv_cache_gb=use.cache / GIB, token_capacity=capacity)


def _queues(snapshot: LoadSnapshot) -> proto.QueueMetrics:
    stats = snapshot.stats
    return proto.QueueMetrics(
        waiting=stats.waiting,
        grammar=snapshot.waiting_for_grammar,
        paused=stats.running if stats.is_paused else 0,
        retracted=snapshot.preempted,
    )


def _adapters(snapshot: LoadSnapshot) -> proto.LoRAMetrics | None:
    """Adapters share the rank that `lora_rank` reserved, so each unit of it counts as one of SGLang's slots."""
    total = snapshot.lora_rank
    used = snapshot.lora_rank_used
    if not total:
        return None
    return proto.LoRAMetrics(slots_used=used, slots_total=total, utilization=used / total)


def _speculation(stats: Stats) -> proto.SpeculativeMetrics | None:
    if not stats.drafted_tokens:
        return None
    return proto.SpeculativeMetrics(
        accept_length=accept_length(stats),
        accept_rate=stats.accepted_tokens / stats.drafted_tokens,
    )


def _aggregate(load: proto.SchedulerLoad) -> proto.AggregateMetrics:
    return proto.AggregateMetrics(
        total_running_reqs=load.num_running_reqs,
        total_waiting_reqs=load.num_waiting_reqs,
        total_reqs=load.num_total_reqs,
        avg_token_usage=load.token_usage,
        avg_throughput=load.gen_throughput,
        avg_utilization=load.utilization,
    )
