"""How much memory the devices have, and how much of it is free."""

import math
import os
from collections.abc import Sequence

import jax

from moemesh import checks
from moemesh.convert.reserve import current_reserve
from moemesh.engine.runtime.gpu_shares import jax_share_for
from moemesh.engine.runtime.gpus import GPUS
from moemesh.engine.runtime.host_memory import total_host_memory, unused_host_memory
from moemesh.errors import InputError, brief
from moemesh.type_aliases import PyTree


def free_memory(devices: Sequence[jax.Device]) -> int:
    """The bytes that are free on the fullest GPU. CPU devices share the host's memory, so for them it is the host's."""
    if devices[0].platform == "cpu":
        return free_host_memory()
    return min(_free_gpu_memory(device) for device in devices)


def total_memory(devices: Sequence[jax.Device]) -> int:
    """The bytes of the smallest GPU, with those outside JAX's share. For CPU devices, the host's or its container's."""
    if devices[0].platform == "cpu":
        return total_host_memory()
    return min(_total_gpu_memory(device) for device in devices)


def gpu_memory_fraction(memory_fraction: float | None = None) -> float:
    """The share of each GPU that JAX takes in a process with this environment, and this argument of `load`."""
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        text = os.environ.get(name)
        if not text:
            continue
        try:
            fraction = float(text)
        except ValueError:
            raise InputError(f"{name} must be a number, not {brief(text)}") from None
        checks.number(name, fraction, 0, 1e3, above=True)
        return min(fraction, 1.0)  # any more is the host's, as unified memory
    return jax_share_for(memory_fraction)


def bytes_per_device(arrays: PyTree) -> int:
    """The bytes that each device holds of a tree of sharded arrays, which may be abstract."""
    total = 0
    for array in jax.tree.leaves(arrays):
        shard_shape = array.sharding.shard_shape(array.shape)
        total += math.prod(shard_shape) * array.dtype.itemsize
    return total


def free_host_memory() -> int:
    """What a load has reserved for its weights counts as free until they are in it."""
    reserve = current_reserve.get()
    return unused_host_memory() + (reserve.spare_bytes if reserve else 0)


def _total_gpu_memory(device: jax.Device) -> int:
    try:
        return _card_memory(device)
    except InputError:
        limit = (device.memory_stats() or {}).get("bytes_limit", 0)
        if limit <= 0:
            raise
        return int(limit / gpu_memory_fraction())


def _free_gpu_memory(device: jax.Device) -> int:
    """Some allocators keep no statistics, or only a few. What they leave out is worked out here."""
    stats = device.memory_stats() or {}
    limit = stats.get("bytes_limit", 0)
    if limit <= 0:
        limit = int(_card_memory(device) * gpu_memory_fraction())

    in_use = stats.get("bytes_in_use")
    if in_use is None:
        arrays = [array for array in jax.live_arrays() if _is_on(device, array)]
        in_use = bytes_per_device(arrays)
    return limit - in_use


def _is_on(device: jax.Device, array: jax.Array) -> bool:
    return any(holder is device for holder in array.sharding.device_set)


def _card_memory(device: jax.Device) -> int:
    reported = getattr(device, "device_memory_bytes_limit", 0)
    if reported > 0:
        return reported
    kind = getattr(device, "device_kind", "GPU")
    for gpu in GPUS.values():
        if gpu.name == kind:
            return gpu.memory
    raise InputError(
        f"JAX does not say how much memory this {kind} has, so the cache cannot be sized; unset "
        "XLA_PYTHON_CLIENT_ALLOCATOR to use the default allocator, which does"
    )
