"""A trial, and the inputs that several of them need."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from moemesh.kernels.attention import FP8
from moemesh.kernels.rounding import ceil_div
from moemesh.kernels.selection import XLA, KernelVersion
from moemesh.kernels.sequences import Sequences
from moemesh.type_aliases import PyTree

PAGE_SIZE = 16
LAYERS = 2  # of every stack of weights or caches
LAYER = np.int32(1)  # that trials use, so that a kernel which ignores the index is caught
TOLERANCE = 1e-4  # of the largest result, for versions that differ only in the order of their sums
ROUNDING_TOLERANCE = 2**-7  # for those that round to bfloat16 on the way
NOISE_PERIOD = 100_003  # a prime, so that the cycle lines up with no shape

type Lengths = list[tuple[int, int]]  # for each sequence: its queries in the batch, and its tokens in all


@dataclass(frozen=True)
class Trial:
    """One operation with its inputs. They are NumPy arrays, so that making a trial needs no device."""

    operation: str  # a field of `Kernels`
    case: str
    function: Callable[..., PyTree]  # takes the arguments, and `version`
    arguments: tuple[PyTree, ...]
    bytes_moved: int = 0  # at the least
    flops: int = 0
    tolerance: float = TOLERANCE
    updates: int | None = None  # the index of the argument that the last result replaces

    def run(self, version: KernelVersion) -> PyTree:
        program = jax.jit(partial(self.function, version=version))
        return program(*self.arguments)

    def error(self, version: KernelVersion) -> float:
        """The `difference` between that version's results and XLA's."""
        got = jax.device_get(self.run(version))
        want = jax.device_get(self.run(XLA))
        return difference(got, want)


def difference(got: PyTree, want: PyTree) -> float:
    """The largest error in any array of two trees, relative to that array's largest finite value; NaN if one is."""
    errors = []
    for got_array, want_array in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        exact = np.float64 if want_array.dtype.kind in "iu" else np.float32
        got_array = np.asarray(got_array, exact)
        want_array = np.asarray(want_array, exact)
        with np.errstate(invalid="ignore", divide="ignore"):
            gap = np.abs(got_array - want_array).max(where=got_array != want_array, initial=0)
            largest = np.abs(want_array).max(where=np.isfinite(want_array), initial=0)
            errors.append(gap / largest)
    return float(np.max(errors))


def make_sequences(lengths: Lengths) -> Sequences:
    """A batch with no padding, whose pages are shuffled and whose request slots are in reverse."""
    query_lens, seq_lens = np.array(lengths).T
    count = len(lengths)
    pages_each = ceil_div(int(seq_lens.max()), PAGE_SIZE)
    pages = np.random.default_rng(0).permutation(count * pages_each)
    return Sequences(
        sequence_count=_int32(count),
        decode_count=_int32(np.sum(query_lens == 1)),
        query_starts=_int32(np.cumsum(query_lens) - query_lens),
        query_lens=_int32(query_lens),
        seq_lens=_int32(seq_lens),
        request_slots=_int32(np.arange(count)[::-1]),
        page_table=_int32(pages.reshape(count, -1)),
        sequence_ids=_int32(np.repeat(np.arange(count), query_lens)),
    )


def _int32(values: ArrayLike) -> Any:
    """A NumPy array, for a field that is typed as a JAX array."""
    return np.array(values, np.int32)


def noise(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """A long cycle of normal numbers, which is much quicker to make than as many fresh ones."""
    cycle = np.random.default_rng(len(shape)).standard_normal(NOISE_PERIOD)
    return np.resize(cycle.astype(dtype), shape)


def cache_noise(shape: tuple[int, ...], *, is_fp8: bool) -> np.ndarray:
    """A cache of attention's entries."""
    return noise(shape, jnp.float8_e4m3fn).view(FP8) if is_fp8 else noise(shape, jnp.bfloat16)
