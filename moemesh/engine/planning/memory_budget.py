"""Where all of one GPU's memory goes, by the arithmetic that `load` uses."""

from dataclasses import dataclass, replace
from typing import Self

from moemesh.engine.planning import sizing
from moemesh.engine.planning.host_cache import HostCachePlan
from moemesh.engine.runtime.memory import gpu_memory_fraction
from moemesh.model.cache import CacheKind, Capacity
from moemesh.model.decoder import Decoder
from moemesh.model.drafter import Drafter


@dataclass(frozen=True)
class Budget:
    """One GPU's memory and its parts, in bytes. Together with `free`, the five main parts add up to `memory`."""

    memory: int
    weights: int
    drafter: int  # of those weights, the drafter's
    cache: int  # that the traffic needs
    windows: int  # of that cache, the window pages
    states: int  # and the recurrent states
    adapters: int  # kept for them, whether or not any is loaded
    workspace: int  # kept for a step's temporaries, and for copies to and from the host cache
    reserved: int  # outside JAX's share

    @classmethod
    def of(
        cls,
        model: Decoder,
        memory: int,
        needed: Capacity,
        memory_fraction: float | None,
        drafter: Drafter | None = None,
        host_cache: HostCachePlan | None = None,
        draft_tokens: int = 0,
    ) -> Self:
        """Divides a GPU's `memory`. `needed` is the cache of the running sequences alone."""
        share = int(memory * gpu_memory_fraction(memory_fraction))
        workspace = sizing.workspace_bytes(share) + sizing.staging_bytes(host_cache)
        if draft_tokens:
            workspace += sizing.run_log_bytes(model, needed.request_slots)
        if memory_fraction is not None:  # steps have whatever that leaves of JAX's share
            workspace = max(workspace, share - int(memory_fraction * memory))
        # `load` adds request slots for the states of cached prefixes, and its page table suits the longest context.
        request_slots = sizing.request_slots_for(model, needed.request_slots)
        capacity = replace(needed, request_slots=request_slots, context=model.max_context)
        lora_rank = sizing.gpu_lora_rank(model, share)
        drafter_bytes = 0 if drafter is None else sizing.weight_bytes(drafter)
        return cls(
            memory=memory,
            weights=sizing.weight_bytes(model) + drafter_bytes,
            drafter=drafter_bytes,
            cache=sizing.cache_bytes(model, capacity, drafter),
            windows=sizing.cache_bytes_of_kind(model, capacity, CacheKind.WINDOW),
            states=sizing.cache_bytes_of_kind(model, capacity, CacheKind.STATE),
            adapters=sizing.adapter_bytes(model, lora_rank),
            workspace=workspace,
            reserved=memory - share,
        )

    @property
    def share(self) -> int:
        """The part of the memory that JAX takes."""
        return self.memory - self.reserved

    @property
    def free(self) -> int:
        """What is left of JAX's share. It is negative if memory is short."""
        return self.share - self.weights - self.cache - self.adapters - self.workspace

    @property
    def holds_weights(self) -> bool:
        """Whether everything but the cache fits."""
        return self.free + self.cache >= 0


def note_on_fraction(memory_fraction: float, free_bytes: int, card_bytes: int) -> str | None:
    """Says so if the weights and the cache cannot have `memory_fraction` of a GPU on which JAX has `free_bytes`."""
    possible = (free_bytes - sizing.workspace_bytes(free_bytes)) / card_bytes
    if memory_fraction < possible + 0.005:
        return None
    return (
        f"The weights and the cache get {possible:.2f} of each GPU, and not memory_fraction={memory_fraction:g}: JAX "
        f"has {free_bytes / card_bytes:.2f} free, and steps need room in that. XLA_PYTHON_CLIENT_MEM_FRACTION sets "
        "JAX's share, before JAX starts."
    )
