"""Attention over each query's chosen pools as a Mosaic GPU kernel, for entries that are keys and values at once.

A block attends one token's heads to one span of its pools, which it copies straight from the cache. A copy into
swizzled memory takes eight rows, and a block's registers hold 256 columns. So the cache is read as *pieces*: with
pools of 4 entries 512 wide, each entry is two rows of 256. A head has a row of the result for each piece. A key's
score is the sum over its pieces, and counts in each of those rows for that piece alone.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic, softmax_gpu
from moemesh.kernels.hopper import ALIGNMENT, CORES, WGMMA_ROWS
from moemesh.kernels.mosaic import SWIZZLE_COLUMNS, Ref
from moemesh.kernels.rounding import ceil_div, round_up
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.softmax import LOWEST, SoftmaxState

STEP_ROWS = 64  # of the cache, in one step
WIDEST_PIECE = 256  # by registers
WIDEST_ENTRY = 512  # by shared memory
SHORTEST_SPAN = 4  # steps; a shorter one would not pay for its merging
STAGES = 3
SCORES_SHAPE = (WGMMA_ROWS, STEP_ROWS)  # [heads * pieces, keys * pieces]


def supports(queries: Array, cache: Array, pool_size: int) -> bool:
    _, kv_heads, _, width = queries.shape
    pieces = _count_pieces(width, pool_size)
    is_tiled = width % (pieces * SWIZZLE_COLUMNS) == 0 and STEP_ROWS % (pool_size * pieces) == 0
    is_latent = kv_heads == 1 and cache.shape[-1] == width
    return cache.dtype == jnp.bfloat16 and is_latent and width <= WIDEST_ENTRY and is_tiled


def _count_pieces(width: int, pool_size: int) -> int:
    """Into how many rows each entry is cut."""
    return max(ceil_div(ALIGNMENT, pool_size), ceil_div(width, WIDEST_PIECE))


def attend_to_pools(
    queries: Array, cache: Array, places: Array, num_keys: Array, pool_size: int, version: KernelVersion
) -> Array:
    """float32 [tokens, heads, width]: the entries' mean by attention, or zeros for a token that sees none.

    Args:
        queries: [tokens, heads, width].
        cache: bfloat16 [entries, width].
        places: int32 [tokens, pools], where each of a token's pools is in the cache, counted in pools.
        num_keys: int32 [tokens], how many entries of its pools each token sees, from the first on.
    """
    tokens, heads, width = queries.shape
    pieces = _count_pieces(width, pool_size)
    group_heads = min(round_up(heads * pieces, ALIGNMENT), WGMMA_ROWS) // pieces  # the heads that share a block
    group_rows = group_heads * pieces
    groups = ceil_div(heads, group_heads)

    max_steps = ceil_div(places.shape[1] * pool_size * pieces, STEP_ROWS)
    wanted_spans = max(CORES // (tokens * groups), 1)
    span_steps = max(ceil_div(max_steps, wanted_spans), SHORTEST_SPAN)
    spans = ceil_div(max_steps, span_steps)

    grouped = jnp.pad(queries.astype(jnp.bfloat16), ((0, 0), (0, groups * group_heads - heads), (0, 0)))
    grouped = grouped.reshape(tokens, groups, group_heads, pieces, -1).swapaxes(2, 3)
    grouped = jnp.repeat(grouped, pieces, axis=3)  # [tokens, groups, pieces, group_rows, width / pieces]
    rows = cache.reshape(-1, width // pieces)
    outputs, log_sums = _attend_spans(grouped, rows, places, num_keys * pieces, pool_size, spans, span_steps, version)

    # XLA merges the spans. Those past a token's keys were never written.
    outputs = outputs[..., :group_rows, :].reshape(tokens, spans, -1, width)[:, :, :heads]
    log_sums = log_sums[..., :group_rows:pieces].reshape(tokens, spans, -1, 1)[:, :, :heads]
    span_starts = jnp.arange(spans) * span_steps * STEP_ROWS
    is_written = (span_starts < num_keys[:, None] * pieces)[:, :, None, None]  # [tokens, spans, 1, 1]
    span_weights: Array | int = 1
    if spans > 1:
        span_weights = jax.nn.softmax(jnp.where(is_written, log_sums, -jnp.inf), axis=1, where=is_written)
    return jnp.where(is_written, span_weights * outputs, 0).sum(1)


def _attend_spans(
    queries: Array,
    cache: Array,
    places: Array,
    seen_rows: Array,
    pool_size: int,
    spans: int,
    span_steps: int,
    version: KernelVersion,
) -> tuple[Array, Array]:
    """Each span's result, and the log-sum-exp of its scores. Rows of them past a group's heads mean nothing."""
    tokens, groups, pieces, group_rows, piece_width = queries.shape
    pool_rows = pool_size * pieces
    pools_per_step = STEP_ROWS // pool_rows
    grid = (tokens, spans, groups)

    def sparse_attention(
        block: Array,
        places_ref: Ref,  # [tokens, pools]
        seen_rows_ref: Ref,  # [tokens]: how many rows of its pools each token sees
        queries_ref: Ref,  # [tokens, groups, pieces, group_rows, piece width]
        cache_ref: Ref,  # [entries * pieces, piece width]
        outputs_ref: Ref,  # out: [tokens, spans, groups, WGMMA_ROWS, piece width]
        log_sums_ref: Ref,  # out: [tokens, spans, groups, WGMMA_ROWS]
        queries_smem: Ref,  # [pieces, WGMMA_ROWS, piece width]
        entries_smem: Ref,  # [STAGES, STEP_ROWS, piece width]
        adder_smem: Ref,  # [STEP_ROWS, STEP_ROWS]
        queries_barrier: Ref,
        entries_barriers: Ref,  # [STAGES]
    ) -> None:
        token, span, group = mosaic.unravel(block, grid)
        rows = seen_rows_ref[token]
        start = span * span_steps * STEP_ROWS
        steps = jnp.minimum(span_steps, mosaic.ceil_div(rows - start, STEP_ROWS))

        def fetch(step: Array, stage: Array) -> None:
            """Starts a copy for each pool of the step. Past the token's last pool, it copies that one again."""
            first_pool = (span * span_steps + step) * pools_per_step
            last_pool = lax.div(rows - 1, pool_rows)
            # All are read before the first copy, so that their latencies overlap.
            own_places = [places_ref[token, jnp.minimum(first_pool + n, last_pool)] for n in range(pools_per_step)]
            for n, place in enumerate(own_places):
                source = cache_ref.at[mosaic.window(place * pool_rows, pool_rows)]
                target = entries_smem.at[stage, pl.ds(n * pool_rows, pool_rows)]
                plgpu.copy_gmem_to_smem(source, target, entries_barriers.at[stage])

        def add_step(step: Array, stage: Array, state: SoftmaxState) -> SoftmaxState:
            entries = entries_smem.at[stage]
            rows_left = rows - start - step * STEP_ROWS
            plgpu.barrier_wait(entries_barriers.at[stage])
            _clear_unseen_entries(entries, rows_left)

            scores = _scores(queries_smem, entries, adder_smem)
            is_own_piece = _piece_indices(pieces, axis=0) == _piece_indices(pieces, axis=1)
            is_seen = mosaic.tile_indices(SCORES_SHAPE, 1) < rows_left
            scores = jnp.where(is_own_piece & is_seen, scores, -jnp.inf)
            return softmax_gpu.add_keys(state, scores, lambda: entries)

        @pl.when(start < rows)
        def run() -> None:
            for piece in range(pieces):
                target = queries_smem.at[piece, pl.ds(0, group_rows)]
                plgpu.copy_gmem_to_smem(queries_ref.at[token, group, piece], target, queries_barrier)
            _fill_adder(adder_smem, pieces)
            plgpu.barrier_wait(queries_barrier)

            state = mosaic.pipeline(steps, STAGES, fetch, add_step, _empty_state(piece_width))
            output = state.value_sum * mosaic.per_row(1 / state.weight_sum, state.value_sum.shape)
            mosaic.store_tile(outputs_ref.at[token, span, group], output)
            mosaic.store_tile(log_sums_ref.at[token, span, group], state.max_score + jnp.log(state.weight_sum))

    results = [
        jax.ShapeDtypeStruct((*grid, WGMMA_ROWS, piece_width), jnp.float32),
        jax.ShapeDtypeStruct((*grid, WGMMA_ROWS), jnp.float32),
    ]
    scratch = [
        mosaic.swizzled((pieces, WGMMA_ROWS, piece_width), jnp.bfloat16),
        mosaic.swizzled((STAGES, STEP_ROWS, piece_width), jnp.bfloat16),
        mosaic.swizzled((STEP_ROWS, STEP_ROWS), jnp.bfloat16),
        plgpu.Barrier(num_arrivals=pieces),
        plgpu.Barrier(num_arrivals=pools_per_step, num_barriers=STAGES),
    ]
    blocks = math.prod(grid)
    kernel = mosaic.launch(sparse_attention, results, blocks=blocks, scratch=scratch, version=version, approximate=True)
    return kernel(places, seen_rows, queries, cache)


def _empty_state(piece_width: int) -> SoftmaxState:
    return SoftmaxState(
        max_score=mosaic.as_column(jnp.full(WGMMA_ROWS, LOWEST)),
        weight_sum=mosaic.as_column(jnp.zeros(WGMMA_ROWS)),
        value_sum=mosaic.as_tile(jnp.zeros((WGMMA_ROWS, piece_width))),
    )


def _piece_indices(pieces: int, axis: int) -> Array:
    """The piece that each row, or each column, of the scores stands for. `pieces` is a power of two."""
    return mosaic.tile_indices(SCORES_SHAPE, axis) & (pieces - 1)


def _fill_adder(adder_smem: Ref, pieces: int) -> None:
    """Writes the matrix that sums each key's pieces: it has a one where row and column are of the same key."""
    row = mosaic.tile_indices(SCORES_SHAPE, 0)
    column = mosaic.tile_indices(SCORES_SHAPE, 1)
    is_same_key = (row ^ column) < pieces
    adder_smem[...] = is_same_key.astype(jnp.float32).astype(jnp.bfloat16)
    plgpu.commit_smem()


def _clear_unseen_entries(entries_smem: Ref, rows_left: Array) -> None:
    """Zeroes the rows past the token's last key. They may be another request's NaN, which no zero weight hides."""

    @pl.when(rows_left < STEP_ROWS)
    def clear() -> None:
        @pl.loop(0, entries_smem.shape[1], step=SWIZZLE_COLUMNS)
        def clear_columns(offset: Array) -> None:
            tile_smem = entries_smem.at[:, mosaic.window(offset, SWIZZLE_COLUMNS)]
            is_seen = mosaic.tile_indices((STEP_ROWS, SWIZZLE_COLUMNS), 0) < rows_left
            tile_smem[...] = jnp.where(is_seen, mosaic.load_tile(tile_smem), 0)

        plgpu.commit_smem()


def _scores(queries_smem: Ref, entries_smem: Ref, adder_smem: Ref) -> Array:
    """float32 [heads * pieces, keys * pieces], with each score in all the places of its head and key."""
    pieces = queries_smem.shape[0]
    accumulator_type = plgpu.ACC(SCORES_SHAPE, jnp.float32)

    def add_term(piece: Array, terms: Array) -> Array:
        """Multiplies one piece of the queries with all rows, and keeps the columns of the keys' same piece."""

        def multiply(accumulator: Ref) -> Array:
            plgpu.wgmma(accumulator, queries_smem.at[piece], entries_smem.transpose((1, 0)))
            return accumulator[...]

        is_same_piece = _piece_indices(pieces, axis=1) == piece
        return jnp.where(is_same_piece, pl.run_scoped(multiply, accumulator_type), terms)

    terms = lax.fori_loop(0, pieces, add_term, mosaic.as_tile(jnp.zeros(SCORES_SHAPE)))
    if pieces == 1:
        return terms

    def sum_pieces(accumulator: Ref) -> Array:
        # Lanes cannot reach each other's columns, but a product can. Two bfloat16 keep 16 bits of a term.
        high = terms.astype(jnp.bfloat16)
        low = (terms - high.astype(jnp.float32)).astype(jnp.bfloat16)
        plgpu.wgmma(accumulator, high, adder_smem)
        plgpu.wgmma(accumulator, low, adder_smem)
        return accumulator[...]

    return pl.run_scoped(sum_pieces, accumulator_type)
