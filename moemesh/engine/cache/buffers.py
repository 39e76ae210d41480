"""The arrays that stay on the devices from one step to the next."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from moemesh.model.batch import Capacity
from moemesh.model.decoder import Decoder
from moemesh.model.weights import Buffer
from moemesh.sharding.mesh import Axis


class DeviceState(NamedTuple):
    """What stays on the devices from one step to the next. Each step updates it in place."""

    cache: Any
    page_table: (
        Any  # int32 [request_slots, pages of a sequence]; a step tells the devices only of the pages that it writes
    )
    history: Any  # int32 [pages, page_size]: the token at each place in the cache, for the penalties
    last_tokens: Any  # int32 [request_slots]: each sequence's latest draw


def memory_buffers(model: Decoder, capacity: Capacity) -> DeviceState:
    rows = model.target.mesh.rows
    int32 = jnp.dtype(jnp.int32)
    request_slots = Axis("request_slots", rows * capacity.request_slots)
    pages = Axis("pages", rows * capacity.pages)
    return DeviceState(
        model.cache_buffers(capacity),
        Buffer((request_slots, Axis("own_pages", capacity.pages_per_sequence)), int32),
        Buffer((pages, Axis("page_size", capacity.page_size)), int32),
        Buffer((request_slots,), int32),
    )
