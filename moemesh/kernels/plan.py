"""The dispatch plan: where in the exchange buffers each token goes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moemesh.kernels.selection import XLA


class Plan(NamedTuple):
    device: Array  # int32 [tokens, top_k]: the device that holds the slot; -1 for padding
    row: Array  # int32 [tokens, top_k]: the row in that device's buffer; -1 if the token already goes there
    counts: Array  # int32 [devices]: the rows in use in each buffer


def plan_dispatch(slots: Array, devices: int, slots_per_device: int, *, version: str = XLA) -> Plan:
    """Gives a token one row for each device that it needs. Rows are handed out in token order.

    Args:
        slots: int32 [tokens, top_k], the physical slots of each token's experts; -1 for padding.
    """
    if version != XLA:
        from moemesh.kernels.plan_gpu import plan_on_gpu

        return plan_on_gpu(slots, devices, slots_per_device, version)
    device = slots // slots_per_device  # rounds down, so -1 stays -1
    goes_to = (device[:, :, None] == jnp.arange(devices)).any(1).astype(jnp.int32)  # [tokens, devices]
    tokens_before = jnp.cumsum(goes_to, axis=0) - goes_to
    is_repeat = jnp.tril(device[:, :, None] == device[:, None, :], -1).any(2)  # [tokens, top_k]
    row = jnp.take_along_axis(tokens_before, jnp.maximum(device, 0), axis=1)
    return Plan(device, jnp.where(is_repeat | (device < 0), -1, row), goes_to.sum(0))
