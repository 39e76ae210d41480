"""The weights of an engine's drafter, and what an update does with them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from jax import Array

from moemesh.convert.matching import Binding, possible_bindings
from moemesh.convert.safetensors import Tensor
from moemesh.engine.step.programs import weight_arrays
from moemesh.model.drafter import Drafter
from moemesh.model.heads.head import DraftHead
from moemesh.sharding.placement import Placement
from moemesh.type_aliases import JsonObject


@dataclass(eq=False)
class LiveDrafter:
    """One process's share of a draft head or a draft model. Its experts never move, and adapters never reach it."""

    module: Drafter
    bindings: list[Binding]
    placement: Placement
    tensors: Mapping[str, Tensor | None]  # as its checkpoint has them
    own_config: JsonObject | None  # None if it came with the model, and not from `draft_model`
    arrays: list[Array] = field(init=False)  # as the programs take them; none while they are on the host

    def __post_init__(self) -> None:
        self.arrays = weight_arrays(self.module)

    def head_among(self, tensors: Iterable[str]) -> DraftHead | None:
        """The head, if an update has any tensor that it reads. No update reaches a draft model."""
        head = self.module
        if not isinstance(head, DraftHead):
            return None
        given = set(filter(head.owns, tensors))
        if not given:
            return None
        spellings = (binding for options in possible_bindings(head) for binding in options)
        return None if all(given.isdisjoint(binding.names()) for binding in spellings) else head
