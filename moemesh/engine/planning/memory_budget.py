"""Where all of one GPU's memory goes, by the arithmetic that `load` uses."""

from dataclasses import dataclass, replace

from moemesh.engine.planning import sizing
from moemesh.engine.runtime.memory import gpu_memory_fraction
from moemesh.model.batch import Capacity
from moemesh.model.decoder import Decoder


@dataclass(frozen=True)
class Budget:
    """In bytes. With `free`, the parts add up to `memory`."""

    memory: int
    weights: int
    cache: int  # that the traffic needs
    adapters: int  # kept for them, whether or not any is loaded
    workspace: int  # kept for a step's temporaries
    reserved: int  # outside JAX's share

    @classmethod
    def of(cls, model: Decoder, memory: int, needed: Capacity) -> "Budget":
        """`needed` is for the running sequences alone."""
        share = int(memory * gpu_memory_fraction())
        # `load` adds request slots for the states of cached prefixes, and its page table suits the longest context.
        capacity = replace(
            needed, request_slots=sizing.request_slots_for(model, needed.request_slots), context=model.max_context
        )
        return cls(
            memory=memory,
            weights=sizing.weight_bytes(model),
            cache=sizing.cache_bytes(model, capacity),
            adapters=sizing.adapter_bytes(model, sizing.gpu_lora_rank(model, share)),
            workspace=sizing.workspace_bytes(share),
            reserved=memory - share,
        )

    @property
    def share(self) -> int:
        """What JAX takes."""
        return self.memory - self.reserved

    @property
    def free(self) -> int:
        """Negative if memory is short."""
        return self.share - self.weights - self.cache - self.adapters - self.workspace

    @property
    def holds_weights(self) -> bool:
        return self.free + self.cache >= 0
