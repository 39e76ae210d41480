"""Writes a line of throughput and queue to the log every few seconds, while the engine has work."""

import asyncio
import logging
import time

from moemesh.engine.core import EngineCore
from moemesh.engine.results import Stats

logger = logging.getLogger(__name__)


async def log_throughput(core: EngineCore, interval: float) -> None:
    """Runs until it is cancelled, or the engine stops. With an interval of 0 it does nothing."""
    if not interval or core.has_stopped:
        return
    before = core.glance().stats
    while True:
        start = time.monotonic()
        await asyncio.sleep(interval)
        if core.has_stopped:
            return
        now = core.glance().stats
        if now.running or now.waiting or now.steps != before.steps:
            logger.info("%s", throughput_line(before, now, time.monotonic() - start))
        before = now


def throughput_line(before: Stats, now: Stats, seconds: float) -> str:
    """The rates and the hits are those between the two readings."""
    prompt_tokens = now.prompt_tokens - before.prompt_tokens
    cached_tokens = now.cached_tokens - before.cached_tokens
    fields = [
        f"prompt_tokens/s={prompt_tokens / seconds:.1f}",
        f"generated_tokens/s={(now.generated_tokens - before.generated_tokens) / seconds:.1f}",
        f"running={now.running}",
        f"waiting={now.waiting}",
        f"cache_used={now.cache_usage:.1%}",
        f"prefix_hits={cached_tokens / prompt_tokens:.1%}" if prompt_tokens else "prefix_hits=-",
        f"preemptions={now.preemptions - before.preemptions}",
    ]
    drafted_tokens = now.drafted_tokens - before.drafted_tokens
    if drafted_tokens:
        fields.append(f"guesses_kept={(now.accepted_tokens - before.accepted_tokens) / drafted_tokens:.1%}")
    return f"Throughput {' '.join(fields)}"
