"""A step that has been launched, and the reading of its results on the host."""

import functools
import math
from dataclasses import dataclass

import jax
import numpy as np

from moemesh.engine.results import TokenLogprob
from moemesh.engine.step.forward import Activations
from moemesh.engine.step.inputs import Bucket, Step
from moemesh.engine.step.sampler import SamplerOutput
from moemesh.kernels.route import without_slot
from moemesh.sharding.placement import Placement


@dataclass
class LaunchedStep:
    """The devices may still be running it. Reading any of its results waits for them, and raises if they failed."""

    step: Step  # in batch order
    bucket: Bucket
    placement: Placement  # as it was at the launch
    activations: Activations[jax.Array]
    slot_counts: jax.Array | None  # int32 [moe_layers, slots]: the tokens that each slot got
    resolves_runs: bool  # whether the devices resolve and accept its runs
    sampled: SamplerOutput | None = None  # set when its sampler is launched, which it never is if nobody samples
    guesses: jax.Array | None = None  # int32 [rows * request_slots, most_guesses]: set if a drafter guesses after it

    def read_tokens(self) -> list[list[int]]:
        """[rows][sequences]: the sampled tokens."""
        if self.sampled is None:
            jax.block_until_ready(self.activations.hidden)
            return [[] for _ in self.step]
        return np.asarray(self.sampled.tokens).tolist()

    def read_guesses(self) -> np.ndarray | None:
        """int32 [rows, request_slots, most_guesses]: what the drafter guessed after the step, if anything."""
        if self.guesses is None:
            return None
        return np.asarray(self.guesses).reshape(len(self.step), -1, self.guesses.shape[1])

    @functools.cached_property
    def sampled_on_host(self) -> SamplerOutput:
        return jax.device_get(self.sampled)


@dataclass(slots=True)
class RowOutput:
    """One data row of a launched step, as the `StepOutput` that its requests read."""

    launched: LaunchedStep
    row: int

    def logprob(self, column: int, alternatives: int) -> TokenLogprob:
        sampled = self.launched.sampled_on_host
        assert sampled.logprobs is not None and sampled.top_tokens is not None and sampled.top_logprobs is not None
        top_tokens = sampled.top_tokens[self.row, column, :alternatives].tolist()
        top_logprobs = sampled.top_logprobs[self.row, column, :alternatives].tolist()
        top = zip(top_tokens, top_logprobs, strict=True)
        return TokenLogprob(
            token_id=int(sampled.tokens[self.row, column]),
            logprob=float(sampled.logprobs[self.row, column]),
            top={token: logprob for token, logprob in top if logprob > -math.inf},  # filters may leave fewer
        )

    def hidden(self, tokens: slice) -> np.ndarray:
        return np.asarray(self.launched.activations.hidden)[self.row, tokens]

    def experts(self, tokens: slice) -> np.ndarray:
        slots = np.asarray(self.launched.activations.slots)[self.row, :, tokens]  # [moe_layers, tokens, top_k]
        expert_of_slot = self.launched.placement.physical_to_logical  # [moe_layers, slots]
        layers = np.arange(len(expert_of_slot))[:, None, None]
        experts = np.where(slots < 0, without_slot(slots), expert_of_slot[layers, np.maximum(slots, 0)])
        return experts.swapaxes(0, 1)
