"""Inputs on which each operation's fast version is compared with its XLA version, and timed."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moemesh.errors import one_line
from moemesh.kernels.attention import EntryLayout, paged_attention
from moemesh.kernels.delta_rule import DeltaInputs, delta_rule
from moemesh.kernels.matmul import grouped_matmul
from moemesh.kernels.packed import STORAGE, Code, Encoding, Packed
from moemesh.kernels.plan import plan_dispatch
from moemesh.kernels.route import RouteRule, route
from moemesh.kernels.selection import XLA, Kernels
from moemesh.kernels.sequences import Sequences

PAGE_SIZE = 16
# Of the largest result. Attention on a GPU rounds its weights to bfloat16; the rest differ only in the order of sums.
TOLERANCE, ATTENTION_TOLERANCE = 1e-4, 2**-7

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    operation: str  # a field of `Kernels`
    case: str
    function: Callable[..., Any]  # takes the arguments, and `version`
    arguments: tuple[Any, ...]
    bytes_moved: int = 0  # at the least
    flops: int = 0
    tolerance: float = TOLERANCE
    updates: int | None = None  # the argument that the last result replaces

    def run(self, version: str) -> Any:
        return jax.jit(partial(self.function, version=version))(*self.arguments)

    def error(self, version: str) -> float:
        """The worst difference from the XLA version, as a share of the largest result; NaN if there is one."""
        pairs = zip(*(jax.tree.leaves(jax.device_get(self.run(v))) for v in (version, XLA)), strict=True)
        return float(np.max([np.abs(got - want).max() / np.abs(want).max() for got, want in pairs]))


def failing_kernels(kernels: Kernels, device: Any) -> list[str]:
    """The operations whose fast version does not run, or disagrees, on a small input."""
    failed: list[str] = []
    with jax.default_device(device), jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        for trial in trials(scale=1):
            version = getattr(kernels, trial.operation)
            if version == XLA or trial.operation in failed:
                continue
            try:
                error = trial.error(version)
                problem = None if error <= trial.tolerance else f"differs from its XLA version by {error:.2g}"
            except Exception as failure:  # lowering, the assembler and the driver each have their own
                problem = f"failed ({one_line(failure)})"
            if problem:
                logger.warning("The %s kernel %s on %s; XLA replaces it.", trial.operation, problem, trial.case)
                failed.append(trial.operation)
    return failed


def trials(scale: int) -> Iterator[Trial]:
    """A scale of 1 is enough to check a kernel, and 16 to keep a GPU busy."""
    random = np.random.default_rng(0)
    logits, rule = random.standard_normal((4 * scale, 896), np.float32), RouteRule(16, "sigmoid", scale=2.5)
    yield Trial("route", "896 experts", partial(route, rule=rule), (logits,), logits.nbytes)
    slots = np.argsort(logits)[:, :16].astype(np.int32)
    yield Trial("plan", "32 devices", partial(plan_dispatch, devices=32, slots_per_device=28), (slots,), slots.nbytes)
    codes: list[Code | None] = [None, *STORAGE]
    for code in codes:
        yield matmul_trial(code, "decode", [3, 0, 6, 1] * scale, 128 * scale, 512 * min(scale, 8))
        if scale > 1 or code is None:
            yield matmul_trial(
                code, "prefill", [16 * scale + 125, 16 * scale + 99] * scale, 128 * scale, 512 * min(scale, 8)
            )
    decodes, chunks = (
        [(1, 530 + 100 * scale), (1, 7)] + [(1, 256 * scale)] * (4 * scale - 4),
        [(19 * scale, 80 * scale)] * scale,
    )
    for name, shape in {
        "GQA": (min(scale, 4), 8, 128, EntryLayout(128, 128)),
        "MLA": (1, 12, 576, EntryLayout(0, 512)),
    }.items():
        for phase, lengths in (
            {"decode": decodes, "prefill": chunks}.items() if scale > 1 else [("mixed", decodes + chunks)]
        ):
            yield attention_trial(f"{name} {phase}", lengths, *shape)
    yield delta_trial(sequences=2 * scale, heads=3 * scale)


def matmul_trial(code: Code | None, phase: str, sizes: list[int], out: int, depth: int) -> Trial:
    shape, dtype = (2, len(sizes), out, depth), jnp.dtype(jnp.bfloat16)
    stack: Any = _noise(shape, dtype)
    if code:
        storage, per_element = STORAGE[code]
        block = {"fp8": (128, 128), "int8": (1, depth)}.get(code, (1, 32))
        random = np.random.default_rng(0)
        words = np.frombuffer(random.bytes(100_003 * 4), storage)
        codes = np.resize(
            np.where(words & 0x7F == 0x7F, 0, words) if code == "fp8" else words, (*shape[:3], depth // per_element)
        )
        exponents = random.integers(118, 122, (*shape[:2], out // block[0], depth // block[1]), np.uint8)
        # XLA rounds each scaled int8 weight, and the kernels do not. With powers of two that makes no difference.
        floats = 2.0 ** (exponents - 127.0) if code == "int8" else exponents / 4096
        scales = exponents if code == "mxfp4" else floats.astype(dtype if code == "int4" else "float32")
        stack = Packed(codes, scales, Encoding(code, block, depth, dtype))  # type: ignore[arg-type]
    rows, share_read = sum(sizes), np.count_nonzero(sizes) / (2 * len(sizes))
    moved = int(share_read * sum(array.nbytes for array in jax.tree.leaves(stack))) + rows * (2 * depth + 4 * out)
    arguments = _noise((rows + 3, depth), dtype), [stack], np.int32(1), np.array(sizes, np.int32)
    operation = "quantized_matmul" if code else "grouped_matmul"
    return Trial(operation, f"{code or 'bfloat16'} {phase}", grouped_matmul, arguments, moved, 2 * rows * out * depth)


def attention_trial(
    case: str, lengths: list[tuple[int, int]], kv_heads: int, heads: int, key_width: int, layout: EntryLayout
) -> Trial:
    """`lengths` has each sequence's queries, and its tokens in all."""
    sequences, entry = _sequences(lengths), max(key_width, layout.value_start + layout.value_width)
    queries = _noise((len(sequences.owners), kv_heads, heads, key_width), jnp.bfloat16).astype(np.float32) / 16
    cache = _noise((2, sequences.page_table.size, PAGE_SIZE, kv_heads, entry), jnp.bfloat16)
    pairs = sum(count * (2 * length - count + 1) // 2 for count, length in lengths)
    moved, flops = (
        int(sequences.length.sum()) * kv_heads * entry * 2,
        2 * pairs * kv_heads * heads * (key_width + layout.value_width),
    )
    function = partial(paged_attention, layout=layout)
    return Trial(
        "attention", case, function, (queries, cache, np.int32(1), sequences), moved, flops, ATTENTION_TOLERANCE
    )


def delta_trial(sequences: int, heads: int, width: int = 128) -> Trial:
    q, k, v, decay = _noise((4, sequences, heads, width), np.float32) / 8
    inputs = DeltaInputs(q, k, v, -np.abs(decay), np.abs(decay[..., :1]))
    states = _noise((2, sequences, heads, width, width), np.float32)
    arguments = inputs, states, np.int32(1), _sequences([(1, 1 + number) for number in range(sequences)])
    return Trial("delta_rule", "decode", delta_rule, arguments, states.nbytes, updates=1)


def _sequences(lengths: list[tuple[int, int]]) -> Any:
    (queries, length), count = np.array(lengths).T, len(lengths)
    pages = np.random.default_rng(0).permutation(count * -(-length.max() // PAGE_SIZE)).reshape(count, -1)
    seats, owners = np.arange(count)[::-1], np.repeat(np.arange(count), queries)
    fields = count, np.sum(queries == 1), np.cumsum(queries) - queries, queries, length, seats, pages, owners
    return Sequences._make(np.array(field, np.int32) for field in fields)


def _noise(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A long cycle of normal numbers, which is much quicker to make than as many fresh ones."""
    return np.resize(np.random.default_rng(len(shape)).standard_normal(100_003).astype(dtype), shape)
