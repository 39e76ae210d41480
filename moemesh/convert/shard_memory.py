"""The host memory into which a shard is read."""

import ctypes
import math
from collections.abc import Callable
from functools import cache, partial

import jax
import numpy as np

from moemesh.convert.reserve import current_reserve
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.zeros import zeros

ALIGNMENT = 64  # at which a CPU device adopts NumPy's memory without a copy


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A large one is in huge pages, whether it comes from the load's reserve or from NumPy."""
    size = math.prod(shape) * dtype.itemsize
    reserve = current_reserve.get()
    raw = reserve.take(size) if reserve else None
    if raw is None:
        raw = np.zeros(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def device_zeros(
    shape: tuple[int, ...], dtype: np.dtype, device: jax.Device, version: KernelVersion
) -> tuple[np.ndarray, jax.Array]:
    """A new array of a CPU device, and a view through which it can be filled before any program has seen it.

    A program can change this one in place. One that was adopted from NumPy it would first copy, all of it.
    """
    reserve = current_reserve.get()
    if reserve is not None:  # it was made for one device, and would hold the weights' size a second time
        reserve.close()
    allocate = _allocator(shape, dtype, version)
    with jax.default_device(device):
        array = jax.block_until_ready(allocate())
    memory = (ctypes.c_char * array.nbytes).from_address(array.unsafe_buffer_pointer())
    vars(memory)["owner"] = array  # the view keeps `memory` alive, and that the array
    return np.frombuffer(memory, np.uint8).view(dtype).reshape(shape), array


@cache  # so that an update compiles nothing
def _allocator(shape: tuple[int, ...], dtype: np.dtype, version: KernelVersion) -> Callable[[], jax.Array]:
    return jax.jit(partial(zeros, shape, dtype, version=version))
