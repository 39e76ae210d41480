"""Paged attention as two Mosaic GPU kernels, for decodes and prefill chunks alike.

In the first, a block attends one tile to one span of its context (see `attention_plan`), copying pages straight from
the cache. A block's registers hold values up to 256 wide, so latent attention takes two blocks, which read the same
pages at the same time. The second kernel merges each token's spans.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.attention.api import EntryLayout
from moemesh.kernels.attention.spans import (
    KEYS,
    ROWS,
    SHORTEST_SPAN,
    Merges,
    SpanPlan,
    Spans,
    heads_in_tile,
    padded_rows,
)
from moemesh.kernels.hopper import ALIGNMENT, LANES

COLUMNS = 64  # of one swizzled tile
WIDEST_VALUE, WIDEST_ENTRY = 256, 576  # by registers, and by shared memory
STAGES = 2
MERGED_AT_ONCE = 8  # rows, of several heads or spans, whose loads are in flight together
FEW_TOKENS = 64  # a batch of no more has long runs of spans to merge
LOWEST = float(jnp.finfo(jnp.float32).min)

type Softmax = tuple[Array, Array, Array]  # so far: the highest score, the sum of weights, the weighted sum of values


def takes(queries: Array, cache: Array, layout: EntryLayout) -> bool:
    widths = queries.shape[-1], cache.shape[-1], layout.value_start, layout.value_width
    has_whole_parts = layout.value_width <= WIDEST_VALUE or layout.value_width % WIDEST_VALUE == 0
    is_tiled = all(width % COLUMNS == 0 for width in widths) and cache.shape[2] in (8, 16, 32, 64)
    return cache.dtype == jnp.bfloat16 and is_tiled and has_whole_parts and cache.shape[-1] <= WIDEST_ENTRY


def attend_on_gpu(
    queries: Array,
    cache: Array,
    layer: Array | int,
    page_table: Array,
    layout: EntryLayout,
    plan: SpanPlan,
    version: str,
) -> Array:
    tokens, kv_heads, all_heads, key_width = queries.shape
    heads = heads_in_tile(all_heads)
    by_group = queries.astype(jnp.bfloat16).reshape(tokens, -1, heads, key_width).swapaxes(0, 1)
    rows = by_group.reshape(-1, tokens * heads, key_width)
    rows = jnp.pad(rows, ((0, 0), (0, padded_rows(tokens, heads) - tokens * heads), (0, 0)))
    totals, log_masses = _attend_spans(rows, cache, layer, page_table, plan.spans, layout, heads, version)
    most_spans = pl.cdiv(page_table.shape[1] * cache.shape[2], SHORTEST_SPAN * KEYS)
    merged = _merge_spans(totals, log_masses, plan.merges, heads, most_spans, version)
    return merged[..., : layout.value_width].reshape(tokens, kv_heads, all_heads, -1).astype(jnp.float32)


def _attend_spans(
    queries: Array,  # [groups of heads, tokens * heads, key width]
    cache: Array,
    layer: Array | int,
    page_table: Array,
    spans: Spans,
    layout: EntryLayout,
    heads: int,
    version: str,
) -> tuple[Array, Array]:
    """Each span's result [spans, groups, 64, value width in whole lanes], and the log of its softmax's denominator."""
    groups, _, key_width = queries.shape
    _, pages_in_layer, page_size, kv_heads, entry_width = cache.shape
    pages = KEYS // page_size
    value_width = min(layout.value_width, WIDEST_VALUE)
    grid = len(spans.start), groups, layout.value_width // value_width
    scores_shape = (ROWS, KEYS)
    total_shape = (ROWS, value_width)

    def paged_attention(block: Array, layer_ref: Any, spans_ref: Any, table_ref: Any, *refs: Any) -> None:
        queries_ref, cache_ref, totals_ref, log_masses_ref, queries_smem, entries_smem, queries_arrived, arrived = refs
        index, group, part = mosaic.unravel(block, grid)
        span = Spans(*(ref[index] for ref in spans_ref))
        first_page = layer_ref[0] * pages_in_layer

        def value_columns(offset: int, width: int) -> Any:
            return mosaic.window(layout.value_start + part * value_width + offset, width, COLUMNS)

        def fetch(step: Array, stage: Array) -> None:
            columns = mosaic.window(lax.div(group, groups // kv_heads) * entry_width, entry_width, COLUMNS)
            keys = [jnp.minimum(span.start + step * KEYS + page * page_size, span.stop - 1) for page in range(pages)]
            page_ids = [first_page + table_ref[span.sequence, lax.div(key, page_size)] for key in keys]
            for page, page_id in enumerate(page_ids):
                source = cache_ref.at[mosaic.window(page_id * page_size, page_size), columns]
                plgpu.copy_gmem_to_smem(
                    source, entries_smem.at[stage, pl.ds(page * page_size, page_size)], arrived.at[stage]
                )

        def add_step(step: Array, stage: Array, state: Softmax) -> Softmax:
            peak, mass, total = state
            first_key = span.start + step * KEYS
            entries = entries_smem.at[stage]
            pl.when(step == 0)(lambda: plgpu.barrier_wait(queries_arrived))
            plgpu.barrier_wait(arrived.at[stage])

            @pl.when(first_key + KEYS > span.stop)
            def clear_unseen_values() -> None:  # they may be another request's NaN, which no zero weight hides
                is_seen = mosaic.tile_indices((KEYS, COLUMNS), 0) < span.stop - first_key
                for offset in range(0, value_width, COLUMNS):
                    values = entries.at[:, value_columns(offset, COLUMNS)]
                    values[...] = jnp.where(is_seen, mosaic.load_tile(values), 0)
                plgpu.commit_smem()

            def score(scores: Any) -> Array:
                plgpu.wgmma(scores, queries_smem, entries.at[:, :key_width].transpose((1, 0)))
                return scores[...]

            scores = pl.run_scoped(score, plgpu.ACC(scores_shape, jnp.float32))
            # A token's rows start at its position times the heads, so this is the causal mask. It also hides all keys
            # past the span from the tile's own rows; the other rows are never read.
            key_rows = (first_key + mosaic.tile_indices(scores_shape, 1)) * heads + span.row_zero
            scores = jnp.where(key_rows <= mosaic.tile_indices(scores_shape, 0), scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(1))
            weights = jnp.exp(scores - mosaic.per_row(new_peak, scores_shape))
            fade = jnp.exp(peak - new_peak)

            def add_values(total: Any) -> None:
                plgpu.wgmma(total, weights.astype(jnp.bfloat16), entries.at[:, value_columns(0, value_width)])

            total = pl.run_state(add_values)(plgpu.ACC.init(total * mosaic.per_row(fade, total_shape)))
            return new_peak, mass * fade + weights.sum(1), total

        @pl.when(span.start < span.stop)
        def run() -> None:
            own_queries = queries_ref.at[group, mosaic.window(span.first_row, ROWS, ALIGNMENT)]
            plgpu.copy_gmem_to_smem(own_queries, queries_smem, queries_arrived)
            total = plgpu.layout_cast(jnp.zeros(total_shape), plgpu.Layout.WGMMA)
            peak, mass = (plgpu.layout_cast(jnp.full(ROWS, x), plgpu.Layout.WGMMA.reduce(1)) for x in (LOWEST, 0.0))
            steps = lax.div(span.stop - span.start + KEYS - 1, KEYS)
            peak, mass, total = mosaic.pipeline(steps, STAGES, fetch, add_step, (peak, mass, total))
            mass = jnp.maximum(mass, 1.0)  # it is 0 for a row that sees none of the span, and else at least 1
            number = spans_ref.number[index]  # read again, since the loop has no register to spare
            own = totals_ref.at[number, group, :, mosaic.window(part * value_width, value_width)]
            mosaic.store_tile(own, total * mosaic.per_row(1 / mass, total_shape))

            @pl.when(part == 0)
            def store_mass() -> None:
                mosaic.store_tile(log_masses_ref.at[number, group], peak + jnp.log(mass))

    shape = len(spans.start), groups, ROWS
    whole_lanes = layout.value_width + -layout.value_width % LANES
    results = [jax.ShapeDtypeStruct(shape + rest, jnp.float32) for rest in ((whole_lanes,), ())]
    scratch = [
        mosaic.swizzled((ROWS, key_width), jnp.bfloat16),
        mosaic.swizzled((STAGES, KEYS, entry_width), jnp.bfloat16),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=pages, num_barriers=STAGES),
    ]
    blocks = grid[0] * grid[1] * grid[2]
    kernel = mosaic.launch(paged_attention, results, blocks=blocks, scratch=scratch, version=version, approximate=True)
    return kernel(mosaic.scalar(layer), spans, page_table, queries, cache.reshape(-1, kv_heads * entry_width))


def _merge_spans(totals: Array, log_masses: Array, merges: Merges, heads: int, most_spans: int, version: str) -> Array:
    """bfloat16 [tokens, groups, heads, width]. A block takes some of one token's heads."""
    _, groups, _, width = totals.shape
    tokens = len(merges.spans)
    spans_at_once = min(MERGED_AT_ONCE, most_spans) if tokens <= FEW_TOKENS else 1
    own_heads = max(size for size in range(1, MERGED_AT_ONCE // spans_at_once + 1) if heads % size == 0)
    grid = tokens, groups, heads // own_heads

    def merge_spans(block: Array, merges_ref: Any, totals_ref: Any, log_masses_ref: Any, merged_ref: Any) -> None:
        token, group, part = mosaic.unravel(block, grid)
        merge = Merges(*(ref[token] for ref in merges_ref))

        def add_span(number: Array, head: Array, state: Softmax) -> Softmax:
            peak, mass, total = state
            place = merge.first_span + jnp.minimum(number, merge.spans - 1), group, merge.first_row + head
            log_mass = jnp.where(number < merge.spans, log_masses_ref[place], -jnp.inf)
            new_peak = jnp.maximum(peak, log_mass)
            share = jnp.exp(log_mass - new_peak)
            fade = jnp.exp(peak - new_peak)
            return new_peak, mass * fade + share, total * fade + mosaic.load_vector(totals_ref.at[place]) * share

        def add_spans(turn: Array, states: list[Softmax]) -> list[Softmax]:
            for offset in range(spans_at_once):
                number = turn * spans_at_once + offset
                states = [add_span(number, part * own_heads + head, state) for head, state in enumerate(states)]
            return states

        empty = jnp.float32(LOWEST), jnp.float32(0), mosaic.across_lanes(jnp.zeros(width))
        turns = lax.div(merge.spans + spans_at_once - 1, spans_at_once)
        for head, (_, mass, total) in enumerate(lax.fori_loop(0, turns, add_spans, [empty] * own_heads)):
            merged_ref[token, group, part * own_heads + head] = (total / jnp.maximum(mass, 1.0)).astype(jnp.bfloat16)

    result = jax.ShapeDtypeStruct((tokens, groups, heads, width), jnp.bfloat16)
    kernel = mosaic.launch(merge_spans, result, blocks=grid[0] * grid[1] * grid[2], version=version, approximate=True)
    return kernel(merges, totals, log_masses)
