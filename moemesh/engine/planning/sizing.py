"""Does the model fit, and how large are its cache and its steps? Arithmetic only: nothing is allocated."""

import math
from dataclasses import dataclass

import jax

from moemesh.engine.cache.buffers import state_buffers
from moemesh.engine.planning.host_cache import HostCachePlan, plan_host_cache
from moemesh.engine.planning.page_split import PageSplit
from moemesh.engine.runtime.gpu_shares import GPU_WORKSPACE_SHARE
from moemesh.engine.step.adapter_buffers import adapter_buffers
from moemesh.errors import CapacityError, InputError
from moemesh.model.cache import PAGE_SIZE, CacheKind, Capacity
from moemesh.model.decoder import Decoder, LayeredModel
from moemesh.model.drafter import Drafter
from moemesh.model.runs import pending_buffers
from moemesh.model.weights import weight_buffers
from moemesh.sharding.mesh import MeshShape
from moemesh.type_aliases import PyTree

CPU_STEP_TOKENS = 512
GPU_STEP_TOKENS = 2048
CPU_SEQUENCES = 64
GPU_SEQUENCES = 256
CPU_CACHE_TOKENS = 16384
CPU_MIN_CONTEXT = 4096  # however many rows share the cache
RECURRENT_STATE_SHARE = 0.4  # of what the weights leave: the most that recurrent states take unless asked for
SEQUENCES_PER_SAVED_STATE = 4
WINDOW_SHARE = 0.5  # of the memory for pages: the most that window pages take, unless `max_sequences` asks for more
LORA_RANKS = (64, 32, 16)  # the defaults to choose from
GPU_ADAPTER_POOL_SHARE = 0.015  # of free memory: the most that the adapter pool of the default rank takes


@dataclass(frozen=True)
class Limits:
    """What the user asked for. None leaves the choice to moemesh."""

    max_context: int | None = None
    cache_tokens: int | None = None
    max_batch_tokens: int | None = None
    max_sequences: int | None = None
    lora_rank: int | None = None
    least_lora_rank: int = 0  # for the adapters that are loaded at the start
    memory_bytes: int | None = None  # the most that the weights and the cache may take
    host_cache_tokens: int = 0
    draft_tokens: int = 0  # the most that a sequence guesses at once


@dataclass(frozen=True)
class Sizes:
    """The sizes that an engine runs with."""

    capacity: Capacity
    step_tokens: int  # in each data row
    sequences: int  # that run at once there; any further request slots hold the recurrent states of cached prefixes
    lora_rank: int  # of all loaded adapters together
    entries: int  # in a step of one data row: one for each sequence, and one for each guess
    host_cache: HostCachePlan | None = None


@dataclass(frozen=True)
class _Memory:
    """The memory that the weights and the cache share: that of one GPU, or that of the host for all its CPU devices."""

    model: Decoder
    drafter: Drafter | None
    on_cpu: bool
    context: int  # the tokens that a sequence's page table must reach
    usable: int
    weights: int  # with any drafter's, and any room that is kept for adapters
    is_limited: bool  # whether `usable` is what the user allows, and less than what is free

    @property
    def left_for_cache(self) -> int:
        return self.usable - self.weights

    @property
    def devices(self) -> int:
        """Whose caches it holds."""
        return self.model.target.mesh.devices if self.on_cpu else 1

    def cache_bytes(self, *, pages: int = 0, window_pages: int = 0, request_slots: int = 0) -> int:
        capacity = Capacity(pages, PAGE_SIZE, request_slots, self.context, window_pages)
        return self.devices * cache_bytes(self.model, capacity, self.drafter)


def choose_sizes(
    model: Decoder, limits: Limits, free_bytes: int, *, on_cpu: bool, drafter: Drafter | None = None
) -> Sizes:
    """Chooses the sizes that the user left open. Raises `CapacityError` if the model and its cache cannot fit.

    `free_bytes` is the memory of one GPU, or that of the host, which its CPU devices share.
    """
    if limits.max_context and limits.max_context > model.max_context:
        raise InputError(f"max_context={limits.max_context} is more than the model's {model.max_context} positions")
    context = limits.max_context or model.max_context
    usual_step_tokens = CPU_STEP_TOKENS if on_cpu else GPU_STEP_TOKENS
    step_tokens = limits.max_batch_tokens or usual_step_tokens
    lora_rank = limits.lora_rank
    if lora_rank is None:
        usual_rank = LORA_RANKS[0] if on_cpu else gpu_lora_rank(model, free_bytes)
        lora_rank = max(usual_rank, limits.least_lora_rank)

    usual_sequences = CPU_SEQUENCES if on_cpu else GPU_SEQUENCES
    most_sequences = min(limits.max_sequences or usual_sequences, step_tokens)
    host_cache = host_cache_for(model, drafter, limits.host_cache_tokens, step_tokens, most_sequences)

    usable = free_bytes
    weights = weight_bytes(model, on_cpu=on_cpu)
    if drafter is not None:
        weights += weight_bytes(drafter, on_cpu=on_cpu)
    if not on_cpu:
        usable -= workspace_bytes(free_bytes) + staging_bytes(host_cache)
        weights += adapter_bytes(model, lora_rank)
        if limits.draft_tokens:
            usable -= run_log_bytes(model, most_sequences)
    allowed = usable if limits.memory_bytes is None else min(usable, limits.memory_bytes)
    memory = _Memory(model, drafter, on_cpu, context, allowed, weights, is_limited=allowed < usable)

    sequences = min(_choose_sequences(memory, limits), step_tokens)
    request_slots = request_slots_for(model, sequences)
    split = page_split(model, sequences, step_tokens, drafter)
    pages, window_pages = _choose_pages(memory, limits, split, request_slots)

    cache_tokens = pages * PAGE_SIZE
    if limits.max_context and limits.max_context > cache_tokens:
        rows = model.target.mesh.rows
        raise InputError(
            f"cache_tokens={limits.cache_tokens} cannot hold max_context={limits.max_context} in each of "
            f"{rows} data rows; it must be at least {limits.max_context * rows}"
        )
    capacity = Capacity(pages, PAGE_SIZE, request_slots, min(context, cache_tokens), window_pages)
    entries = max(sequences, min(sequences * (1 + limits.draft_tokens), usual_sequences, step_tokens))
    return Sizes(capacity, step_tokens, sequences, lora_rank, entries, host_cache)


def _choose_sequences(memory: _Memory, limits: Limits) -> int:
    """The sequences that run at once in each data row. Large recurrent states lower the default."""
    usual = CPU_SEQUENCES if memory.on_cpu else GPU_SEQUENCES
    bytes_for_states = int(RECURRENT_STATE_SHARE * memory.left_for_cache)
    states_that_fit = max(bytes_for_states // memory.cache_bytes(request_slots=1), 1)
    return limits.max_sequences or min(usual, states_that_fit)


def _choose_pages(memory: _Memory, limits: Limits, split: PageSplit, request_slots: int) -> tuple[int, int | None]:
    """Each data row's full pages and window pages. By default a GPU's take all that is left, and a CPU's are modest."""
    rows = memory.model.target.mesh.rows
    room = (memory.left_for_cache - memory.cache_bytes(request_slots=request_slots)) // memory.devices

    required = _pages_for(limits.max_context or 1)
    if limits.cache_tokens:
        required = _pages_for(limits.cache_tokens / rows)
    if required > split.pages_that_fit(room, split.fewest_window_pages):
        raise _does_not_fit(memory, required, split.fewest_window_pages(required), request_slots)
    if limits.cache_tokens:
        return required, split.window_pages(room, required)

    affordable = _affordable_pages(split, room, limits, memory.context)
    if memory.on_cpu:
        modest_tokens = max(CPU_CACHE_TOKENS / rows, CPU_MIN_CONTEXT)
        affordable = min(_pages_for(modest_tokens), affordable // 2)
    useful = split.sequences * _pages_for(memory.context)
    pages = max(min(useful, affordable), required)
    return pages, split.window_pages(room, pages)


def _affordable_pages(split: PageSplit, room: int, limits: Limits, context: int) -> int:
    """The full pages that fit in `room` bytes beside an ample window pool.

    Unless `max_sequences` was given, that pool shrinks to its share, and further if the longest context then fits.
    """
    pages = split.pages_that_fit(room, split.ample_window_pages)
    if limits.max_sequences:
        return pages

    most = split.pages_that_fit(room, split.fewest_window_pages)
    own_share = int((1 - WINDOW_SHARE) * room) // split.page_bytes
    pages = max(pages, min(own_share, most))
    if _pages_for(context) <= most:
        return max(pages, _pages_for(context))
    return pages


def _does_not_fit(memory: _Memory, pages: int, window_pages: int, request_slots: int) -> CapacityError:
    cache = memory.cache_bytes(pages=pages, window_pages=window_pages, request_slots=request_slots)
    devices = memory.model.target.mesh.devices
    where = "this machine has" if memory.on_cpu else f"each of the {devices} devices has"
    if memory.left_for_cache > 0:
        advice = "a smaller cache_tokens, max_context or max_sequences"
    else:
        advice = "more devices or a smaller model"
    who_needs = "the model needs" if memory.drafter is None else "with its drafter, the model needs"
    needs = f"{who_needs} {_gib(memory.weights)} of memory for weights and {_gib(cache)} for its cache"
    if memory.is_limited:
        return CapacityError(f"{needs}, but memory_fraction allows {_gib(memory.usable)}; raise it, or use {advice}")
    return CapacityError(f"{needs}, but {where} {_gib(memory.usable)} free; use {advice}")


def page_split(model: Decoder, sequences: int, step_tokens: int, drafter: Drafter | None = None) -> PageSplit:
    """What decides how many window pages go beside the full ones, with the bytes of each on one device."""
    one_page = Capacity(1, PAGE_SIZE, request_slots=0, context=0, window_pages=0)
    one_window_page = Capacity(0, PAGE_SIZE, request_slots=0, context=0, window_pages=1)
    page_bytes = cache_bytes(model, one_page, drafter)
    return PageSplit(model.window, sequences, step_tokens, page_bytes, cache_bytes(model, one_window_page))


def host_cache_for(
    model: Decoder, drafter: Drafter | None, tokens: int, step_tokens: int, sequences: int
) -> HostCachePlan | None:
    """The plan for `host_cache_tokens`, or None if that is 0."""
    if not tokens:
        return None
    buffers = state_buffers(model, Capacity(1, PAGE_SIZE, 1, PAGE_SIZE), drafter)
    mesh = model.target.mesh
    return plan_host_cache(tokens, buffers, mesh, window=model.window, step_tokens=step_tokens, sequences=sequences)


def staging_bytes(host_cache: HostCachePlan | None) -> int:
    """The room that a GPU keeps for what is on its way to and from the host cache."""
    return 0 if host_cache is None else host_cache.sizes.staging_bytes


def request_slots_for(model: Decoder, sequences: int) -> int:
    """One request slot for each running sequence. A recurrent model has more, for the states of cached prefixes."""
    if not model.is_recurrent:
        return sequences
    saved_states = max(sequences // SEQUENCES_PER_SAVED_STATE, 2)
    return sequences + saved_states


def gpu_lora_rank(model: Decoder, free_bytes: int) -> int:
    """The default `lora_rank` on a GPU: the largest that is affordable, or 0."""
    for rank in LORA_RANKS:
        if adapter_pool_bytes(model, rank) <= GPU_ADAPTER_POOL_SHARE * free_bytes:
            return rank
    return 0


def adapter_bytes(model: Decoder, rank: int) -> int:
    """The room that a GPU keeps for adapters: for the pool, which is made with the first, and for its replacement."""
    return 2 * adapter_pool_bytes(model, rank) if rank else 0


def workspace_bytes(free_bytes: int) -> int:
    """The room that a GPU keeps for a step's temporaries."""
    return math.ceil(free_bytes * GPU_WORKSPACE_SHARE)


def run_log_bytes(model: Decoder, sequences: int) -> int:
    """The room that a GPU keeps for what guesses would add to recurrent states, if it is loaded to speculate.

    Otherwise a step has no more entries than sequences. Their logs are a few hundredths of their states, and the
    workspace holds those.
    """
    return _shard_bytes(pending_buffers(model, max(sequences, GPU_SEQUENCES)), model.target.mesh)


def weight_bytes(model: LayeredModel, *, on_cpu: bool = False) -> int:
    """The bytes of the weights on one GPU, or on all CPU devices together, which keep one copy of each shard."""
    mesh = model.target.mesh
    if not on_cpu:
        return _shard_bytes(weight_buffers(model), mesh)
    arrays = [buffer.abstract(mesh) for buffer in weight_buffers(model)]
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def adapter_pool_bytes(model: Decoder, rank: int) -> int:
    """The bytes on one device of a pool of adapters whose ranks add up to `rank`."""
    return _shard_bytes(adapter_buffers(model, rank), model.target.mesh)


def cache_bytes(model: Decoder, capacity: Capacity, drafter: Drafter | None = None) -> int:
    """The bytes on one device of the pages and the request slots."""
    return _shard_bytes(state_buffers(model, capacity, drafter), model.target.mesh)


def cache_bytes_of_kind(model: Decoder, capacity: Capacity, kind: CacheKind) -> int:
    """The part of `cache_bytes` that the layers' arrays of one kind take."""
    buffers = jax.tree.leaves(model.cache_buffers(capacity))
    return _shard_bytes([buffer for buffer in buffers if buffer.kind is kind], model.target.mesh)


def _shard_bytes(buffers: PyTree, mesh: MeshShape) -> int:
    return sum(buffer.shard_bytes(mesh) for buffer in jax.tree.leaves(buffers))


def _pages_for(tokens: float) -> int:
    return math.ceil(tokens / PAGE_SIZE)


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
