"""Trials of the grouped matmul."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moemesh.kernels.matmul import grouped_matmul
from moemesh.kernels.packed import STORAGE, Code, Encoding, Packed
from moemesh.kernels.trials.trial import Trial, noise

DEPTH = 2560  # ten of the longest steps, so that each kernel refills all its stages


def trials(scale: int) -> Iterator[Trial]:
    yield matmul_trial(None, "dense decode", [13], 256 * scale, DEPTH)
    yield matmul_trial(None, "dense prefill", [128 * scale + 125], 256 * scale, DEPTH)
    codes: list[Code | None] = [None, *STORAGE]
    for code in codes:
        yield matmul_trial(code, "decode", [3, 0, 6, 1] * scale, 128 * scale, DEPTH)
        if scale > 1 or code is None:
            yield matmul_trial(code, "prefill", [16 * scale + 125, 16 * scale + 99] * scale, 128 * scale, DEPTH)


def matmul_trial(code: Code | None, phase: str, sizes: list[int], out: int, depth: int) -> Trial:
    stack = random_stack(code, (2, len(sizes), out, depth))
    rows = sum(sizes)
    share_read = np.count_nonzero(sizes) / (2 * len(sizes))
    moved = int(share_read * sum(array.nbytes for array in jax.tree.leaves(stack))) + rows * (2 * depth + 4 * out)
    arguments = noise((rows + 3, depth), jnp.bfloat16), [stack], np.int32(1), np.array(sizes, np.int32)
    case = f"{code or 'bfloat16'} {phase}"
    return Trial(operation_of(code), case, grouped_matmul, arguments, moved, 2 * rows * out * depth)


def operation_of(code: Code | None) -> str:
    return "quantized_matmul" if code else "grouped_matmul"


def random_stack(code: Code | None, shape: tuple[int, int, int, int]) -> Any:
    """[layers, groups, out, depth]"""
    dtype = jnp.dtype(jnp.bfloat16)
    if code is None:
        return noise(shape, dtype)
    out, depth = shape[2:]
    storage, per_element = STORAGE[code]
    block = {"fp8": (128, 128), "int8": (1, depth)}.get(code, (1, 32))
    random = np.random.default_rng(0)
    words = np.frombuffer(random.bytes(100_003 * 4), storage)
    if code == "fp8":
        words = np.where(words & 0x7F == 0x7F, 0, words)  # no NaN
    codes = np.resize(words, (*shape[:3], depth // per_element))
    exponents = random.integers(118, 122, (*shape[:2], out // block[0], depth // block[1]), np.uint8)
    # XLA rounds each scaled int8 weight, and the kernels do not. With powers of two that makes no difference.
    floats = 2.0 ** (exponents - 127.0) if code == "int8" else exponents / 4096
    scales = exponents if code == "mxfp4" else floats.astype(dtype if code == "int4" else "float32")
    return Packed(codes, scales, Encoding(code, block, depth, dtype))  # type: ignore[arg-type]
