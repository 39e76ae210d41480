"""Reads the engine's counters, queue and cache."""

from dataclasses import replace

from moemesh.engine.loop.worker import Worker
from moemesh.engine.operations.rebalancer import Rebalancer
from moemesh.engine.results import Stats
from moemesh.engine.runtime.memory import bytes_per_device
from moemesh.engine.views import Glance, LoadSnapshot, MemoryUse

MOST_TOKENS_LOOKED_UP = 2**17  # in the prefix cache, for one snapshot; steps wait meanwhile


class StatsReader:
    """A reading, but for a `glance`, is taken between two steps, so that its figures agree with each other."""

    def __init__(self, worker: Worker, rebalancer: Rebalancer, expert_bytes_read: list[int]) -> None:
        self._worker = worker
        self._rebalancer = rebalancer
        self._expert_bytes_read = expert_bytes_read

    def stats(self) -> Stats:
        return self._worker.call(self._read_stats)

    def glance(self) -> Glance:
        worker = self._worker
        stats = self._read_stats()
        return Glance(
            stats=replace(stats, waiting=stats.waiting + len(worker.posted)),
            adapter_ranks={name: adapter.rank for name, adapter in worker.weights.adapter_pool.adapters.items()},
            lora_rank=worker.runner.compiler.programs.lora_rank,
        )

    def load_snapshot(self) -> LoadSnapshot:
        return self._worker.call(self._read_load)

    def memory_use(self) -> MemoryUse:
        """This follows from shapes alone, so it does not wait for the engine's thread."""
        programs = self._worker.runner.compiler.programs
        return MemoryUse(weights=bytes_per_device(programs.weights), cache=bytes_per_device(programs.state.cache))

    def _read_stats(self) -> Stats:
        """Any thread may call it, so it must not loop over anything that a step changes."""
        worker = self._worker
        scheduler = worker.scheduler
        compiler = worker.runner.compiler
        window_pools = [row.windows for row in scheduler.rows if row.windows is not None]
        return Stats(
            compilations=len(compiler.compiled),
            kernels=compiler.kernels_run(),
            expert_bytes_read=list(self._expert_bytes_read),
            page_size=scheduler.page_size,
            total_pages=sum(row.pages.count for row in scheduler.rows),
            free_pages=sum(row.pages.available for row in scheduler.rows),
            cached_pages=sum(len(row.pages.prefix_cache.idle) for row in scheduler.rows),
            total_window_pages=sum(pool.count for pool in window_pools),
            free_window_pages=sum(pool.available for pool in window_pools),
            total_host_pages=scheduler.total_host_pages,
            cached_host_pages=scheduler.cached_host_pages,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            preemptions=scheduler.preemptions,
            steps=worker.loop.steps,
            prompt_tokens=scheduler.prompt_tokens,
            cached_tokens=scheduler.cached_tokens,
            host_cached_tokens=scheduler.host_cached_tokens,
            generated_tokens=worker.outputs.generated_tokens,
            drafted_tokens=worker.outputs.drafted_tokens,
            accepted_tokens=worker.outputs.accepted_tokens,
            draft_depth=worker.loop.depths.depth,
            busy_seconds=worker.busy_seconds,
            is_paused=worker.pause_state.is_paused,
            is_sleeping=bool(worker.pause_state.asleep),
            are_weights_offloaded="weights" in worker.pause_state.asleep,
            weight_version=worker.weights.version,
            utilization=worker.expert_load.utilization(),
            rebalances=self._rebalancer.rebalances,
            moved_slots=self._rebalancer.moved_slots,
            rebalance_error=self._rebalancer.error,
        )

    def _read_load(self) -> LoadSnapshot:
        worker = self._worker
        scheduler = worker.scheduler
        adapters = worker.weights.adapter_pool.adapters
        return LoadSnapshot(
            stats=self._read_stats(),
            request_slots=scheduler.request_slots * len(scheduler.rows),
            waiting_uncached_tokens=self._waiting_uncached_tokens(),
            preempted=sum(request.has_started for request in scheduler.waiting),
            waiting_for_grammar=sum(request.is_held for request in scheduler.sequences),
            lora_rank=worker.runner.compiler.programs.lora_rank,
            lora_rank_used=sum(adapter.rank for adapter in adapters.values()),
        )

    def _waiting_uncached_tokens(self) -> int:
        scheduler = self._worker.scheduler
        total = 0
        cached = 0
        looked_up = 0
        for request in scheduler.waiting:
            total += len(request.tokens)
            if looked_up < MOST_TOKENS_LOOKED_UP:
                matches = [row.look_up(request) for row in scheduler.rows]
                looked_up += max(len(match.path) for match in matches) * scheduler.page_size
                cached += max(match.cached_tokens for match in matches)
        return total - cached
