"""The most that the device at hand can read and multiply in a second."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from moemesh.engine.trials.runner import compile_untuned, time_calls
from moemesh.kernels.trials.trial import noise


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_per_second: float


def measure_ceilings(scale: int) -> Ceilings:
    """Measures the rates of a plain sum and a plain matmul that are too large for any cache."""
    size = 512 * scale
    ones = jnp.ones((2**15 * min(scale, 16), 1024))
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16  # whichever XLA is quickest in
    square = jax.device_put(noise((size, size), dtype))  # a GPU draws less power on constants, and runs faster
    sum_rows = compile_untuned(jax.jit(lambda x: x.sum(1)).lower(ones))
    multiply = compile_untuned(jax.jit(jnp.dot).lower(square, square))

    sum_seconds = time_calls(partial(sum_rows, ones))
    matmul_seconds = time_calls(partial(multiply, square, square))
    return Ceilings(bytes_per_second=ones.nbytes / sum_seconds, flops_per_second=2 * size**3 / matmul_seconds)
