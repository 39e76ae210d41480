"""Compares a small model's logits on the device with those of plain XLA on the CPU, in float32."""

from dataclasses import dataclass

import numpy as np

from moemesh.diagnostics.shapes import SMALL_GQA, SMALL_HYBRID, KernelVersions, kernel_versions, load_shape
from moemesh.engine.requests.options import MAX_LOGPROBS
from moemesh.type_aliases import JsonObject

STEP_TOKENS = 128
# The first takes two steps, and the last shares one with a decode. All those steps are of one bucket.
PROMPT_LENGTHS = (200, 120, 40)
NEW_TOKENS = 24
CONTEXT = 256
# In multiples of a model's `rounding_error`.
MEDIAN_TOLERANCE = 2
WORST_TOLERANCE = 6
LEAST_ROUTED_ALIKE = 0.8


@dataclass(frozen=True)
class SmallModel:
    """A config whose logits are compared."""

    name: str
    config: JsonObject
    rounding_error: float  # the median error of bfloat16 on a CPU


SMALL_MODELS = (SmallModel("GQA", SMALL_GQA, 0.004), SmallModel("KDA, MLA and MXFP4", SMALL_HYBRID, 0.01))


@dataclass(frozen=True)
class Observation:
    """Some log-probabilities that follow consecutive tokens of one text."""

    text: list[int]
    first: int  # the position of the first of those tokens
    token_ids: np.ndarray  # [positions, some of the vocabulary]
    logprobs: np.ndarray  # the same
    experts: np.ndarray  # [positions, moe_layers, top_k]


@dataclass(frozen=True)
class Agreement:
    """How close the candidate came to the reference.

    A position's error is the root mean square of its differences, as a share of the logits' spread.
    """

    positions: int
    routed_alike: float  # the share of them that chose the same experts; rounding flips near ties
    median_error: float
    worst_error: float  # among those that were routed alike
    rounding_error: float

    @property
    def problem(self) -> str | None:
        """What is wrong, if anything. The comparisons are written so that a NaN fails."""
        if not self.median_error <= MEDIAN_TOLERANCE * self.rounding_error:
            return f"the median position is off by {self.median_error:.1%}"
        if self.routed_alike < LEAST_ROUTED_ALIKE:
            return f"only {self.routed_alike:.0%} of the positions chose the same experts"
        if not self.worst_error <= WORST_TOLERANCE * self.rounding_error:
            return f"a position with the same experts is off by {self.worst_error:.1%}"
        return None


class Candidate:
    """The model as a user gets it on this machine."""

    def __init__(self, model: SmallModel) -> None:
        self._engine = load_shape(model.config, max_batch_tokens=STEP_TOKENS, max_sequences=4, max_context=CONTEXT)

    def observe(self) -> dict[str, list[Observation]]:
        """Runs random prompts, and returns what their prefill and their decode steps gave."""
        random = np.random.default_rng(0)
        vocab_size = self._engine.model.vocab_size
        prompts = [random.integers(vocab_size, size=length).tolist() for length in PROMPT_LENGTHS]
        return {"prefill": [self._observe_prefill(prompts[0])], "decode": self._observe_decodes(prompts)}

    def kernels(self) -> KernelVersions:
        return kernel_versions(self._engine)

    def _observe_prefill(self, prompt: list[int]) -> Observation:
        logprobs = _log_softmax(self._engine.logits(prompt))  # [positions, vocab]
        vocabulary = np.arange(logprobs.shape[1])
        token_ids = np.broadcast_to(vocabulary, logprobs.shape)
        completion = self._engine.generate(prompt, max_tokens=1, temperature=0, ignore_eos=True, return_experts=True)
        return Observation(prompt, 0, token_ids, logprobs, completion.experts)

    def _observe_decodes(self, prompts: list[list[int]]) -> list[Observation]:
        completions = self._engine.generate(
            prompts, max_tokens=NEW_TOKENS, logprobs=MAX_LOGPROBS, temperature=0, ignore_eos=True, return_experts=True
        )

        observations = []
        for prompt, completion in zip(prompts, completions, strict=True):
            assert completion.logprobs is not None
            token_ids = np.array([list(step.top) for step in completion.logprobs])
            logprobs = np.array([list(step.top.values()) for step in completion.logprobs])
            first = len(prompt) - 1
            text = prompt + completion.token_ids
            observations.append(Observation(text, first, token_ids, logprobs, completion.experts[first:]))
        return observations


class Reference:
    """The same model on plain XLA in float32. It reads each text whole, in one step."""

    def __init__(self, model: SmallModel) -> None:
        self._rounding_error = model.rounding_error
        self._engine = load_shape(
            model.config, dtype="float32", kernels="xla", max_batch_tokens=CONTEXT, max_sequences=1, max_context=CONTEXT
        )
        self._read([0])  # compiles, while the candidate does

    def compare(self, observations: list[Observation]) -> Agreement:
        """Reads the texts that the candidate saw, and measures how far its log-probabilities are from these."""
        errors = []
        is_alike = []
        for seen in observations:
            all_logprobs, all_experts = self._read(seen.text)
            positions = slice(seen.first, seen.first + len(seen.logprobs))
            logprobs = all_logprobs[positions]  # [positions, vocab]
            differences = seen.logprobs - np.take_along_axis(logprobs, seen.token_ids, axis=1)
            root_mean_square = np.sqrt(np.mean(differences**2, axis=1))
            errors.append(root_mean_square / logprobs.std(axis=1))

            is_same_expert = np.sort(seen.experts) == np.sort(all_experts[positions])  # [positions, moe_layers, top_k]
            is_alike.append(is_same_expert.all(axis=(1, 2)))

        error = np.concatenate(errors)
        alike = np.concatenate(is_alike)
        return Agreement(
            positions=len(error),
            routed_alike=float(alike.mean()),
            median_error=float(np.median(error)),
            worst_error=float(error[alike].max(initial=0)),
            rounding_error=self._rounding_error,
        )

    def _read(self, text: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the log-probabilities [positions, vocab], and the experts [positions, moe_layers, top_k]."""
        padded = text + [0] * (CONTEXT - 1 - len(text))  # so that one program serves all texts
        completion = self._engine.generate(padded, max_tokens=1, temperature=0, return_experts=True)
        return _log_softmax(self._engine.logits(padded)), completion.experts


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
