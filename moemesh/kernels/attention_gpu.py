"""Paged attention as a Mosaic GPU kernel, for decodes and prefill chunks alike.

A tile is 64 of one sequence's (token, head) pairs that share a KV head. A block attends one tile to one span of
its context, copying pages straight from the cache; the spans are merged afterwards. A block's registers hold
values up to 256 wide, so latent attention takes two blocks, which read the same pages at the same time.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.attention import EntryLayout
from moemesh.kernels.mosaic import WGMMA_ROWS
from moemesh.kernels.sequences import Sequences

KEYS = 64  # in one step
COLUMNS = 64  # of one swizzled tile
WIDEST_VALUE, WIDEST_ENTRY = 256, 576  # by registers, and by shared memory
SHORTEST_SPAN, MOST_SPANS = 8, 16  # in steps; a shorter one would not pay for its merging
STAGES = 2
LOWEST = float(jnp.finfo(jnp.float32).min)


class Tiles(NamedTuple):
    """Each is int32 [tiles]."""

    sequence: Array
    first_pair: Array  # counted within the sequence's queries
    first_position: Array  # of the sequence's first query
    keys: Array  # that the tile's last pair sees; 0 for a tile that is not needed


def takes(queries: Array, cache: Array, layout: EntryLayout) -> bool:
    widths = queries.shape[-1], cache.shape[-1], layout.value_start, layout.value_width
    has_whole_parts = layout.value_width <= WIDEST_VALUE or layout.value_width % WIDEST_VALUE == 0
    is_tiled = all(width % COLUMNS == 0 for width in widths) and cache.shape[2] in (8, 16, 32, 64)
    return cache.dtype == jnp.bfloat16 and is_tiled and has_whole_parts and cache.shape[-1] <= WIDEST_ENTRY


def attend_on_gpu(
    queries: Array, cache: Array, layer: Array | int, sequences: Sequences, layout: EntryLayout, version: str
) -> Array:
    tokens, _, heads, _ = queries.shape
    counts = pl.cdiv(sequences.queries * heads, WGMMA_ROWS)
    slots = len(counts)
    sequence, number = mosaic.spread_work(counts, min(tokens * heads // WGMMA_ROWS + slots, tokens * heads))
    first_pair, first_position = number * WGMMA_ROWS, (sequences.length - sequences.queries)[sequence]
    keys = jnp.minimum(first_position + (first_pair + WGMMA_ROWS - 1) // heads + 1, sequences.length[sequence])
    tiles = Tiles(sequence, first_pair, first_position, jnp.where(number < counts[sequence], keys, 0))

    pair = first_pair[:, None] + jnp.arange(WGMMA_ROWS)  # [tiles, 64]; past the sequence's end, any will do
    token = jnp.minimum(pair // heads, sequences.queries[sequence, None] - 1) + sequences.first_query[sequence, None]
    tiled = queries.astype(jnp.bfloat16)[token, :, pair % heads].swapaxes(1, 2)  # [tiles, kv_heads, 64, width]
    first_page = layer * cache.shape[1]
    totals, log_masses = _attend_spans(tiled, cache, first_page + sequences.page_table, tiles, layout, heads, version)

    owner = sequences.owners
    pair = (jnp.arange(tokens) - sequences.first_query[owner])[:, None] * heads + jnp.arange(heads)  # [tokens, heads]
    tile, row = (jnp.cumsum(counts) - counts)[owner, None] + pair // WGMMA_ROWS, pair % WGMMA_ROWS
    totals, log_masses = totals[tile, :, :, row], log_masses[tile, :, :, row]  # [tokens, heads, kv_heads, spans, ...]
    spans, seen = totals.shape[3], tiles.keys[tile][:, :, None, None]
    is_token = (jnp.arange(tokens) < sequences.queries.sum())[:, None, None, None]
    is_set = is_token & (jnp.arange(spans) * _span_steps(seen, spans) * KEYS < seen)
    shares = jax.nn.softmax(jnp.where(is_set, log_masses, -jnp.inf), where=is_set)
    return jnp.where(is_set[..., None], shares[..., None] * totals, 0).sum(3).swapaxes(1, 2)


def _span_steps(keys: Array, spans: int) -> Array:
    return jnp.maximum(lax.div(keys + spans * KEYS - 1, spans * KEYS), SHORTEST_SPAN)


def _attend_spans(
    queries: Array, cache: Array, page_table: Array, tiles: Tiles, layout: EntryLayout, heads: int, version: str
) -> tuple[Array, Array]:
    """Each span's result [tiles, kv_heads, spans, 64, value width], and the log of its softmax's denominator."""
    count, kv_heads, _, key_width = queries.shape
    page_size, entry_width, pages = cache.shape[2], cache.shape[4], KEYS // cache.shape[2]
    value_width = min(layout.value_width, WIDEST_VALUE)
    parts, longest = layout.value_width // value_width, page_table.shape[1] * page_size
    spans = min(pl.cdiv(4 * mosaic.CORES, count * kv_heads * parts), pl.cdiv(longest, SHORTEST_SPAN * KEYS), MOST_SPANS)
    scores_shape, total_shape = (WGMMA_ROWS, KEYS), (WGMMA_ROWS, value_width)

    def paged_attention(block: Array, tiles_ref: Any, table_ref: Any, queries_ref: Any, *refs: Any) -> None:
        cache_ref, totals_ref, log_masses_ref, queries_smem, entries_smem, queries_arrived, arrived = refs
        tile, kv_head, span, part = mosaic.unravel(block, (count, kv_heads, spans, parts))
        sequence, first_pair, first_position, keys = (tiles_ref[field, tile] for field in range(len(tiles)))
        start = span * _span_steps(keys, spans) * KEYS
        steps = jnp.minimum(_span_steps(keys, spans), lax.div(keys - start + KEYS - 1, KEYS))

        def value_columns(offset: int, width: int) -> Any:
            return pl.ds(pl.multiple_of(layout.value_start + part * value_width + offset, COLUMNS), width)

        def fetch(step: Array, stage: Array) -> None:
            columns = pl.ds(pl.multiple_of(kv_head * entry_width, COLUMNS), entry_width)
            for index in range(pages):
                number = lax.div(jnp.minimum(start + step * KEYS + index * page_size, keys - 1), page_size)
                rows = pl.ds(pl.multiple_of(table_ref[sequence, number] * page_size, page_size), page_size)
                into = entries_smem.at[stage, pl.ds(index * page_size, page_size)]
                plgpu.copy_gmem_to_smem(cache_ref.at[rows, columns], into, arrived.at[stage])

        def add_step(step: Array, stage: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (peak, mass, total), first_key, entries = state, start + step * KEYS, entries_smem.at[stage]
            plgpu.barrier_wait(arrived.at[stage])

            @pl.when(first_key + KEYS > keys)
            def clear_unseen_values() -> None:  # they may be another request's NaN, which no zero weight hides
                is_seen = mosaic.tile_indices((KEYS, COLUMNS), 0) < keys - first_key
                for offset in range(0, value_width, COLUMNS):
                    values = entries.at[:, value_columns(offset, COLUMNS)]
                    values[...] = jnp.where(is_seen, mosaic.load_tile(values), 0)
                plgpu.commit_smem()

            def score(scores: Any) -> Array:
                plgpu.wgmma(scores, queries_smem, entries.at[:, :key_width].transpose((1, 0)))
                return scores[...]

            scores = pl.run_scoped(score, plgpu.ACC(scores_shape, jnp.float32))
            key, pair = first_key + mosaic.tile_indices(scores_shape, 1), mosaic.tile_indices(scores_shape, 0)
            is_seen = (key < keys) & ((key - first_position) * heads <= first_pair + pair)
            scores = jnp.where(is_seen, scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(1))
            weights, fade = jnp.exp(scores - mosaic.per_row(new_peak, scores_shape)), jnp.exp(peak - new_peak)

            def add_values(total: Any) -> None:
                plgpu.wgmma(total, weights.astype(jnp.bfloat16), entries.at[:, value_columns(0, value_width)])

            total = pl.run_state(add_values)(plgpu.ACC.init(total * mosaic.per_row(fade, total_shape)))
            return new_peak, mass * fade + weights.sum(1), total

        @pl.when(start < keys)
        def run() -> None:
            plgpu.copy_gmem_to_smem(queries_ref.at[tile, kv_head], queries_smem, queries_arrived)
            plgpu.barrier_wait(queries_arrived)
            total = plgpu.layout_cast(jnp.zeros(total_shape), plgpu.Layout.WGMMA)
            peak, mass = (
                plgpu.layout_cast(jnp.full(WGMMA_ROWS, x), plgpu.Layout.WGMMA.reduce(1)) for x in (LOWEST, 0.0)
            )
            peak, mass, total = mosaic.pipeline(steps, STAGES, fetch, add_step, (peak, mass, total))
            mass = jnp.maximum(mass, 1.0)  # it is 0 for a pair that sees none of the span, and else at least 1
            own = totals_ref.at[tile, kv_head, span, :, pl.ds(part * value_width, value_width)]
            mosaic.store_tile(own, total * mosaic.per_row(1 / mass, total_shape))

            @pl.when(part == 0)
            def store_mass() -> None:
                mosaic.store_tile(log_masses_ref.at[tile, kv_head, span], peak + jnp.log(mass))

    shape = count, kv_heads, spans, WGMMA_ROWS
    results = [jax.ShapeDtypeStruct(shape + rest, jnp.float32) for rest in ((layout.value_width,), ())]
    scratch = [
        mosaic.swizzled((WGMMA_ROWS, key_width), jnp.bfloat16),
        mosaic.swizzled((STAGES, KEYS, entry_width), jnp.bfloat16),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=pages, num_barriers=STAGES),
    ]
    kernel = mosaic.launch(
        paged_attention, results, blocks=count * kv_heads * spans * parts, scratch=scratch, version=version
    )
    return kernel(jnp.stack(tiles), page_table, queries, cache.reshape(-1, kv_heads * entry_width))
