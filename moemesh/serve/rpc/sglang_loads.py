"""The figures by which the SMG gateway chooses among workers."""

from datetime import UTC, datetime
from typing import Any

from smg_grpc_proto.generated import sglang_scheduler_pb2 as proto

import moemesh
from moemesh.engine.engine import Engine
from moemesh.engine.results import Stats
from moemesh.engine.runtime.memory import bytes_per_device

SECTIONS = ("core", "memory", "spec", "lora", "disagg", "queues", "all")
THROUGHPUT_SECONDS = 1.0  # of work, at least, over which the throughput is taken
MOST_TOKENS_LOOKED_UP = 2**17  # in the prefix cache, for one report; steps wait meanwhile


class Loads:
    """To the gateway the whole engine is one rank."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._window_start: Stats | None = None
        self._throughput: float | None = None

    def report(self, request: Any) -> Any:
        """It waits for the engine's thread."""
        sections = set(request.include)
        if not sections or "all" in sections:
            sections = set(SECTIONS)
        loads = [] if request.dp_rank else [self._load(sections)]
        return proto.GetLoadsResponse(
            timestamp=datetime.now(UTC).isoformat(),
            version=moemesh.__version__,
            dp_rank_count=len(loads),
            loads=loads,
            aggregate=_aggregate(*loads) if loads else {},
        )

    def _load(self, sections: set[str]) -> Any:
        worker = self._engine._worker
        stats = self._engine.stats()
        waiting_tokens, queues = worker.call(self._look_at_queue)
        capacity = stats.total_pages * stats.page_size
        used = capacity - stats.free_pages * stats.page_size
        request_slots = worker.scheduler.request_slots * len(worker.scheduler.rows)
        return proto.SchedulerLoad(
            num_running_reqs=stats.running,
            num_waiting_reqs=stats.waiting,
            num_total_reqs=stats.running + stats.waiting,
            num_used_tokens=used,
            num_waiting_uncached_tokens=min(waiting_tokens, 2**31 - 1),
            max_total_num_tokens=capacity,
            token_usage=used / capacity,
            gen_throughput=self._recent_throughput(stats),
            cache_hit_rate=stats.cached_tokens / max(stats.prompt_tokens, 1),
            utilization=stats.running / request_slots,
            max_running_requests=request_slots,
            memory=self._memory(capacity) if "memory" in sections else None,
            speculative=_speculation(stats) if "spec" in sections else None,
            lora=self._adapters() if "lora" in sections else None,
            queues=queues if "queues" in sections else None,
        )

    def _recent_throughput(self, stats: Stats) -> float:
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

    def _look_at_queue(self) -> tuple[int, Any]:
        """The waiting tokens that no cached page holds, and the lengths of the queues."""
        worker = self._engine._worker
        scheduler = worker.scheduler
        tokens = cached = retracted = 0
        for request in scheduler.waiting:
            tokens += len(request.tokens)
            retracted += request.reused is not None
            if cached < MOST_TOKENS_LOOKED_UP:
                pages = max(len(row.pages.find(request.cache_space, request.tokens)) for row in scheduler.rows)
                cached += pages * scheduler.page_size
        queues = proto.QueueMetrics(
            waiting=len(scheduler.waiting),
            grammar=sum(request.is_held for request in scheduler.sequences),
            paused=len(scheduler.running) if worker.pause_state.is_paused else 0,
            retracted=retracted,
        )
        return tokens - cached, queues

    def _memory(self, capacity: int) -> Any:
        programs = self._engine._worker.runner.compiler.programs
        return proto.MemoryMetrics(
            weight_gb=bytes_per_device(programs.weights) / 2**30,
            kv_cache_gb=bytes_per_device(programs.memory.cache) / 2**30,
            token_capacity=capacity,
        )

    def _adapters(self) -> Any:
        """A slot is one rank of `lora_rank`."""
        worker = self._engine._worker
        room = worker.runner.compiler.programs.lora_rank
        if not room:
            return None
        used = sum(adapter.rank for adapter in worker.weights.adapter_pool.adapters.values())
        return proto.LoRAMetrics(slots_used=used, slots_total=room, utilization=used / room)


def _speculation(stats: Stats) -> Any:
    if not stats.drafted_tokens:
        return None
    return proto.SpeculativeMetrics(
        accept_length=stats.generated_tokens / (stats.generated_tokens - stats.accepted_tokens),
        accept_rate=stats.accepted_tokens / stats.drafted_tokens,
    )


def _aggregate(load: Any) -> Any:
    return proto.AggregateMetrics(
        total_running_reqs=load.num_running_reqs,
        total_waiting_reqs=load.num_waiting_reqs,
        total_reqs=load.num_total_reqs,
        avg_token_usage=load.token_usage,
        avg_throughput=load.gen_throughput,
        avg_utilization=load.utilization,
    )
