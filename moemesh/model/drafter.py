"""What guesses a model's next tokens on the devices: its draft head, or a smaller model."""

from dataclasses import replace

import jax

from moemesh.model.cache import CacheBuffer, CacheKind, Capacity
from moemesh.model.decoder import Decoder
from moemesh.model.heads.head import DraftHead
from moemesh.model.layer_stack import Cache

type Drafter = DraftHead | Decoder


def drafter_cache(drafter: Drafter, capacity: Capacity) -> Cache:
    """Declares a drafter's cache, which has the page numbers of the model's.

    Its windowed layers keep full pages too. The model's window pool may be absent, or be for a shorter window.
    """

    def in_full_pages(buffer: CacheBuffer) -> CacheBuffer:
        return replace(buffer, kind=CacheKind.PAGES) if buffer.kind is CacheKind.WINDOW else buffer

    return jax.tree.map(in_full_pages, drafter.cache_buffers(replace(capacity, window_pages=None)))
