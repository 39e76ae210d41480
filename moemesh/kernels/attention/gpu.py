"""Paged attention as two Mosaic GPU kernels, for decodes and prefill chunks alike.

The first is FlashAttention: a block attends one tile to one span of its context (see `spans.py`), copying pages
straight from the cache. A block's registers hold values up to 256 wide, so latent attention takes two blocks, which
read the same pages at the same time. The second kernel, in `merge_gpu.py`, merges each token's spans.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic, softmax_gpu
from moemesh.kernels.attention.base import EntryLayout
from moemesh.kernels.attention.merge_gpu import merge_spans
from moemesh.kernels.attention.spans import KEYS, ROWS, SHORTEST_SPAN, SpanPlan, Spans, heads_in_tile, padded_rows
from moemesh.kernels.hopper import ALIGNMENT, LANES
from moemesh.kernels.mosaic import SWIZZLE_COLUMNS, Ref
from moemesh.kernels.rounding import ceil_div, round_up
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.softmax import LOWEST, SoftmaxState

WIDEST_VALUE = 256  # by registers
WIDEST_ENTRY = 576  # by shared memory
PAGE_SIZES = (8, 16, 32, 64)  # a page is one aligned copy, and a step has whole pages
STAGES = 2
SCORES_SHAPE = (ROWS, KEYS)


def supports(queries: Array, cache: Array, layout: EntryLayout) -> bool:
    _, _, page_size, _, entry_width = cache.shape
    widths = (queries.shape[-1], entry_width, layout.value_start, layout.value_width)
    is_tiled = all(width % SWIZZLE_COLUMNS == 0 for width in widths) and page_size in PAGE_SIZES
    has_whole_parts = layout.value_width <= WIDEST_VALUE or layout.value_width % WIDEST_VALUE == 0
    return cache.dtype == jnp.bfloat16 and is_tiled and has_whole_parts and entry_width <= WIDEST_ENTRY


def paged_attention(
    queries: Array,
    cache: Array,
    layer: Array | int,
    page_table: Array,
    layout: EntryLayout,
    plan: SpanPlan,
    version: KernelVersion,
) -> Array:
    """See `api.paged_attention`. A *group* is the heads that share a tile."""
    tokens, kv_heads, heads_per_kv_head, key_width = queries.shape
    heads = heads_in_tile(heads_per_kv_head)
    by_group = queries.astype(jnp.bfloat16).reshape(tokens, -1, heads, key_width).swapaxes(0, 1)
    rows = by_group.reshape(-1, tokens * heads, key_width)  # [groups, tokens * heads, key width]
    padding = padded_rows(tokens, heads) - tokens * heads
    rows = jnp.pad(rows, ((0, 0), (0, padding), (0, 0)))

    outputs, log_sums = _attend_spans(rows, cache, layer, page_table, plan.spans, layout, heads, version)

    max_context = page_table.shape[1] * cache.shape[2]
    max_spans_per_tile = ceil_div(max_context, SHORTEST_SPAN * KEYS)
    merged = merge_spans(outputs, log_sums, plan.merges, heads, max_spans_per_tile, version)
    merged = merged[..., : layout.value_width]  # [tokens, groups, heads, value width]
    return merged.reshape(tokens, kv_heads, heads_per_kv_head, -1).astype(jnp.float32)


def _attend_spans(
    queries: Array,  # [groups, tokens * heads, key width]
    cache: Array,
    layer: Array | int,
    page_table: Array,
    spans: Spans,
    layout: EntryLayout,
    heads: int,
    version: KernelVersion,
) -> tuple[Array, Array]:
    """Each span's result [spans, groups, ROWS, value width in whole lanes], and the log-sum-exp of its scores."""
    groups, _, key_width = queries.shape
    _, pages_in_layer, page_size, kv_heads, entry_width = cache.shape
    num_spans = len(spans.start)
    pages_per_step = KEYS // page_size
    part_width = min(layout.value_width, WIDEST_VALUE)  # the columns of the value that one block computes
    grid = (num_spans, groups, layout.value_width // part_width)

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
        entries_smem: Ref,  # [STAGES, KEYS, entry width]
        queries_barrier: Ref,
        entries_barriers: Ref,  # [STAGES]
    ) -> None:
        span_index, group, part = mosaic.unravel(block, grid)
        span = Spans._make(ref[span_index] for ref in span_refs)
        first_page = layer_ref[0] * pages_in_layer
        values = _ValuePart(layout, part, part_width)

        def fetch(step: Array, stage: Array) -> None:
            """Starts a copy for each page of the step. Past the span's end, it copies the last page again."""
            kv_head = lax.div(group, groups // kv_heads)
            columns = mosaic.window(kv_head * entry_width, entry_width, SWIZZLE_COLUMNS)
            offsets = range(0, KEYS, page_size)
            positions = [jnp.minimum(span.start + step * KEYS + offset, span.stop - 1) for offset in offsets]
            page_ids = [first_page + table_ref[span.sequence, lax.div(position, page_size)] for position in positions]
            for offset, page_id in zip(offsets, page_ids, strict=True):
                source = cache_ref.at[mosaic.window(page_id * page_size, page_size), columns]
                target = entries_smem.at[stage, pl.ds(offset, page_size)]
                plgpu.copy_gmem_to_smem(source, target, entries_barriers.at[stage])

        def add_step(step: Array, stage: Array, state: SoftmaxState) -> SoftmaxState:
            first_key = span.start + step * KEYS
            entries = entries_smem.at[stage]

            @pl.when(step == 0)
            def wait_for_queries() -> None:
                plgpu.barrier_wait(queries_barrier)

            plgpu.barrier_wait(entries_barriers.at[stage])
            _clear_unseen_values(entries, values, first_key, span.stop)
            scores = _causal_scores(queries_smem, entries, first_key, span.row_zero, heads)
            return softmax_gpu.add_keys(state, scores, lambda: values.view(entries, 0, part_width))

        @pl.when(span.start < span.stop)
        def run() -> None:
            own_queries = queries_ref.at[group, mosaic.window(span.first_row, ROWS, ALIGNMENT)]
            plgpu.copy_gmem_to_smem(own_queries, queries_smem, queries_barrier)
            state = _empty_state(part_width)
            steps = mosaic.ceil_div(span.stop - span.start, KEYS)
            state = mosaic.pipeline(steps, STAGES, fetch, add_step, state)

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
    scratch = [
        mosaic.swizzled((ROWS, key_width), jnp.bfloat16),
        mosaic.swizzled((STAGES, KEYS, entry_width), jnp.bfloat16),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=pages_per_step, num_barriers=STAGES),
    ]
    blocks = math.prod(grid)
    kernel = mosaic.launch(paged_attention, results, blocks=blocks, scratch=scratch, version=version, approximate=True)
    return kernel(mosaic.scalar(layer), spans, page_table, queries, cache.reshape(-1, kv_heads * entry_width))


@dataclass(frozen=True)
class _ValuePart:
    """The columns of the values that one block sums."""

    layout: EntryLayout
    index: Array
    width: int

    def view(self, entries_smem: Ref, offset: int, columns: int) -> Ref:
        """Some of those columns, from `offset` on, in entries [KEYS, entry width]."""
        start = self.layout.value_start + self.index * self.width + offset
        return entries_smem.at[:, mosaic.window(start, columns, SWIZZLE_COLUMNS)]


def _empty_state(value_width: int) -> SoftmaxState:
    value_sum = mosaic.as_tile(jnp.zeros((ROWS, value_width)))
    max_score = mosaic.as_column(jnp.full(ROWS, LOWEST))
    weight_sum = mosaic.as_column(jnp.full(ROWS, 0.0))
    return SoftmaxState(max_score, weight_sum, value_sum)


def _clear_unseen_values(entries_smem: Ref, values: _ValuePart, first_key: Array, stop: Array) -> None:
    """Zeroes the values past the span's end. They may be another request's NaN, which no zero weight hides."""

    @pl.when(first_key + KEYS > stop)
    def clear() -> None:
        is_seen = mosaic.tile_indices((KEYS, SWIZZLE_COLUMNS), 0) < stop - first_key
        for offset in range(0, values.width, SWIZZLE_COLUMNS):
            tile_smem = values.view(entries_smem, offset, SWIZZLE_COLUMNS)
            tile_smem[...] = jnp.where(is_seen, mosaic.load_tile(tile_smem), 0)
        plgpu.commit_smem()


def _causal_scores(queries_smem: Ref, entries_smem: Ref, first_key: Array, row_zero: Array, heads: int) -> Array:
    """queries @ keys.T, float32 [ROWS, KEYS], with -inf where a key comes after the query."""
    key_width = queries_smem.shape[1]

    def multiply(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, queries_smem, entries_smem.at[:, :key_width].transpose((1, 0)))
        return accumulator[...]

    scores = pl.run_scoped(multiply, plgpu.ACC(SCORES_SHAPE, jnp.float32))

    # A token's rows start at its position times the heads, so this is the causal mask. It also hides all keys
    # past the span from the tile's own rows; the other rows are never read.
    key_positions = first_key + mosaic.tile_indices(SCORES_SHAPE, 1)
    key_rows = key_positions * heads + row_zero
    return jnp.where(key_rows <= mosaic.tile_indices(SCORES_SHAPE, 0), scores, -jnp.inf)
