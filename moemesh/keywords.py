"""The keyword arguments of the public calls, for editors and type checkers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypedDict

from moemesh.type_aliases import JsonObject

if TYPE_CHECKING:
    from jax.typing import DTypeLike

    from moemesh.sharding import Placement


class LoadKeywords(TypedDict, total=False):
    revision: str | None
    devices: int | None
    tp: int
    dtype: DTypeLike
    quantize: str | None
    speculate: bool | int | None
    redundant_experts: int
    placement: Placement | JsonObject | str | os.PathLike[str] | None
    max_context: int | None
    cache_tokens: int | None
    max_batch_tokens: int | None
    max_sequences: int | None
    lora_rank: int | None
    enable_eplb: bool
    eplb_rebalance_num_iterations: int
    eplb_rebalance_layers_per_chunk: int
    eplb_min_rebalancing_utilization_threshold: float
    prefix_cache: bool
    tool_format: str | None
    random_weights: bool
    drop_page_cache: bool
    storage_options: Mapping[str, object] | None
    kernels: str
    exchange: str
    coordinator: str | None
    num_processes: int | None
    process_id: int | None
    detect_cluster: bool
    progress: bool | None
