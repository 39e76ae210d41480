"""Measures an engine's prefill and decode speed through its public interface."""

import statistics
import time
from dataclasses import dataclass

import numpy as np

from moemesh import checks
from moemesh.engine.engine import Engine
from moemesh.errors import InputError


@dataclass(frozen=True)
class Workload:
    batch: int
    prompt_tokens: int
    new_tokens: int
    runs: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checks.integer(name, value, 2 if name == "new_tokens" else 1, 4096 if name == "batch" else 2**24)

    def measure(self, engine: Engine) -> dict[str, float]:
        """Prefill is timed as a request for one token, and decode as what the further tokens add to that."""
        if self.prompt_tokens + self.new_tokens > engine.max_context:
            raise InputError(f"the prompt and the new tokens exceed the context of {engine.max_context} tokens")
        random = np.random.default_rng(0)

        def seconds(new_tokens: int) -> float:
            prompts = random.integers(engine.model.vocab_size, size=(self.batch, self.prompt_tokens))
            start = time.perf_counter()
            engine.generate(prompts, max_tokens=new_tokens, temperature=0, ignore_eos=True)
            return time.perf_counter() - start

        timings = [(seconds(1), seconds(self.new_tokens)) for _ in range(1 + self.runs)][1:]  # the first compiles
        prefill, whole = (statistics.median(column) for column in zip(*timings, strict=True))
        return {
            "batch": self.batch,
            "prefill_tokens_per_second": self.batch * self.prompt_tokens / prefill,
            "decode_tokens_per_second": self.batch * (self.new_tokens - 1) / (whole - prefill),
        }
