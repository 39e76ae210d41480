"""The second kernel of paged attention. It averages each token's spans, by the softmax of their log-sum-exps.

A head's sink joins that softmax here, so it counts once however many spans there are. The scale of the values
is applied here too, where it takes no launch.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import mosaic
from moemesh.kernels.attention.spans import Merges
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.softmax import LOWEST, SoftmaxState

MERGED_AT_ONCE = 8  # rows, of several heads or spans, whose loads are in flight together
FEW_TOKENS = 64  # a batch of no more has long runs of spans to merge


class Sinks(NamedTuple):
    scores: Array  # float32 [layers, groups * heads]
    layer: Array  # int32 [1]


class ValueScales(NamedTuple):
    scales: Array  # float32 [layers, KV heads or 1]
    layer: Array  # int32 [1]


def merge_spans(
    outputs: Array,
    log_sums: Array,
    merges: Merges,
    sinks: Sinks | None,
    value_scales: ValueScales | None,
    heads: int,
    max_spans_per_tile: int,
    version: KernelVersion,
) -> Array:
    """Returns bfloat16 [tokens, groups, heads, width]. A block takes some of one token's heads."""
    _, groups, _, width = outputs.shape
    tokens = len(merges.spans)
    spans_at_once = min(MERGED_AT_ONCE, max_spans_per_tile) if tokens <= FEW_TOKENS else 1
    max_heads = MERGED_AT_ONCE // spans_at_once
    heads_per_block = max(size for size in range(1, max_heads + 1) if heads % size == 0)
    grid = (tokens, groups, heads // heads_per_block)

    def merge_spans(
        block: Array,
        merge_refs: Merges,
        outputs_ref: Ref,  # [spans, groups, rows of a tile, width]
        log_sums_ref: Ref,  # [spans, groups, rows of a tile]
        sink_refs: Sinks | None,
        scale_refs: ValueScales | None,
        merged_ref: Ref,  # out: [tokens, groups, heads, width]
    ) -> None:
        token, group, part = mosaic.unravel(block, grid)
        merge = Merges._make(ref[token] for ref in merge_refs)

        def add_span(index: Array, head: Array, state: SoftmaxState) -> SoftmaxState:
            """Past the token's last span, it reads that one again and gives it no weight."""
            span = merge.first_span + jnp.minimum(index, merge.spans - 1)
            row = merge.first_row + head
            log_sum = jnp.where(index < merge.spans, log_sums_ref[span, group, row], -jnp.inf)
            max_score = jnp.maximum(state.max_score, log_sum)
            weight = jnp.exp(log_sum - max_score)
            rescale = jnp.exp(state.max_score - max_score)
            weight_sum = state.weight_sum * rescale + weight
            value_sum = state.value_sum * rescale + mosaic.load_vector(outputs_ref.at[span, group, row]) * weight
            return SoftmaxState(max_score, weight_sum, value_sum)

        def add_spans(turn: Array, states: list[SoftmaxState]) -> list[SoftmaxState]:
            for offset in range(spans_at_once):
                index = turn * spans_at_once + offset
                states = [add_span(index, part * heads_per_block + head, state) for head, state in enumerate(states)]
            return states

        first_head = group * heads + part * heads_per_block
        states = _first_states(sink_refs, first_head, heads_per_block, width)
        turns = mosaic.ceil_div(merge.spans, spans_at_once)
        states = lax.fori_loop(0, turns, add_spans, states)
        for head, state in enumerate(states):
            merged = state.value_sum / jnp.maximum(state.weight_sum, 1.0)
            if scale_refs is not None:
                kv_head = lax.div(group, groups // scale_refs.scales.shape[1])
                merged *= scale_refs.scales[scale_refs.layer[0], kv_head]
            merged = merged.astype(jnp.bfloat16)
            merged_ref[token, group, part * heads_per_block + head] = merged

    result = jax.ShapeDtypeStruct((tokens, groups, heads, width), jnp.bfloat16)
    kernel = mosaic.launch(merge_spans, result, blocks=math.prod(grid), version=version, approximate=True)
    return kernel(merges, outputs, log_sums, sinks, value_scales)


def _first_states(sink_refs: Sinks | None, first_head: Array, heads: int, width: int) -> list[SoftmaxState]:
    """The states of some heads that have seen nothing but their sinks."""
    no_values = mosaic.across_lanes(jnp.zeros(width))
    if sink_refs is None:
        return [SoftmaxState(jnp.float32(LOWEST), jnp.float32(0), no_values)] * heads
    sinks = [sink_refs.scores[sink_refs.layer[0], first_head + head] for head in range(heads)]
    return [SoftmaxState(jnp.maximum(sink, LOWEST), jnp.float32(1), no_values) for sink in sinks]
