"""Where a placement of the experts comes from: the user, or a plan for a measured load."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from jax.sharding import Mesh

from moemesh.errors import InputError, brief
from moemesh.files import read_json_object
from moemesh.model.decoder import Decoder
from moemesh.sharding.balance import plan_placement
from moemesh.sharding.placement import Placement, placement_from_json
from moemesh.type_aliases import JsonObject

type PlacementSource = Placement | JsonObject | str | os.PathLike[str]  # a placement or a load record, or its path


def read_placement(source: object) -> Placement | JsonObject | None:
    """Returns the placement that a user gave, or the load record to plan one from. Either may be in a file."""
    if source is None or isinstance(source, Placement):
        return source
    if isinstance(source, dict):
        return _from_json(source, "the dict")
    if isinstance(source, str | os.PathLike):
        content = read_json_object(Path(source).expanduser())
        return _from_json(content, source)
    raise InputError(f"placement must be a Placement, a load record or the path of either, not {brief(source)}")


def _from_json(content: JsonObject, origin: object) -> Placement | JsonObject:
    is_load_record = "logical_count" in content
    return content if is_load_record else placement_from_json(content, origin)


@dataclass(frozen=True)
class PlacementPlanner:
    """`plan_placement`, for one model on one mesh. Each load is [moe_layers, experts]."""

    devices: int
    hosts: int
    groups: int  # of experts, if the router limits each token to some of them; otherwise 1

    @classmethod
    def of(cls, model: Decoder, mesh: Mesh) -> Self:
        hosts = {device.process_index for device in mesh.devices.flat}
        groups = 1
        if model.moe:
            rule = model.moe.router.rule
            if rule.top_groups < rule.groups:
                groups = rule.groups
        return cls(mesh.size, len(hosts), groups)

    def plan(self, load: np.ndarray, redundant_experts: int) -> Placement:
        """A first placement, for a model that is being loaded."""
        return plan_placement(load, self.devices, redundant_experts, groups=self.groups, hosts=self.hosts)

    def replan(self, load: np.ndarray, current: Placement, max_moves: int | None) -> Placement:
        """A better placement, which changes at most `max_moves` slots in each layer of the current one."""
        return plan_placement(
            load, self.devices, current=current, max_moves=max_moves, groups=self.groups, hosts=self.hosts
        )
