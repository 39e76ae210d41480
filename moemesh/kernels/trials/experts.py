"""Trials of a device's routed experts, from the sort to the weighted sum."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moemesh.kernels.experts import Choices, ExpertStacks, expert_sum
from moemesh.kernels.packed import Code
from moemesh.kernels.trials.matmul import operation_of, random_stack
from moemesh.kernels.trials.trial import ROUNDING_TOLERANCE, Trial, noise


def trials(scale: int) -> Iterator[Trial]:
    if scale == 1:
        yield experts_trial(None, "experts", rows=16, top_k=2, slots=4, width=1280, inner=128)
        return
    for phase, rows in {"decode": scale, "prefill": 64 * scale}.items():
        yield experts_trial(None, f"experts, {phase}", rows, 8, 4 * scale, 128 * scale, 48 * scale)
        yield experts_trial("mxfp4", f"experts, {phase}", rows, 2, scale, 224 * scale, 192 * scale)


def experts_trial(code: Code | None, case: str, rows: int, top_k: int, slots: int, width: int, inner: int) -> Trial:
    """Of one more expert than there are slots, so that some pairs are for another device."""
    random = np.random.default_rng(0)
    chosen = random.random((rows, slots + 1)).argsort()[:, :top_k].astype(np.int32) - 1
    weights = random.random(chosen.shape, np.float32)
    gate = random_stack(code, (2, slots, inner, width))
    up = jax.tree.map(lambda array: array[::-1], gate)
    down = random_stack(code, (2, slots, width, inner))

    def run(x: Any, choices: Any, gate: Any, up: Any, down: Any, version: str) -> Any:
        def activation(gate: Any, up: Any) -> Any:
            return jax.nn.silu(gate) * up

        return expert_sum(x, Choices(*choices), ExpertStacks(gate, up, down, activation), jnp.int32(1), version=version)

    pairs = chosen[chosen >= 0]
    expert_bytes = 3 * sum(array.nbytes for array in jax.tree.leaves(gate)) // (2 * slots)
    moved = len(set(pairs)) * expert_bytes + 6 * rows * width
    arguments = noise((rows, width), jnp.bfloat16), (chosen, weights), gate, up, down
    flops = 6 * len(pairs) * width * inner
    return Trial(operation_of(code), f"{code or 'bfloat16'} {case}", run, arguments, moved, flops, ROUNDING_TOLERANCE)
