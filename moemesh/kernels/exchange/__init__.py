"""What a device computes around the collectives of `sharding.exchange`: the plan, unpacking and the sum."""

from moemesh.kernels.exchange.combine import SumNorm
from moemesh.kernels.exchange.plan import Plan, plan_dispatch
from moemesh.kernels.exchange.words import pack, slots_of_peer, unpack, unpack_own

__all__ = ["Plan", "SumNorm", "pack", "plan_dispatch", "slots_of_peer", "unpack", "unpack_own"]
