"""A record of the tokens that each expert got. As in SGLang, `logical_count` has a row for dense layers too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moemesh.errors import InputError, brief

FORMAT = "moemesh.expert_load"
VERSION = 1


def check_load(load: Any) -> NDArray[np.float64]:
    """[layers, experts]. SGLang may put an axis of steps first, which is summed."""
    try:
        counts = np.array(load, np.float64)
    except (ValueError, TypeError, OverflowError):
        counts = np.zeros(())
    if counts.ndim not in (2, 3) or not counts.size or not ((counts >= 0) & (counts < 1e30)).all():
        raise InputError(f"a load is a table [layers, experts] of counts that are not negative; got {brief(load)}")
    return counts.sum(0) if counts.ndim == 3 else counts


def make_record(counts: NDArray, moe_layers: Sequence[int], depth: int) -> dict[str, Any]:
    every_layer = np.zeros((depth, counts.shape[1]), counts.dtype)
    every_layer[list(moe_layers)] = counts
    return {"format": FORMAT, "version": VERSION, "logical_count": every_layer.tolist()}


def read_record(record: dict[str, Any], moe_layers: Sequence[int], depth: int, experts: int) -> NDArray[np.float64]:
    """[moe_layers, experts], from a record with a row for each layer or only for those."""
    if (version := record.get("version", VERSION)) != VERSION:
        raise InputError(f"the load record has version {brief(version)}; this moemesh reads version {VERSION}")
    counts = check_load(record["logical_count"])
    if counts.shape not in ((depth, experts), (len(moe_layers), experts)) or not moe_layers:
        raise InputError(
            f"the load record has {len(counts)} layers of {counts.shape[1]} experts, but the model has {depth} "
            f"layers, {len(moe_layers)} of them with {experts} experts"
        )
    return counts[list(moe_layers)] if len(counts) == depth else counts
