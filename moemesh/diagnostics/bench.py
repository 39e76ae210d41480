"""Measures an engine's prefill and decode speed through its public interface."""

import statistics
import time
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from moemesh import checks
from moemesh.engine.engine import Engine
from moemesh.errors import InputError

MAX_BATCH = 4096
MAX_COUNT = 2**24  # of tokens, and of runs


class Speeds(TypedDict):
    """One result of `moemesh bench --json`."""

    batch: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


@dataclass(frozen=True)
class Workload:
    """A batch of random prompts of one length, and how often to time it."""

    batch: int
    prompt_tokens: int
    new_tokens: int
    runs: int

    def __post_init__(self) -> None:
        checks.integer("batch", self.batch, 1, MAX_BATCH)
        checks.integer("prompt_tokens", self.prompt_tokens, 1, MAX_COUNT)
        checks.integer("new_tokens", self.new_tokens, 2, MAX_COUNT)
        checks.integer("runs", self.runs, 1, MAX_COUNT)

    def measure(self, engine: Engine) -> Speeds:
        """Prefill is timed as a request for one token, and decode as what the further tokens add to that."""
        if self.prompt_tokens + self.new_tokens > engine.max_context:
            raise InputError(f"the prompt and the new tokens exceed the context of {engine.max_context} tokens")
        random = np.random.default_rng(0)

        def seconds(new_tokens: int) -> float:
            prompts = random.integers(engine.model.vocab_size, size=(self.batch, self.prompt_tokens))
            start = time.perf_counter()
            engine.generate(prompts, max_tokens=new_tokens, temperature=0, ignore_eos=True)
            return time.perf_counter() - start

        seconds(1)  # these two compile
        seconds(self.new_tokens)
        prefill_times = []
        whole_times = []
        for _ in range(self.runs):
            prefill_times.append(seconds(1))
            whole_times.append(seconds(self.new_tokens))

        prefill_seconds = statistics.median(prefill_times)
        decode_seconds = statistics.median(whole_times) - prefill_seconds
        return Speeds(
            batch=self.batch,
            prefill_tokens_per_second=self.batch * self.prompt_tokens / prefill_seconds,
            decode_tokens_per_second=self.batch * (self.new_tokens - 1) / decode_seconds,
        )
