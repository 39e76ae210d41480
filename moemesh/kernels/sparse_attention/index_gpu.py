"""The index of sparse attention as two Mosaic GPU kernels: one scores the pools, and one lists the best.

Between them a score is a *cost*, an int32 that is smaller for a better pool. Both kernels stop at each query's own
context, and skip a query that has no more pools than its budget.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.hopper import CORES, LANES, WGMMA_ROWS
from moemesh.kernels.sequences import Sequences, spread_work
from moemesh.kernels.sparse_attention.api import Index
from moemesh.kernels.threshold_gpu import LARGEST, STEP, Row

TILE = 8  # queries that share the keys which a block reads
STAGES = 2
SHORTEST_SPAN = 3  # steps of WGMMA_ROWS pools
SCORING_BLOCKS = 4 * CORES
COST_BYTES = 2**28  # the queries take turns, as many at a time as have room for costs of the longest context allowed
KEPT = 7  # costs of each group in registers, which is nearly always enough for a budget of 1,000
WORD = 32  # bits
SLOT_BITS = 12
LARGEST_BUDGET = 2048  # by registers


class Queries(NamedTuple):
    """Each has a leading axis of tokens."""

    vectors: Array  # bfloat16 [heads, width]
    weights: Array  # float32 [heads]
    sequence: Array
    pools: Array  # the whole ones that it sees
    tile_size: Array  # the queries in the tile that it opens, or 0. A tile is of one sequence
    tile_pools: Array  # those that this tile must score


class Spans(NamedTuple):
    """What each block scores: some steps of one tile's pools. Each is int32 [blocks]."""

    first_query: Array
    queries: Array
    sequence: Array
    last_page: Array
    first_step: Array
    steps: Array  # not positive for a block that is not needed


def takes(index: Index, budget: int) -> bool:
    _, heads, width = index.queries.shape
    is_tiled = heads % 8 == 0 and width % 64 == 0 and WGMMA_ROWS % index.keys.shape[2] == 0
    fits = heads <= 64 and width <= 128 and budget <= LARGEST_BUDGET
    return index.keys.dtype == jnp.bfloat16 and is_tiled and fits


def best_pools(
    index: Index, layer: Array | int, sequences: Sequences, positions: Array, pool_size: int, budget: int, version: str
) -> Array:
    """int32 [tokens, budget], in no order. A tie goes to the earlier pool.

    The row of a query with no more than `budget` whole pools is not set. Padding has the position -1.
    """
    tokens = len(positions)
    most_pools = pl.cdiv(sequences.page_table.shape[1] * index.keys.shape[2], STEP) * STEP
    turns = pl.cdiv(tokens, max(COST_BYTES // (4 * most_pools * TILE), 1) * TILE)
    each_turn = pl.cdiv(tokens, turns * TILE) * TILE

    token = jnp.arange(tokens)
    first = sequences.first_query[sequences.owners]
    opens_tile = (positions >= 0) & ((token % TILE == 0) | (token == first))
    size = jnp.minimum(first + sequences.queries[sequences.owners] - token, TILE - token % TILE)
    size = jnp.where(opens_tile, size, 0)
    tile_pools = (positions + size) // pool_size
    tile_pools = jnp.where(opens_tile & (tile_pools > budget), tile_pools, 0)
    vectors = index.queries.astype(jnp.bfloat16)
    weights = index.weights.astype(jnp.float32)
    queries = Queries(vectors, weights, sequences.owners, (positions + 1) // pool_size, size, tile_pools)

    def in_turns(x: Array) -> Array:
        padded = jnp.pad(x, [(0, turns * each_turn - tokens)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(turns, each_turn, *x.shape[1:])

    def choose(own: Queries) -> Array:
        costs = _score(own, index.keys, layer, sequences.page_table, most_pools, version)
        return _list_best(costs, own.pools, budget, version)

    return lax.map(choose, jax.tree.map(in_turns, queries)).reshape(turns * each_turn, -1)[:tokens, :budget]


def _spans(queries: Queries, sequences: int, pools_per_page: int) -> Spans:
    """Cuts the tiles' pools into spans of one length, so that one long context keeps all cores busy."""
    tokens = len(queries.pools)
    steps = pl.cdiv(queries.tile_pools, WGMMA_ROWS)
    length = jnp.maximum(pl.cdiv(steps.sum(), SCORING_BLOCKS), SHORTEST_SPAN)
    most_tiles = min(tokens // TILE + sequences, tokens)
    tile, number = spread_work(-(-steps // length), SCORING_BLOCKS + most_tiles)
    last_page = (queries.tile_pools[tile] - 1) // pools_per_page
    own_steps = jnp.minimum(steps[tile] - number * length, length)
    return Spans(tile, queries.tile_size[tile], queries.sequence[tile], last_page, number * length, own_steps)


def _score(
    queries: Queries, keys: Array, layer: Array | int, page_table: Array, most_pools: int, version: str
) -> Array:
    """The costs, int32 [tokens, most_pools]. Those of pools that a query does not see are not set."""
    tokens, heads, width = queries.vectors.shape
    _, layer_pages, pools_per_page = keys.shape[:3]
    pages = WGMMA_ROWS // pools_per_page  # in one step
    shape = WGMMA_ROWS, heads
    spans = _spans(queries, len(page_table), pools_per_page)

    def score_pools(block: Array, spans_ref: Any, layer_ref: Any, table_ref: Any, *refs: Any) -> None:
        queries_ref, weights_ref, keys_ref, costs_ref, queries_smem, keys_smem, query_arrived, arrived = refs
        span = Spans(*(spans_ref[field, block] for field in range(len(spans))))
        first_page = layer_ref[0] * layer_pages

        def fetch(step: Array, stage: Array) -> None:
            first = (span.first_step + step) * pages
            # All are read before the first copy, so that their latencies overlap.
            page_ids = [table_ref[span.sequence, jnp.minimum(first + n, span.last_page)] for n in range(pages)]
            for n, page in enumerate(page_ids):
                rows = pl.ds((first_page + page) * pools_per_page, pools_per_page)
                into = keys_smem.at[stage, pl.ds(n * pools_per_page, pools_per_page)]
                plgpu.copy_gmem_to_smem(keys_ref.at[rows], into, arrived.at[stage])

        def score_step(step: Array, stage: Array, _: None) -> None:
            plgpu.barrier_wait(arrived.at[stage])
            # A page has too few keys to fill a swizzled tile, so they go to `wgmma` through registers.
            own_keys = mosaic.load_tile(keys_smem.at[stage])
            columns = mosaic.window((span.first_step + step) * WGMMA_ROWS, WGMMA_ROWS)

            @pl.loop(0, span.queries)
            def score_query(n: Array) -> None:
                def match(matches: Any) -> Array:
                    plgpu.wgmma(matches, own_keys, queries_smem.at[n].transpose((1, 0)))
                    return matches[...]

                query = span.first_query + n
                weights = plgpu.load(weights_ref.at[query], layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
                weights = plgpu.layout_cast(lax.broadcast_in_dim(weights, shape, [1]), plgpu.Layout.WGMMA)
                matches = pl.run_scoped(match, plgpu.ACC(shape, jnp.float32))
                mosaic.store_tile(costs_ref.at[query, columns], _cost((weights * jnp.maximum(matches, 0.0)).sum(1)))

        @pl.when(span.steps > 0)
        def run() -> None:
            @pl.loop(0, span.queries)
            def fetch_query(n: Array) -> None:
                plgpu.copy_gmem_to_smem(queries_ref.at[span.first_query + n], queries_smem.at[n], query_arrived.at[n])

            pl.loop(0, span.queries)(lambda n: plgpu.barrier_wait(query_arrived.at[n]))
            mosaic.pipeline(span.steps, STAGES, fetch, score_step, None)

    scratch = [
        mosaic.swizzled((TILE, heads, width), jnp.bfloat16),
        plgpu.SMEM((STAGES, WGMMA_ROWS, width), jnp.bfloat16),
        plgpu.Barrier(num_barriers=TILE),
        plgpu.Barrier(num_arrivals=pages, num_barriers=STAGES),
    ]
    costs = jax.ShapeDtypeStruct((tokens, most_pools), jnp.int32)
    kernel = mosaic.launch(score_pools, costs, blocks=len(spans.steps), scratch=scratch, version=version)
    rows = keys.reshape(-1, width)
    return kernel(jnp.stack(spans), mosaic.scalar(layer), page_table, queries.vectors, queries.weights, rows)


def _cost(scores: Array) -> Array:
    """0 and -0 cost the same."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    magnitude = bits & LARGEST
    return jnp.where(bits < 0, magnitude, -magnitude)


def _list_best(costs: Array, pools: Array, budget: int, version: str) -> Array:
    """int32 [tokens, budget padded]: for each row, the indices of the smallest among its first `pools` costs."""
    slots = pl.cdiv(budget, LANES) * LANES

    def list_best_pools(token: Array, costs_ref: Any, pools_ref: Any, best_ref: Any, marks_smem: Any) -> None:
        length = pools_ref[token]

        @pl.when(length > budget)
        def run() -> None:
            row = Row(costs_ref.at[token], KEPT, length)
            limit = row.threshold(lambda _: 1.0, jnp.float32(budget), jnp.int32(-LARGEST), jnp.int32(LARGEST))
            below, within = row.weights_within([limit - 1, limit], lambda _: 1.0)
            last_tie = lax.cond(within > budget, lambda: row.place_of(limit, budget - below), lambda: length)

            def is_chosen(cost: Array, pool: Array) -> Array:
                return (pool < length) & ((cost < limit) | ((cost == limit) & (pool <= last_tie)))

            best_ref[token] = _indices_where(is_chosen, costs_ref.at[token], length, slots, marks_smem)

    best = jax.ShapeDtypeStruct((len(costs), slots), jnp.int32)
    scratch = [plgpu.SMEM((2, LANES), jnp.int32)]
    return mosaic.launch(list_best_pools, best, blocks=len(costs), scratch=scratch, version=version)(costs, pools)


def _indices_where(
    is_chosen: Callable[[Array, Array], Array], row_ref: Any, length: Array, slots: int, marks_smem: Any
) -> Array:
    """int32 [slots]. A lane cannot store to a place of its choice, so each slot looks for its own element.

    Each lane marks 32 elements in a word. The words then pass all slots in turn, and a slot holds on to the one that
    has its element.
    """
    slot = mosaic.lane_indices(slots)
    chunk_size = WORD * LANES

    def pass_chunk(chunk: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        words = counts = mosaic.across_lanes(jnp.zeros(LANES, jnp.int32))
        for bit in range(WORD):
            start = chunk * chunk_size + bit * LANES
            elements = mosaic.load_vector(row_ref.at[mosaic.window(start, LANES)])
            mark = is_chosen(elements, start + mosaic.lane_indices(LANES)).astype(jnp.int32)
            words |= mark << bit
            counts += mark
        marks_smem[0] = words
        marks_smem[1] = counts

        def pass_word(lane: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            filled, word, origin = state  # an origin is the word's number, and the slot of its first element
            # The vector comes first: Mosaic makes the result unsigned if a scalar does.
            word = jnp.where(slot < filled, word, marks_smem[0, lane])
            origin = jnp.where(slot < filled, origin, ((chunk * LANES + lane) << SLOT_BITS) + filled)
            return filled + marks_smem[1, lane], word, origin

        return lax.fori_loop(0, LANES, pass_word, state, unroll=8)

    zeros = mosaic.across_lanes(jnp.zeros(slots, jnp.int32))
    chunks = lax.div(length + chunk_size - 1, chunk_size)
    _, word, origin = lax.fori_loop(0, chunks, pass_chunk, (jnp.int32(0), zeros, zeros))

    to_skip = slot - (origin & (2**SLOT_BITS - 1))  # marks in the word
    own_bit = zeros
    for bit in range(WORD):
        to_skip -= lax.shift_right_logical(word, bit) & 1
        own_bit += (to_skip >= 0).astype(jnp.int32)
    number = lax.shift_right_logical(origin, SLOT_BITS)
    lane = number & (LANES - 1)
    return (number - lane) * WORD + own_bit * LANES + lane
