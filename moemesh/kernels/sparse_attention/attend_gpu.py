"""Attention over each query's chosen pools as a Mosaic GPU kernel, for entries that are keys and values at once.

A block attends one token's heads to one span of its pools, which it copies straight from the cache. A copy into
swizzled memory takes eight rows, and a block's registers hold 256 columns. So the cache is read as *pieces*: with
pools of 4 entries 512 wide, each entry is two rows of 256. A head has a row of the result for each piece. A key's
score is the sum over its pieces, and counts in each of those rows for that piece alone.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.hopper import ALIGNMENT, CORES, WGMMA_ROWS

ROWS = 64  # of the cache, in one step
COLUMNS = 64  # of one swizzled tile
WIDEST_PIECE = 256  # by registers
WIDEST_ENTRY = 512  # by shared memory
SHORTEST_SPAN = 4  # steps; a shorter one would not pay for its merging
STAGES = 3
LOWEST = float(jnp.finfo(jnp.float32).min)


def takes(queries: Array, cache: Array, pool_size: int) -> bool:
    _, kv_heads, _, width = queries.shape
    pieces = _pieces(width, pool_size)
    is_tiled = width % (pieces * COLUMNS) == 0 and ROWS % (pool_size * pieces) == 0
    return cache.dtype == jnp.bfloat16 and kv_heads == 1 and cache.shape[-1] == width <= WIDEST_ENTRY and is_tiled


def _pieces(width: int, pool_size: int) -> int:
    return max(pl.cdiv(ALIGNMENT, pool_size), pl.cdiv(width, WIDEST_PIECE))


def attend_to_pools(queries: Array, cache: Array, places: Array, keys: Array, pool_size: int, version: str) -> Array:
    """float32 [tokens, heads, width]: the entries' mean by attention, or zeros for a token that sees none.

    Args:
        queries: [tokens, heads, width].
        cache: bfloat16 [entries, width].
        places: int32 [tokens, pools], where each of a token's pools is in the cache, counted in pools.
        keys: int32 [tokens], how many entries of its pools each token sees, from the first on.
    """
    tokens, heads, width = queries.shape
    pieces = _pieces(width, pool_size)
    group_heads = min(pl.cdiv(heads * pieces, ALIGNMENT) * ALIGNMENT, WGMMA_ROWS) // pieces
    groups = pl.cdiv(heads, group_heads)
    most_steps = pl.cdiv(places.shape[1] * pool_size * pieces, ROWS)
    span_steps = max(pl.cdiv(most_steps, max(CORES // (tokens * groups), 1)), SHORTEST_SPAN)
    spans = pl.cdiv(most_steps, span_steps)

    grouped = jnp.pad(queries.astype(jnp.bfloat16), ((0, 0), (0, groups * group_heads - heads), (0, 0)))
    grouped = grouped.reshape(tokens, groups, group_heads, pieces, -1).swapaxes(2, 3)
    grouped = jnp.repeat(grouped, pieces, axis=3)  # [tokens, groups, pieces, heads * pieces, width / pieces]
    rows = cache.reshape(-1, width // pieces)
    totals, log_masses = _attend_spans(grouped, rows, places, keys * pieces, pool_size, spans, span_steps, version)

    totals = totals[..., : group_heads * pieces, :].reshape(tokens, spans, -1, width)[:, :, :heads]
    log_masses = log_masses[..., : group_heads * pieces : pieces].reshape(tokens, spans, -1, 1)[:, :, :heads]
    is_set = (jnp.arange(spans) * span_steps * ROWS < keys[:, None] * pieces)[:, :, None, None]
    shares = 1 if spans == 1 else jax.nn.softmax(jnp.where(is_set, log_masses, -jnp.inf), axis=1, where=is_set)
    return jnp.where(is_set, shares * totals, 0).sum(1)


def _attend_spans(
    queries: Array, cache: Array, places: Array, seen: Array, pool_size: int, spans: int, span_steps: int, version: str
) -> tuple[Array, Array]:
    """Each span's result [tokens, spans, groups, 64, piece width], and the log of its softmax's denominator.

    `seen` counts rows of the cache. Rows of the result past a group's heads mean nothing.
    """
    tokens, groups, pieces, query_rows, width = queries.shape
    pool_rows = pool_size * pieces
    pools = ROWS // pool_rows  # in one step
    scores_shape = WGMMA_ROWS, ROWS
    total_shape = WGMMA_ROWS, width
    accumulator = plgpu.ACC(scores_shape, jnp.float32)

    def piece_of(axis: int) -> Array:
        return mosaic.tile_indices(scores_shape, axis) & (pieces - 1)

    def sparse_attention(block: Array, places_ref: Any, seen_ref: Any, queries_ref: Any, *refs: Any) -> None:
        cache_ref, totals_ref, log_masses_ref, queries_smem, entries_smem, adder_smem, queries_arrived, arrived = refs
        token, span, group = mosaic.unravel(block, (tokens, spans, groups))
        rows = seen_ref[token]
        start = span * span_steps * ROWS
        steps = jnp.minimum(span_steps, lax.div(rows - start + ROWS - 1, ROWS))

        def fetch(step: Array, stage: Array) -> None:
            first = (span * span_steps + step) * pools
            last = lax.div(rows - 1, pool_rows)
            # All are read before the first copy, so that their latencies overlap.
            for n, place in enumerate([places_ref[token, jnp.minimum(first + n, last)] for n in range(pools)]):
                pool = cache_ref.at[mosaic.window(place * pool_rows, pool_rows)]
                into = entries_smem.at[stage, pl.ds(n * pool_rows, pool_rows)]
                plgpu.copy_gmem_to_smem(pool, into, arrived.at[stage])

        def score(entries: Any) -> Array:
            """[heads * pieces, keys * pieces], with each score in all the places of its head and key."""

            def add_term(piece: Array, terms: Array) -> Array:
                def match(product: Any) -> Array:
                    plgpu.wgmma(product, queries_smem.at[piece], entries.transpose((1, 0)))
                    return product[...]

                return jnp.where(piece_of(1) == piece, pl.run_scoped(match, accumulator), terms)

            def add_pieces(scores: Any) -> Array:
                # Lanes cannot reach each other's columns, but a product can. Two bfloat16 keep 16 bits of a term.
                high = terms.astype(jnp.bfloat16)
                low = (terms - high.astype(jnp.float32)).astype(jnp.bfloat16)
                plgpu.wgmma(scores, high, adder_smem)
                plgpu.wgmma(scores, low, adder_smem)
                return scores[...]

            terms = lax.fori_loop(0, pieces, add_term, plgpu.layout_cast(jnp.zeros(scores_shape), plgpu.Layout.WGMMA))
            return terms if pieces == 1 else pl.run_scoped(add_pieces, accumulator)

        def add_step(step: Array, stage: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, mass, total = state
            entries = entries_smem.at[stage]
            rows_left = rows - start - step * ROWS
            plgpu.barrier_wait(arrived.at[stage])

            @pl.when(rows_left < ROWS)
            def clear_unseen_entries() -> None:  # they may be another request's NaN, which no zero weight hides
                @pl.loop(0, width, step=COLUMNS)
                def clear(offset: Array) -> None:
                    part = entries.at[:, mosaic.window(offset, COLUMNS)]
                    is_seen = mosaic.tile_indices((ROWS, COLUMNS), 0) < rows_left
                    part[...] = jnp.where(is_seen, mosaic.load_tile(part), 0)

                plgpu.commit_smem()

            scores = score(entries)
            is_own = (piece_of(0) == piece_of(1)) & (mosaic.tile_indices(scores_shape, 1) < rows_left)
            scores = jnp.where(is_own, scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(1))
            weights = jnp.exp(scores - mosaic.per_row(new_peak, scores_shape))
            fade = jnp.exp(peak - new_peak)

            def add_values(total: Any) -> None:
                plgpu.wgmma(total, weights.astype(jnp.bfloat16), entries)

            total = pl.run_state(add_values)(plgpu.ACC.init(total * mosaic.per_row(fade, total_shape)))
            return new_peak, mass * fade + weights.sum(1), total

        @pl.when(start < rows)
        def run() -> None:
            for piece in range(pieces):
                into = queries_smem.at[piece, pl.ds(0, query_rows)]
                plgpu.copy_gmem_to_smem(queries_ref.at[token, group, piece], into, queries_arrived)
            row, column = (mosaic.tile_indices(scores_shape, axis) for axis in (0, 1))
            adder_smem[...] = ((row ^ column) < pieces).astype(jnp.float32).astype(jnp.bfloat16)  # one key's pieces
            plgpu.commit_smem()
            plgpu.barrier_wait(queries_arrived)

            peak = plgpu.layout_cast(jnp.full(WGMMA_ROWS, LOWEST), plgpu.Layout.WGMMA.reduce(1))
            mass = plgpu.layout_cast(jnp.zeros(WGMMA_ROWS), plgpu.Layout.WGMMA.reduce(1))
            total = plgpu.layout_cast(jnp.zeros(total_shape), plgpu.Layout.WGMMA)
            peak, mass, total = mosaic.pipeline(steps, STAGES, fetch, add_step, (peak, mass, total))
            mosaic.store_tile(totals_ref.at[token, span, group], total * mosaic.per_row(1 / mass, total_shape))
            mosaic.store_tile(log_masses_ref.at[token, span, group], peak + jnp.log(mass))

    shape = tokens, spans, groups, WGMMA_ROWS
    results = [jax.ShapeDtypeStruct(shape + rest, jnp.float32) for rest in ((width,), ())]
    scratch = [
        mosaic.swizzled((pieces, WGMMA_ROWS, width), jnp.bfloat16),
        mosaic.swizzled((STAGES, ROWS, width), jnp.bfloat16),
        mosaic.swizzled((ROWS, ROWS), jnp.bfloat16),
        plgpu.Barrier(num_arrivals=pieces),
        plgpu.Barrier(num_arrivals=pools, num_barriers=STAGES),
    ]
    blocks = tokens * spans * groups
    kernel = mosaic.launch(sparse_attention, results, blocks=blocks, scratch=scratch, version=version, approximate=True)
    return kernel(places, seen, queries, cache)
