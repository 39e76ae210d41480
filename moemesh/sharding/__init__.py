"""The mesh, the placement of experts on it, the exchange of tokens between devices, and balancing."""

from moemesh.sharding.balance import device_loads, plan_placement, utilization
from moemesh.sharding.placement import Placement

__all__ = ["Placement", "device_loads", "plan_placement", "utilization"]
