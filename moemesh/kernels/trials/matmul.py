"""Trials of the grouped matmul."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from moemesh.kernels.matmul import grouped_matmul
from moemesh.kernels.packed import STORAGE, Code, Encoding, Packed
from moemesh.kernels.trials.trial import LAYER, LAYERS, NOISE_PERIOD, Trial, noise
from moemesh.type_aliases import PyTree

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
    """`sizes` has the rows of each group. A `code` of None stands for bfloat16 weights."""
    groups = len(sizes)
    rows = sum(sizes)
    stack = random_stack(code, (LAYERS, groups, out, depth))
    x = noise((rows + 3, depth), jnp.bfloat16)  # with some rows of padding

    share_read = np.count_nonzero(sizes) / (LAYERS * groups)
    weight_bytes = int(share_read * bytes_of(stack))
    return Trial(
        operation_of(code),
        f"{code or 'bfloat16'} {phase}",
        function=grouped_matmul,
        arguments=(x, [stack], LAYER, np.array(sizes, np.int32)),
        bytes_moved=weight_bytes + rows * (2 * depth + 4 * out),
        flops=2 * rows * out * depth,
    )


def operation_of(code: Code | None) -> str:
    """The field of `Kernels` that chooses the matmul for such weights."""
    return "grouped_matmul" if code is None else "quantized_matmul"


def bytes_of(stack: PyTree) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(stack))


def random_stack(code: Code | None, shape: tuple[int, int, int, int]) -> np.ndarray | Packed:
    """Weights [layers, groups, out, depth] in NumPy arrays, plain or packed."""
    dtype = jnp.dtype(jnp.bfloat16)
    if code is None:
        return noise(shape, dtype)

    layers, groups, out, depth = shape
    storage = STORAGE[code]
    random = np.random.default_rng(0)
    cycle = np.frombuffer(random.bytes(NOISE_PERIOD * 4), storage.dtype)
    if code == "fp8":
        is_nan = (cycle & 0x7F) == 0x7F
        cycle = np.where(is_nan, 0, cycle)
    codes = np.resize(cycle, (layers, groups, out, depth // storage.weights_per_element))

    blocks: dict[Code, tuple[int, int]] = {"fp8": (128, 128), "mxfp4": (1, 32), "int4": (1, 32), "int8": (1, depth)}
    block_height, block_width = blocks[code]
    exponents = random.integers(118, 122, (layers, groups, out // block_height, depth // block_width), np.uint8)
    encoding = Encoding(code, blocks[code], depth, dtype)
    return Packed(codes, _scales(code, exponents), encoding)  # type: ignore[arg-type]


def _scales(code: Code, exponents: np.ndarray) -> np.ndarray:
    """Small scales, of the type that checkpoints have for the code."""
    match code:
        case "mxfp4":
            return exponents
        case "int8":
            # XLA rounds each scaled int8 weight, and the kernels do not. With powers of two that makes no difference.
            return (2.0 ** (exponents - 127.0)).astype(np.float32)
        case "int4":
            return (exponents / 4096).astype(jnp.bfloat16)
        case "fp8":
            return (exponents / 4096).astype(np.float32)
