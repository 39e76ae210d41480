"""The Mosaic GPU kernel that lists each query's best pools, with a block to a query.

It first finds the cost of the worst pool that is within the budget, and then collects the pools that cost no more.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.hopper import LANES
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.rounding import round_up
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.threshold_gpu import LARGEST, Row, count_once

LARGEST_BUDGET = 2048  # by registers
KEPT = 7  # costs of each group in registers, which is nearly always enough for a budget of 1,000
WORD_BITS = 32
CHUNK = WORD_BITS * LANES  # the elements that all lanes mark with one word each
POSITION_BITS = 12  # enough for a position in the list

type IsChosen = Callable[[Array, Array], Array]  # takes a vector of elements, and their indices


def list_best(costs: Array, num_pools: Array, budget: int, version: KernelVersion) -> Array:
    """int32 [tokens, budget padded]: for each row, the indices of the smallest among its first `num_pools` costs."""
    tokens = len(costs)
    list_length = round_up(budget, LANES)

    def list_best_pools(
        token: Array,
        costs_ref: Ref,  # [tokens, pools]
        num_pools_ref: Ref,  # [tokens]
        best_ref: Ref,  # out: [tokens, list_length]
        marks_smem: Ref,  # [2, LANES]
    ) -> None:
        length = num_pools_ref[token]

        @pl.when(length > budget)
        def run() -> None:
            row = Row(costs_ref.at[token], KEPT, length)
            limit = row.threshold(count_once, jnp.float32(budget), jnp.int32(-LARGEST), jnp.int32(LARGEST))
            # Of the pools that cost just the limit, the earliest fill what is left of the budget.
            below, within = row.weights_within([limit - 1, limit], count_once)
            last_tie = lax.cond(within > budget, lambda: row.index_of(limit, budget - below), lambda: length)

            def is_chosen(cost: Array, pool: Array) -> Array:
                is_seen = pool < length
                is_cheaper = cost < limit
                wins_tie = (cost == limit) & (pool <= last_tie)
                return is_seen & (is_cheaper | wins_tie)

            best_ref[token] = _indices_where(is_chosen, costs_ref.at[token], length, list_length, marks_smem)

    best = jax.ShapeDtypeStruct((tokens, list_length), jnp.int32)
    scratch = [plgpu.SMEM((2, LANES), jnp.int32)]
    kernel = mosaic.launch(list_best_pools, best, blocks=tokens, scratch=scratch, version=version)
    return kernel(costs, num_pools)


class _Listing(NamedTuple):
    """What each position of the list knows, after some of the words of marks have passed."""

    filled: Array  # int32 []: the marks so far. A position below this has found its word
    word: Array  # int32 [list_length]: the word that has the position's element
    origin: Array  # int32 [list_length]: that word's number, and in the low bits the position of its first mark


def _indices_where(is_chosen: IsChosen, row_ref: Ref, length: Array, list_length: int, marks_smem: Ref) -> Array:
    """A stream compaction: the indices of the chosen elements, int32 [list_length].

    A lane cannot store to a place of its choice, so each position of the list looks for its own element. Each lane
    marks 32 elements in a word. The words then pass all positions in turn, and a position holds on to the one that
    has its element.
    """
    position = mosaic.lane_indices(list_length)

    def pass_chunk(chunk: Array, listing: _Listing) -> _Listing:
        words, counts = _mark_chunk(is_chosen, row_ref, chunk)
        marks_smem[0] = words  # so that every lane can read every word
        marks_smem[1] = counts

        def pass_word(lane: Array, listing: _Listing) -> _Listing:
            filled = listing.filled
            # The vector comes first: Mosaic makes the result unsigned if a scalar does.
            word = jnp.where(position < filled, listing.word, marks_smem[0, lane])
            origin = jnp.where(position < filled, listing.origin, ((chunk * LANES + lane) << POSITION_BITS) + filled)
            return _Listing(filled + marks_smem[1, lane], word, origin)

        return lax.fori_loop(0, LANES, pass_word, listing, unroll=8)

    zeros = mosaic.across_lanes(jnp.zeros(list_length, jnp.int32))
    chunks = mosaic.ceil_div(length, CHUNK)
    listing = lax.fori_loop(0, chunks, pass_chunk, _Listing(jnp.int32(0), zeros, zeros))

    # Each position finds its own bit in its word, past the marks of the positions before it.
    marks_to_skip = position - (listing.origin & (2**POSITION_BITS - 1))
    own_bit = zeros
    for bit in range(WORD_BITS):
        marks_to_skip -= lax.shift_right_logical(listing.word, bit) & 1
        own_bit += (marks_to_skip >= 0).astype(jnp.int32)

    word_number = lax.shift_right_logical(listing.origin, POSITION_BITS)
    lane = word_number & (LANES - 1)
    chunk_start = (word_number - lane) * WORD_BITS
    return chunk_start + own_bit * LANES + lane


def _mark_chunk(is_chosen: IsChosen, row_ref: Ref, chunk: Array) -> tuple[Array, Array]:
    """Each lane's word of marks, and its count of them. Bit b stands for the chunk's element b * LANES + lane."""
    zeros = mosaic.across_lanes(jnp.zeros(LANES, jnp.int32))
    words = zeros
    counts = zeros
    for bit in range(WORD_BITS):
        start = chunk * CHUNK + bit * LANES
        elements = mosaic.load_vector(row_ref.at[mosaic.window(start, LANES)])
        mark = is_chosen(elements, start + mosaic.lane_indices(LANES)).astype(jnp.int32)
        words |= mark << bit
        counts += mark
    return words, counts
