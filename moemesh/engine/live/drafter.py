"""The weights of an engine's drafter, and what an update does with them."""

from collections.abc import Iterable

from moemesh.convert.matching import Binding
from moemesh.engine.step.programs import weight_arrays
from moemesh.model.drafter import Drafter
from moemesh.model.heads.head import DraftHead
from moemesh.sharding.placement import Placement


class LiveDrafter:
    """One process's share of a draft head or a draft model. Its experts never move, and adapters never reach it."""

    def __init__(self, module: Drafter, bindings: list[Binding], placement: Placement, *, is_apart: bool) -> None:
        self.module = module
        self.bindings = bindings
        self.placement = placement
        self.is_apart = is_apart  # whether it came from `draft_model`, and not from the model's own checkpoint
        self.arrays = weight_arrays(module)  # as the programs take them

    def head_among(self, tensors: Iterable[str]) -> DraftHead | None:
        """The head, if an update has tensors under its names. A draft model has the same names as the model."""
        head = self.module
        if isinstance(head, DraftHead) and any(map(head.owns, tensors)):
            return head
        return None
