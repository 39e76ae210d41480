"""Times a model's steps through the engine, and counts what the hardware must do for them."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from moemesh.diagnostics.profile import Profile, record_launches
from moemesh.diagnostics.shapes import Fields, load_shape
from moemesh.engine.planning.roofline import Traffic, decode_bytes, flops_per_token
from moemesh.model.batch import PAGE_SIZE

RUNS = 3
PROFILED_STEPS = 8
# Through random layers, a sequence's tokens grow alike and choose the same experts. So large an epsilon keeps each
# layer's output small beside the token's own embedding, and routing about even. It changes no step's work.
EVEN_ROUTING: Fields = {"rms_norm_eps": 100.0}


@dataclass(frozen=True)
class Load:
    """All its prompts fit one step. With no decode steps, that is the step that is measured."""

    name: str
    batch: int
    prompt_tokens: int
    decode_steps: int
    target: float | None = None  # as a share of the limit


@dataclass(frozen=True)
class Timing:
    """Of one step."""

    seconds: float
    tokens: int
    context: int  # of each sequence, on average
    experts_read: float  # in each layer
    bytes_read: float
    flops: float

    def share_of_limit(self, bandwidth: float, flops: float) -> float:
        return max(self.bytes_read / bandwidth, self.flops / flops) / self.seconds


def standard_loads(batch: int = 64, step_tokens: int = 2048, decode_steps: int = 128) -> list[Load]:
    prompt_tokens = step_tokens // batch
    return [
        Load(f"decode, batch {batch}", batch, prompt_tokens, decode_steps, target=0.85),
        Load("decode, batch 1", 1, prompt_tokens, decode_steps, target=0.6),
        Load(f"prefill, {step_tokens:,} tokens", 1, step_tokens, 0),
    ]


class Stopwatch:
    def __init__(self, config: Fields, loads: list[Load]) -> None:
        lengths = [load.prompt_tokens + load.decode_steps + PAGE_SIZE for load in loads]
        self._attention_width = config["num_hidden_layers"] * config["num_attention_heads"] * config["head_dim"]
        self._engine = load_shape(
            config | EVEN_ROUTING,
            max_sequences=max(load.batch for load in loads),
            max_batch_tokens=max(load.batch * load.prompt_tokens for load in loads),
            max_context=max(lengths),
            cache_tokens=2 * max(load.batch * length for load, length in zip(loads, lengths, strict=True)),
        )

    def time(self, load: Load) -> Timing:
        """A decode step's time is what the further tokens add to a request for one."""
        # [batch, tokens, layers, top_k], from an untimed run that also compiles
        experts = np.stack([one.experts for one in self._generate(load, load.decode_steps, return_experts=True)])
        seconds = self._seconds(load, 0)
        if load.decode_steps:
            seconds = (self._seconds(load, load.decode_steps) - seconds) / load.decode_steps
            steps = experts[:, load.prompt_tokens :].transpose(1, 2, 0, 3)  # [steps, layers, batch, top_k]
            tokens = load.batch
            context = load.prompt_tokens + load.decode_steps // 2
            attended = context
        else:
            steps = experts.transpose(2, 0, 1, 3)[None]
            tokens = load.batch * load.prompt_tokens
            context = load.prompt_tokens
            attended = context // 2
        experts_read = statistics.mean(len(np.unique(layer)) for step in steps for layer in step)
        model = self._engine.model
        bytes_read = decode_bytes(model, Traffic(load.batch, context), experts_read)
        flops = tokens * (flops_per_token(model) + 4 * self._attention_width * attended)
        return Timing(seconds, tokens, context, experts_read, bytes_read, flops)

    def profile(self, load: Load) -> Profile:
        prefill = record_launches(lambda: self._generate(load, 0))
        steps = min(load.decode_steps, PROFILED_STEPS)
        if not steps:
            return Profile.of(prefill, 1)
        whole = record_launches(lambda: self._generate(load, steps))  # begins with the same prefill
        return Profile.of(whole[len(prefill) :], steps)

    def kernels(self) -> tuple[dict[str, str], dict[str, str]]:
        """Those that were chosen, and those that ran."""
        return self._engine.model.target.kernels.versions, self._engine.stats().kernels

    def _seconds(self, load: Load, decode_steps: int) -> float:
        def once() -> float:
            start = time.perf_counter()
            self._generate(load, decode_steps)
            return time.perf_counter() - start

        return statistics.median(once() for _ in range(RUNS))

    def _generate(self, load: Load, decode_steps: int, **options: Any) -> list[Any]:
        prompts = np.random.default_rng(0).integers(
            self._engine.model.vocab_size, size=(load.batch, load.prompt_tokens)
        )
        return self._engine.generate(prompts, max_tokens=1 + decode_steps, temperature=0, ignore_eos=True, **options)
