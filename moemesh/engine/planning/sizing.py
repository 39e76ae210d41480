"""Does the model fit, and how large are its cache and its steps? Arithmetic only: nothing is allocated."""

import math
from dataclasses import dataclass

import jax

from moemesh import checks
from moemesh.defaults import MAX_RANK
from moemesh.engine.cache.buffers import memory_buffers
from moemesh.engine.step.adapter_buffers import adapter_buffers
from moemesh.errors import CapacityError, InputError
from moemesh.model.batch import PAGE_SIZE, Capacity
from moemesh.model.decoder import Decoder
from moemesh.model.weights import weight_buffers

CPU_STEP_TOKENS = 512
GPU_STEP_TOKENS = 2048
CPU_CACHE_TOKENS = 16384
CPU_CONTEXT_AT_LEAST = 4096  # however many rows share the cache
RECURRENT_STATE_SHARE = 0.4  # of what the weights leave: the most that recurrent states take unless asked for
SEQUENCES_PER_SAVED_STATE = 4
LORA_RANKS = (64, 32, 16)
GPU_ADAPTER_POOL_SHARE = 0.015  # of free memory: the most that the adapter pool of the default rank takes
GPU_WORKSPACE_SHARE = 0.08  # of free memory, kept for a step's temporaries


@dataclass(frozen=True)
class Limits:
    """What the user asked for. None leaves the choice to moemesh."""

    max_context: int | None = None
    cache_tokens: int | None = None
    max_batch_tokens: int | None = None
    max_sequences: int | None = None
    lora_rank: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and name == "lora_rank":
                checks.integer(name, value, 0, MAX_RANK)
            elif value is not None:
                checks.integer(name, value, 1, 2**16 if name in ("max_batch_tokens", "max_sequences") else 2**31 - 1)


@dataclass(frozen=True)
class Sizes:
    capacity: Capacity
    step_tokens: int  # in each data row
    sequences: int  # that run at once there; any further request slots hold the recurrent states of cached prefixes
    lora_rank: int  # of all loaded adapters together


def choose_sizes(model: Decoder, limits: Limits, free_bytes: int, *, on_cpu: bool) -> Sizes:
    """`free_bytes` is the memory of one GPU, or that of the host, which its CPU devices share."""
    mesh = model.target.mesh
    if limits.max_context and limits.max_context > model.max_context:
        raise InputError(f"max_context={limits.max_context} is more than the model's {model.max_context} positions")
    context = limits.max_context or model.max_context
    step_tokens = limits.max_batch_tokens or (CPU_STEP_TOKENS if on_cpu else GPU_STEP_TOKENS)

    def cache_of(pages: int, request_slots: int) -> int:
        return cache_bytes(model, Capacity(pages, PAGE_SIZE, request_slots, context)) * (mesh.devices if on_cpu else 1)

    lora_rank = limits.lora_rank
    if lora_rank is None:
        lora_rank = LORA_RANKS[0] if on_cpu else gpu_lora_rank(model, free_bytes)
    weights = weight_bytes(model, on_cpu=on_cpu) + (0 if on_cpu else adapter_bytes(model, lora_rank))
    room = free_bytes - (0 if on_cpu else workspace_bytes(free_bytes))
    request_slots_that_fit = max(int(RECURRENT_STATE_SHARE * (room - weights)) // cache_of(0, 1), 1)
    sequences = min(limits.max_sequences or min(64 if on_cpu else 256, request_slots_that_fit), step_tokens)
    request_slots = request_slots_for(model, sequences)
    pages_that_fit = (room - weights - cache_of(0, request_slots)) // cache_of(1, 0)
    if limits.cache_tokens:
        pages = least = _pages(limits.cache_tokens / mesh.rows)
    else:
        least = _pages(limits.max_context or 1)
        modest = _pages(max(CPU_CACHE_TOKENS / mesh.rows, CPU_CONTEXT_AT_LEAST))
        pages = min(sequences * _pages(context), min(modest, pages_that_fit // 2) if on_cpu else pages_that_fit)
    if least > pages_that_fit:
        where = "this machine has" if on_cpu else f"each of the {mesh.devices} devices has"
        advice = (
            "a smaller cache_tokens, max_context or max_sequences"
            if room > weights
            else "more devices or a smaller model"
        )
        raise CapacityError(
            f"the model needs {_gib(weights)} of memory for weights and {_gib(cache_of(least, request_slots))} for its "
            f"cache, but {where} {_gib(room)} free; use {advice}"
        )
    pages = max(pages, least)
    if limits.max_context and limits.max_context > pages * PAGE_SIZE:
        raise InputError(
            f"cache_tokens={limits.cache_tokens} cannot hold max_context={limits.max_context} in each of "
            f"{mesh.rows} data rows; it must be at least {limits.max_context * mesh.rows}"
        )
    return Sizes(
        Capacity(pages, PAGE_SIZE, request_slots, min(context, pages * PAGE_SIZE)), step_tokens, sequences, lora_rank
    )


def request_slots_for(model: Decoder, sequences: int) -> int:
    """A recurrent model has more than its running sequences need, for the states of cached prefixes."""
    return sequences + (max(sequences // SEQUENCES_PER_SAVED_STATE, 2) if model.is_recurrent else 0)


def gpu_lora_rank(model: Decoder, free_bytes: int) -> int:
    """The default: the largest that is affordable, or 0."""
    affordable = (rank for rank in LORA_RANKS if adapter_pool_bytes(model, rank) <= GPU_ADAPTER_POOL_SHARE * free_bytes)
    return next(affordable, 0)


def adapter_bytes(model: Decoder, rank: int) -> int:
    """The adapter pool is made with the first adapter. A GPU must keep room for it, and for its successor."""
    return 2 * adapter_pool_bytes(model, rank) if rank else 0


def workspace_bytes(free_bytes: int) -> int:
    return math.ceil(free_bytes * GPU_WORKSPACE_SHARE)


def weight_bytes(model: Decoder, *, on_cpu: bool = False) -> int:
    """On one GPU, or on all CPU devices together: those that hold the same shard share its memory."""
    mesh = model.target.mesh
    buffers = weight_buffers(model)
    if on_cpu:
        return sum(math.prod(buffer.abstract(mesh).shape) * buffer.dtype.itemsize for buffer in buffers)
    return sum(buffer.shard_bytes(mesh) for buffer in buffers)


def adapter_pool_bytes(model: Decoder, rank: int) -> int:
    return sum(buffer.shard_bytes(model.target.mesh) for buffer in jax.tree.leaves(adapter_buffers(model, rank)))


def cache_bytes(model: Decoder, capacity: Capacity) -> int:
    """On one device."""
    return sum(buffer.shard_bytes(model.target.mesh) for buffer in jax.tree.leaves(memory_buffers(model, capacity)))


def _pages(tokens: float) -> int:
    return math.ceil(tokens / PAGE_SIZE)


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
