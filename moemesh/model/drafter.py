"""What guesses a model's next tokens on the devices: its draft head, or a smaller model."""

from dataclasses import replace

import jax

from moemesh.model.cache import CacheBuffer, CacheKind, Capacity
from moemesh.model.decoder import Decoder
from moemesh.model.heads.head import DraftHead
from moemesh.model.layer_stack import Cache
from moemesh.model.weights import Buffer

type Drafter = DraftHead | Decoder


def drafter_cache(drafter: Drafter, capacity: Capacity) -> Cache:
    """Declares a drafter's cache, which has the page numbers of the model's.

    Its windowed layers keep full pages too. The model's window pool may be absent, or be for a shorter window.

    Its recurrent states are no `CacheBuffer`s, since no prefix keeps them. They have each data row's request slots
    twice: the second time as scratch, for guesses.
    """

    def declare(buffer: CacheBuffer) -> Buffer:
        if buffer.kind is CacheKind.STATE:
            return Buffer(buffer.axes, buffer.dtype)
        return replace(buffer, kind=CacheKind.PAGES)

    own_capacity = replace(capacity, window_pages=None, request_slots=2 * capacity.request_slots)
    return jax.tree.map(declare, drafter.cache_buffers(own_capacity))
