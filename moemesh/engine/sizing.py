"""Does the model fit, and how large are its cache and its steps? Arithmetic only: nothing is allocated."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import jax

from moemesh import checks
from moemesh.engine.step import memory_buffers
from moemesh.errors import CapacityError, InputError
from moemesh.model.batch import PAGE_SIZE, Capacity
from moemesh.model.decoder import Decoder
from moemesh.model.weights import Buffer, weight_buffers
from moemesh.sharding.mesh import MeshShape

CPU_CACHE_TOKENS = 16384
CPU_CONTEXT_AT_LEAST = 4096  # however many rows share the cache
SEATS_SHARE = 0.4  # of what the weights leave: the most that recurrent states take unless asked for
GPU_WORKSPACE_SHARE = 0.08  # of free memory, kept for a step's temporaries


@dataclass(frozen=True)
class Limits:
    """What the user asked for. None leaves the choice to moemesh."""

    max_context: int | None = None
    cache_tokens: int | None = None
    max_batch_tokens: int | None = None
    max_sequences: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                checks.integer(name, value, 1, 2**16 if name in ("max_batch_tokens", "max_sequences") else 2**31 - 1)


@dataclass(frozen=True)
class Sizes:
    capacity: Capacity
    max_context: int
    step_tokens: int  # in each data row

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.max_context // self.capacity.page_size)


def choose_sizes(model: Decoder, limits: Limits, free_bytes: int, *, on_cpu: bool) -> Sizes:
    """`free_bytes` is the memory of one GPU, or that of the host, which its CPU devices share."""
    mesh = model.target.mesh
    if limits.max_context and limits.max_context > model.max_context:
        raise InputError(f"max_context={limits.max_context} is more than the model's {model.max_context} positions")
    context = limits.max_context or model.max_context
    step_tokens = limits.max_batch_tokens or (512 if on_cpu else 2048)

    def cache_bytes(pages: int, seats: int) -> int:
        buffers = jax.tree.leaves(memory_buffers(model, Capacity(pages, PAGE_SIZE, seats)))
        return sum(buffer.shard_bytes(mesh) for buffer in buffers) * (mesh.devices if on_cpu else 1)

    weight_bytes = _weight_bytes(weight_buffers(model), mesh, on_cpu)
    room = free_bytes if on_cpu else int(free_bytes * (1 - GPU_WORKSPACE_SHARE))
    seats_that_fit = max(int(SEATS_SHARE * (room - weight_bytes)) // cache_bytes(0, 1), 1)
    seats = min(limits.max_sequences or min(64 if on_cpu else 256, seats_that_fit), step_tokens)
    pages_that_fit = (room - weight_bytes - cache_bytes(0, seats)) // cache_bytes(1, 0)
    if limits.cache_tokens:
        pages = least = _pages(limits.cache_tokens / mesh.rows)
    else:
        least = _pages(limits.max_context or 1)
        modest = _pages(max(CPU_CACHE_TOKENS / mesh.rows, CPU_CONTEXT_AT_LEAST))
        pages = min(seats * _pages(context), min(modest, pages_that_fit // 2) if on_cpu else pages_that_fit)
    if least > pages_that_fit:
        where = "this machine has" if on_cpu else f"each of the {mesh.devices} devices has"
        advice = (
            "a smaller cache_tokens, max_context or max_sequences"
            if room > weight_bytes
            else "more devices or a smaller model"
        )
        raise CapacityError(
            f"the model needs {_gib(weight_bytes)} of memory for weights and {_gib(cache_bytes(least, seats))} for its "
            f"cache, but {where} {_gib(room)} free; use {advice}"
        )
    pages = max(pages, least)
    if limits.max_context and limits.max_context > pages * PAGE_SIZE:
        raise InputError(
            f"cache_tokens={limits.cache_tokens} cannot hold max_context={limits.max_context} in each of "
            f"{mesh.rows} data rows; it must be at least {limits.max_context * mesh.rows}"
        )
    return Sizes(Capacity(pages, PAGE_SIZE, seats), min(context, pages * PAGE_SIZE), step_tokens)


def _weight_bytes(buffers: Iterable[Buffer], mesh: MeshShape, on_cpu: bool) -> int:
    if on_cpu:  # devices that hold the same shard share its memory
        return sum(math.prod(buffer.abstract(mesh).shape) * buffer.dtype.itemsize for buffer in buffers)
    return sum(buffer.shard_bytes(mesh) for buffer in buffers)


def _pages(tokens: float) -> int:
    return math.ceil(tokens / PAGE_SIZE)


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
