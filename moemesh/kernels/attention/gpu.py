"""Paged attention as two Mosaic GPU kernels, for decodes and prefill chunks alike.

The first is FlashAttention: a block attends one tile to one span of its context (see `spans.py`), copying pages
straight from the cache. A block's registers hold values up to 256 wide, so values of 512 take two blocks, which
read the same pages at the same time. The second kernel, in `merge_gpu.py`, merges each token's spans.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic, softmax_gpu
from moemesh.kernels.attention.base import FP8, EntryLayout
from moemesh.kernels.attention.merge_gpu import Sinks, ValueScales, merge_spans
from moemesh.kernels.attention.spans import KEYS, ROWS, SHORTEST_SPAN, SpanPlan, Spans, heads_in_tile, padded_rows
from moemesh.kernels.attention.step_gpu import KeyRange, Mask, ValuePart, clear_unseen_values, empty_state, score_keys
from moemesh.kernels.attention.widening_gpu import Widening, landing_scratch
from moemesh.kernels.hopper import ALIGNMENT, LANES
from moemesh.kernels.mosaic import SWIZZLE_COLUMNS, Ref
from moemesh.kernels.rounding import ceil_div, round_up
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.softmax import SoftmaxState

WIDEST_VALUE = 256  # by registers
SHARED_COLUMNS = 1728  # of 64 rows of bfloat16, that fit a block's shared memory
FP8_SHARED_COLUMNS = 1792  # the very most, which heads of 512 need
PAGE_SIZES = (8, 16, 32, 64)  # a page is one aligned copy, and a step has whole pages
MOST_STAGES = 2


def supports(queries: Array, cache: Array, layout: EntryLayout) -> bool:
    _, _, page_size, _, entry_width = cache.shape
    widths = (queries.shape[-1], entry_width, layout.value_start, layout.value_width)
    is_tiled = all(width % SWIZZLE_COLUMNS == 0 for width in widths) and page_size in PAGE_SIZES
    has_whole_parts = layout.value_width <= WIDEST_VALUE or layout.value_width % WIDEST_VALUE == 0
    has_type = cache.dtype in (jnp.bfloat16, FP8)
    return has_type and is_tiled and has_whole_parts and _stages(queries.shape[-1], cache, layout) > 0


def _stages(key_width: int, cache: Array, layout: EntryLayout) -> int:
    """How many steps' entries fit beside the queries. With one, as for heads of 512, copies and matmuls take turns."""
    entry_width = cache.shape[-1]
    if cache.dtype != FP8:
        return min((SHARED_COLUMNS - key_width) // entry_width, MOST_STAGES)
    widened = Widening(layout, key_width, min(layout.value_width, WIDEST_VALUE)).columns
    return min((FP8_SHARED_COLUMNS - key_width - widened) // (entry_width // 2), MOST_STAGES)


def paged_attention(
    queries: Array,
    cache: Array,
    layer: Array | int,
    page_table: Array,
    layout: EntryLayout,
    plan: SpanPlan,
    window: int | None,
    sinks: Array | None,
    value_scales: Array | None,
    version: KernelVersion,
) -> Array:
    """See `api.paged_attention`. A *group* is the heads that share a tile."""
    tokens, kv_heads, heads_per_kv_head, key_width = queries.shape
    heads = heads_in_tile(heads_per_kv_head)
    by_group = queries.astype(jnp.bfloat16).reshape(tokens, -1, heads, key_width).swapaxes(0, 1)
    rows = by_group.reshape(-1, tokens * heads, key_width)  # [groups, tokens * heads, key width]
    padding = padded_rows(tokens, heads) - tokens * heads
    rows = jnp.pad(rows, ((0, 0), (0, padding), (0, 0)))

    most_keys = page_table.shape[1] * cache.shape[2]  # that a tile sees
    if window is not None:
        window = min(window, most_keys)
        most_keys = window + KEYS  # about, since it starts inside a step
    mask = Mask(heads, window)
    outputs, log_sums = _attend_spans(rows, cache, layer, page_table, plan.spans, layout, mask, version)

    max_spans_per_tile = ceil_div(most_keys, SHORTEST_SPAN * KEYS)
    own_sinks = None if sinks is None else Sinks(sinks, mosaic.scalar(layer))
    own_scales = None if value_scales is None else ValueScales(value_scales, mosaic.scalar(layer))
    merged = merge_spans(outputs, log_sums, plan.merges, own_sinks, own_scales, heads, max_spans_per_tile, version)
    merged = merged[..., : layout.value_width]  # [tokens, groups, heads, value width]
    return merged.reshape(tokens, kv_heads, heads_per_kv_head, -1).astype(jnp.float32)


def _attend_spans(
    queries: Array,  # [groups, tokens * heads, key width]
    cache: Array,
    layer: Array | int,
    page_table: Array,
    spans: Spans,
    layout: EntryLayout,
    mask: Mask,
    version: KernelVersion,
) -> tuple[Array, Array]:
    """Each span's result [spans, groups, ROWS, value width in whole lanes], and the log-sum-exp of its scores."""
    groups, _, key_width = queries.shape
    _, pages_in_layer, page_size, kv_heads, entry_width = cache.shape
    num_spans = len(spans.start)
    stages = _stages(key_width, cache, layout)
    pages_per_step = KEYS // page_size
    part_width = min(layout.value_width, WIDEST_VALUE)  # the columns of the value that one block computes
    grid = (num_spans, groups, layout.value_width // part_width)
    widening = Widening(layout, key_width, part_width)

    def paged_attention(
        block: Array,
        layer_ref: Ref,
        span_refs: Spans,
        table_ref: Ref,  # [sequences, pages]
        queries_ref: Ref,  # [groups, tokens * heads, key width]
        cache_ref: Ref,  # [layers * pages * page_size, kv_heads * entry width]
        outputs_ref: Ref,  # out: [spans, groups, ROWS, value width in whole lanes]
        log_sums_ref: Ref,  # out: [spans, groups, ROWS]
        queries_smem: Ref,  # [ROWS, key width]
        entries_smem: Ref,  # [stages, KEYS, entry width]
        queries_barrier: Ref,
        entries_barriers: Ref,  # [stages]
        wide_smem: Ref = None,  # for a cache of E4M3: [KEYS, the columns that are widened]
    ) -> None:
        span_index, group, part = mosaic.unravel(block, grid)
        span = Spans._make(ref[span_index] for ref in span_refs)
        first_page = layer_ref[0] * pages_in_layer
        values = ValuePart(layout, part, part_width)
        keys = KeyRange(span.start, span.stop, starts_inside_step=mask.window is not None)

        def fetch(step: Array, stage: Array) -> None:
            """Starts a copy for each page of the step. Outside the span, it copies its nearest page again."""
            kv_head = lax.div(group, groups // kv_heads)
            columns = mosaic.window(kv_head * entry_width, entry_width, SWIZZLE_COLUMNS)
            offsets = range(0, KEYS, page_size)
            positions = [keys.nearest(keys.origin + step * KEYS + offset) for offset in offsets]
            page_ids = [first_page + table_ref[span.sequence, lax.div(position, page_size)] for position in positions]
            for offset, page_id in zip(offsets, page_ids, strict=True):
                source = cache_ref.at[mosaic.window(page_id * page_size, page_size), columns]
                target = entries_smem.at[stage, pl.ds(offset, page_size)]
                plgpu.copy_gmem_to_smem(source, target, entries_barriers.at[stage])

        def add_step(step: Array, stage: Array, state: SoftmaxState) -> SoftmaxState:
            first_key = keys.origin + step * KEYS
            entries = entries_smem.at[stage]

            @pl.when(step == 0)
            def wait_for_queries() -> None:
                plgpu.barrier_wait(queries_barrier)

            plgpu.barrier_wait(entries_barriers.at[stage])
            own_values = values
            if wide_smem is not None:
                own_values = widening.widen(entries, wide_smem, values)
                entries = wide_smem
            clear_unseen_values(entries, own_values, first_key, keys)
            scores = mask.apply(score_keys(queries_smem, entries), first_key, span.row_zero)
            return softmax_gpu.add_keys(state, scores, lambda: own_values.view(entries, 0, part_width))

        @pl.when(span.start < span.stop)
        def run() -> None:
            own_queries = queries_ref.at[group, mosaic.window(span.first_row, ROWS, ALIGNMENT)]
            plgpu.copy_gmem_to_smem(own_queries, queries_smem, queries_barrier)
            state = empty_state(part_width)
            steps = mosaic.ceil_div(span.stop - keys.origin, KEYS)
            state = mosaic.pipeline(steps, stages, fetch, add_step, state)

            # The sum is 0 for a row that sees none of the span, and else at least 1.
            weight_sum = jnp.maximum(state.weight_sum, 1.0)
            number = span_refs.number[span_index]  # read again, since the loop has no register to spare
            output_ref = outputs_ref.at[number, group, :, mosaic.window(part * part_width, part_width)]
            mosaic.store_tile(output_ref, state.value_sum * mosaic.per_row(1 / weight_sum, (ROWS, part_width)))

            @pl.when(part == 0)
            def store_log_sums() -> None:
                mosaic.store_tile(log_sums_ref.at[number, group], state.max_score + jnp.log(weight_sum))

    results = [
        jax.ShapeDtypeStruct((num_spans, groups, ROWS, round_up(layout.value_width, LANES)), jnp.float32),
        jax.ShapeDtypeStruct((num_spans, groups, ROWS), jnp.float32),
    ]
    is_fp8 = cache.dtype == FP8
    scratch = [
        mosaic.swizzled((ROWS, key_width), jnp.bfloat16),
        landing_scratch(stages, entry_width) if is_fp8 else mosaic.swizzled((stages, KEYS, entry_width), jnp.bfloat16),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=pages_per_step, num_barriers=stages),
    ]
    if is_fp8:
        scratch.append(mosaic.swizzled((KEYS, widening.columns), jnp.bfloat16))
    blocks = math.prod(grid)
    kernel = mosaic.launch(paged_attention, results, blocks=blocks, scratch=scratch, version=version, approximate=True)
    return kernel(mosaic.scalar(layer), spans, page_table, queries, cache.reshape(-1, kv_heads * entry_width))
