"""What a device computes around the collectives of `sharding.exchange`: the plan, unpacking and the sum."""

from moemesh.kernels.exchange.api import combine, plan_dispatch, unpack_own
from moemesh.kernels.exchange.base import Plan, SumNorm, slots_of_peer
from moemesh.kernels.exchange.words import pack, unpack

__all__ = ["Plan", "SumNorm", "combine", "pack", "plan_dispatch", "slots_of_peer", "unpack", "unpack_own"]
