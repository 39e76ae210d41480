"""A request for a prompt's final hidden states, from which embeddings, logits and scores are made."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from moemesh.engine.requests.request import Request, StepOutput

type Pooling = Literal["mean", "last"]  # the mean of all tokens' states, or the last token's


@dataclass(eq=False, slots=True)
class PoolingRequest(Request["PoolingRequest"]):
    """Samples nothing. It emits itself once its `result` can be read."""

    pooling: Pooling | None = None
    _states: list[np.ndarray] = field(default_factory=list)  # [tokens, hidden] for each chunk; one row if pooled

    def __post_init__(self) -> None:
        Request.__post_init__(self)  # a dataclass with slots cannot use `super()`
        self.needs_activations = True
        self.cache_namespace = None  # cached pages keep no activations

    @property
    def result(self) -> np.ndarray:
        """float32 [tokens, hidden]; or with `pooling`, one vector of unit length."""
        states = np.concatenate(self._states)
        if self.pooling is None:
            return states
        total = states.sum(0)
        norm = np.linalg.norm(total)
        return total / norm if norm else total

    def on_activations(self, start: int, output: StepOutput, own_tokens: slice) -> bool:
        hidden = output.hidden(own_tokens)
        is_finished = start + len(hidden) == len(self.tokens)
        if start == 0:  # it starts again after a preemption
            self._states.clear()

        if self.pooling is None:
            self._states.append(hidden)
        elif self.pooling == "mean":
            self._states.append(hidden.sum(0, keepdims=True))
        elif is_finished:
            self._states.append(hidden[-1:].copy())

        if is_finished:
            self.emit(self)
        return is_finished
