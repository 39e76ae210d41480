"""The mesh, the placement of experts on it, and the exchange of tokens between devices."""

from moemesh.sharding.placement import Placement

__all__ = ["Placement"]
