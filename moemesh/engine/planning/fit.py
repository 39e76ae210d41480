"""Whether a model fits one mesh of GPUs, with room for the traffic."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from moemesh.engine.planning.drafter import DrafterBlueprint
from moemesh.engine.planning.host_cache import HostCachePlan
from moemesh.engine.planning.memory_budget import Budget
from moemesh.engine.planning.roofline import Traffic
from moemesh.engine.planning.sizing import GPU_STEP_TOKENS, Limits, Sizes, choose_sizes, host_cache_for, page_split
from moemesh.engine.runtime.gpus import Gpu
from moemesh.errors import CapacityError, InputError
from moemesh.model.cache import PAGE_SIZE, Capacity
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.drafter import Drafter
from moemesh.model.families import build_model
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape


@dataclass(frozen=True)
class Plan:
    """An abstract model on a mesh of one kind of GPU, and the traffic that it is to serve."""

    model: Decoder
    gpu: Gpu
    traffic: Traffic
    memory_fraction: float | None = None
    drafter_blueprint: DrafterBlueprint | None = None
    drafter: Drafter | None = None
    host_cache_tokens: int = 0
    draft_tokens: int = 0  # the most guesses at once, by n-grams too

    @classmethod
    def of(
        cls,
        config: Config,
        target: Target,
        gpu: Gpu,
        traffic: Traffic,
        memory_fraction: float | None = None,
        drafter_blueprint: DrafterBlueprint | None = None,
        host_cache_tokens: int = 0,
        draft_tokens: int = 0,
    ) -> Self:
        """Builds the model, and any drafter, for the target's mesh."""
        model = build_model(config, target)
        if traffic.context > model.max_context:
            raise InputError(f"context={traffic.context} is more than the model's {model.max_context} positions")
        drafter = None if drafter_blueprint is None else drafter_blueprint.build(model)
        return cls(model, gpu, traffic, memory_fraction, drafter_blueprint, drafter, host_cache_tokens, draft_tokens)

    @property
    def mesh(self) -> MeshShape:
        return self.model.target.mesh

    @cached_property
    def needed(self) -> Capacity:
        """The cache that each data row needs for its share of the traffic."""
        sequences = math.ceil(self.traffic.sequences / self.mesh.rows)
        pages = sequences * math.ceil(self.traffic.context / PAGE_SIZE)
        window_pages = page_split(self.model, sequences, GPU_STEP_TOKENS, self.drafter).ample_window_pages(pages)
        return Capacity(pages, PAGE_SIZE, sequences, self.traffic.context, window_pages)

    @cached_property
    def host_cache(self) -> HostCachePlan | None:
        sequences = min(self.needed.request_slots, GPU_STEP_TOKENS)
        return host_cache_for(self.model, self.drafter, self.host_cache_tokens, GPU_STEP_TOKENS, sequences)

    @cached_property
    def budget(self) -> Budget:
        return Budget.of(
            self.model,
            self.gpu.memory,
            self.needed,
            self.memory_fraction,
            self.drafter,
            self.host_cache,
            self.draft_tokens,
        )

    @cached_property
    def sizes(self) -> Sizes | None:
        """The sizes that `load` would choose; None if it would refuse the model."""
        allowed_bytes = self.budget.share - self.budget.workspace
        limits = Limits(
            max_sequences=self.needed.request_slots, memory_bytes=allowed_bytes, draft_tokens=self.draft_tokens
        )
        try:
            return choose_sizes(self.model, limits, self.budget.share, on_cpu=False, drafter=self.drafter)
        except CapacityError:
            return None

    @property
    def problem(self) -> str | None:
        """Why the model or the traffic does not fit; None if both do."""
        budget = self.budget
        if not budget.holds_weights:
            return f"each device is {format_shortfall(-budget.free)} short, and has no room even for its weights"
        if budget.free < 0:
            return f"each device is {format_shortfall(-budget.free)} short; the weights fit, but not the cache"
        sequences = self.needed.request_slots
        if sequences > GPU_STEP_TOKENS:
            return f"each data row would run {sequences:,} sequences, and a step takes {GPU_STEP_TOKENS:,}"
        return None

    @property
    def fits(self) -> bool:
        return self.problem is None


def format_shortfall(missing_bytes: float) -> str:
    """Small amounts are rounded up, so that none reads as zero."""
    if missing_bytes >= 1e9:
        return f"{missing_bytes / 1e9:,.1f} GB"
    return f"{math.ceil(missing_bytes / 1e6)} MB"
