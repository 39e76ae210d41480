"""Trials of a device's routed experts, from the sort to the weighted sum."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moemesh.kernels.experts import Choices, ExpertStacks, expert_sum
from moemesh.kernels.packed import Code, Stack
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.trials.matmul import bytes_of, operation_of, random_stack
from moemesh.kernels.trials.trial import LAYERS, ROUNDING_TOLERANCE, Trial, noise


def trials(scale: int) -> Iterator[Trial]:
    if scale == 1:
        yield experts_trial(None, "experts", rows=16, top_k=2, slots=4, width=1280, inner=128)
        return
    for phase, rows in {"decode": scale, "prefill": 64 * scale}.items():
        case = f"experts, {phase}"
        yield experts_trial(None, case, rows, top_k=8, slots=4 * scale, width=128 * scale, inner=48 * scale)
        yield experts_trial("mxfp4", case, rows, top_k=2, slots=scale, width=224 * scale, inner=192 * scale)


def experts_trial(code: Code | None, case: str, rows: int, top_k: int, slots: int, width: int, inner: int) -> Trial:
    """The rows choose among one more expert than there are slots, so that some pairs are for another device."""
    random = np.random.default_rng(0)
    shuffled = random.random((rows, slots + 1)).argsort()
    chosen = shuffled[:, :top_k].astype(np.int32) - 1
    weights = random.random(chosen.shape, np.float32)
    x = noise((rows, width), jnp.bfloat16)
    gate = random_stack(code, (LAYERS, slots, inner, width))
    up = jax.tree.map(lambda array: array[::-1], gate)  # the other layer's, so that it differs
    down = random_stack(code, (LAYERS, slots, width, inner))

    own_pairs = chosen[chosen >= 0]
    bytes_per_expert = 3 * bytes_of(gate) // (LAYERS * slots)
    return Trial(
        operation_of(code),
        f"{code or 'bfloat16'} {case}",
        function=_run,
        arguments=(x, chosen, weights, gate, up, down),
        bytes_moved=len(set(own_pairs)) * bytes_per_expert + 6 * rows * width,
        flops=6 * len(own_pairs) * width * inner,
        tolerance=ROUNDING_TOLERANCE,
    )


def _run(x: Array, slots: Array, weights: Array, gate: Stack, up: Stack, down: Stack, version: KernelVersion) -> Array:
    stacks = ExpertStacks(gate, up, down, _swiglu)
    return expert_sum(x, Choices(slots, weights), stacks, jnp.int32(1), version=version)


def _swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up
