"""A record of the tokens that each expert got. As in SGLang, `logical_count` has a row for dense layers too."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moemesh.errors import InputError, brief
from moemesh.type_aliases import JsonObject

FORMAT = "moemesh.expert_load"
VERSION = 1
LARGEST_COUNT = 1e30


def check_load(load: object) -> NDArray[np.float64]:
    """Checks a table of counts, and returns it as [layers, experts]. SGLang may put steps first, which are summed."""
    try:
        counts = np.array(load, np.float64)
    except (ValueError, TypeError, OverflowError):
        counts = np.zeros(())  # which is refused below
    is_table = counts.ndim in (2, 3) and counts.size > 0
    are_counts = ((counts >= 0) & (counts < LARGEST_COUNT)).all()
    if not (is_table and are_counts):
        raise InputError(f"a load is a table [layers, experts] of counts that are not negative; got {brief(load)}")
    return counts.sum(0) if counts.ndim == 3 else counts


def make_record(counts: NDArray, moe_layers: Sequence[int], depth: int) -> JsonObject:
    """The record of counts [moe_layers, experts], for a model of `depth` layers."""
    every_layer = np.zeros((depth, counts.shape[1]), counts.dtype)
    every_layer[list(moe_layers)] = counts
    return {"format": FORMAT, "version": VERSION, "logical_count": every_layer.tolist()}


def read_record(record: JsonObject, moe_layers: Sequence[int], depth: int, experts: int) -> NDArray[np.float64]:
    """The counts [moe_layers, experts]. The record may have a row for every layer, or only for the MoE layers."""
    version = record.get("version", VERSION)
    if version != VERSION:
        raise InputError(f"the load record has version {brief(version)}; this moemesh reads version {VERSION}")

    counts = check_load(record["logical_count"])
    if counts.shape not in ((depth, experts), (len(moe_layers), experts)) or not moe_layers:
        raise InputError(
            f"the load record has {len(counts)} layers of {counts.shape[1]} experts, but the model has {depth} "
            f"layers, {len(moe_layers)} of them with {experts} experts"
        )
    return counts[list(moe_layers)] if len(counts) == depth else counts
