"""The arrays that stay on the devices from one step to the next."""

from typing import NamedTuple

import jax.numpy as jnp

from moemesh.model.cache import Capacity
from moemesh.model.decoder import Decoder
from moemesh.model.drafter import Drafter, drafter_cache
from moemesh.model.weights import Buffer
from moemesh.sharding.mesh import Axis
from moemesh.type_aliases import PyTree


class DeviceState[Leaf](NamedTuple):
    """Each step updates these in place. A leaf is an array, or what describes one."""

    cache: PyTree  # the KV cache and the recurrent states, as the model's layers declare them
    page_table: Leaf  # int32 [request_slots, pages of a sequence]; a step adds only the pages that it writes
    history: Leaf  # int32 [pages, page_size]: the token at each place in the cache, for the penalties
    last_tokens: Leaf  # int32 [request_slots]: the token that each sequence sampled last
    window_table: Leaf | None  # like `page_table`, for the window pages; None for a model without any
    draft_cache: PyTree = None  # a drafter's, whose pages have the numbers of those in `cache`


def state_buffers(model: Decoder, capacity: Capacity, drafter: Drafter | None = None) -> DeviceState[Buffer]:
    """The shapes of the state, for all data rows together."""
    rows = model.target.mesh.rows
    int32 = jnp.dtype(jnp.int32)
    request_slots = Axis("request_slots", rows * capacity.request_slots)
    pages = Axis("pages", rows * capacity.pages)
    page_table = Buffer((request_slots, Axis("own_pages", capacity.pages_per_sequence)), int32)
    return DeviceState(
        cache=model.cache_buffers(capacity),
        page_table=page_table,
        history=Buffer((pages, Axis("page_size", capacity.page_size)), int32),
        last_tokens=Buffer((request_slots,), int32),
        window_table=None if model.window is None else page_table,
        draft_cache=None if drafter is None else drafter_cache(drafter, capacity),
    )
