"""The weights of an engine's drafter, and what an update does with them."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from jax import Array

from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.head_files import heads_beside
from moemesh.convert.matching import Binding, possible_bindings
from moemesh.convert.safetensors import Tensor
from moemesh.engine.step.programs import weight_arrays
from moemesh.model.drafter import Drafter
from moemesh.model.heads.head import DraftHead
from moemesh.sharding.placement import Placement
from moemesh.type_aliases import JsonObject

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class LiveDrafter:
    """One process's share of a draft head or a draft model. Its experts never move, and adapters never reach it."""

    module: Drafter
    bindings: list[Binding]
    placement: Placement
    tensors: Mapping[str, Tensor | None]  # as its checkpoint has them
    own_config: JsonObject | None  # None if it is part of the model's checkpoint
    arrays: list[Array] = field(init=False)  # as the programs take them; none while they are on the host

    def __post_init__(self) -> None:
        self.arrays = weight_arrays(self.module)

    def head_among(self, tensors: Iterable[str]) -> DraftHead | None:
        """The head, if an update has any tensor that it reads. No update reaches a draft model."""
        head = self.module
        if not isinstance(head, DraftHead) or not head.has_own_names:
            return None
        given = set(filter(head.owns, tensors))
        if not given:
            return None
        spellings = (binding for options in possible_bindings(head) for binding in options)
        return None if all(given.isdisjoint(binding.names()) for binding in spellings) else head

    def warn_of_unread_heads(self, update: Checkpoint) -> None:
        if isinstance(self.module, DraftHead):
            for head in heads_beside(update):
                logger.warning("The update does not read %s, whose draft head needs an update of its own", head)
