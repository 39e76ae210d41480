"""How the GPU's paged attention shares out a batch.

A tile is a few of one sequence's tokens, with the heads that share a KV head: up to 64 rows of (token, head). Its
context is cut into spans, of one length for the whole batch. So the GPU is filled alike by many short contexts and by
one long one.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moemesh.kernels.hopper import ALIGNMENT, CORES, WGMMA_ROWS
from moemesh.kernels.sequences import Sequences, spread_work

ROWS = WGMMA_ROWS  # of a tile
KEYS = 64  # in one step
SHORTEST_SPAN = 2  # steps; a shorter one would not pay for its merging
BLOCKS = 2 * CORES  # that are worth cutting contexts for


class Spans(NamedTuple):
    """Each is int32 [spans]. The last spans of the batch come first, since a chunk's late tiles have most work."""

    number: Array  # in the order of the batch
    sequence: Array
    first_row: Array  # of all the batch's (token, head)
    row_zero: Array  # the row that the sequence's position 0 would have in the tile
    start: Array  # the first key
    stop: Array  # `start` for a span that is not needed


class Merges(NamedTuple):
    """Each is int32 [tokens]."""

    first_span: Array
    spans: Array  # 0 for padding
    first_row: Array  # in the tile


class SpanPlan(NamedTuple):
    spans: Spans
    merges: Merges


def heads_in_tile(heads: int) -> int:
    """Of each token. A KV head that has more is treated as several."""
    return max(size for size in range(1, heads + 1) if heads % size == 0 and _tokens_in_tile(size))


def padded_rows(tokens: int, heads: int) -> int:
    return max(tokens * heads + -tokens * heads % ALIGNMENT, ROWS)


def plan_spans(sequences: Sequences, kv_heads: int, all_heads: int) -> SpanPlan:
    tokens = len(sequences.owners)
    heads = heads_in_tile(all_heads)
    each = _tokens_in_tile(heads)
    tile_counts = -(-sequences.queries // each)
    tiles = min(tokens // each + len(tile_counts), tokens)
    sequence, number = spread_work(tile_counts, tiles)
    first_query = sequences.first_query[sequence]
    first_position = (sequences.length - sequences.queries)[sequence]
    keys = jnp.minimum(first_position + (number + 1) * each, sequences.length[sequence])  # that its last token sees
    keys = jnp.where(number < tile_counts[sequence], keys, 0)
    first_row = (first_query + number * each) * heads // ALIGNMENT * ALIGNMENT
    first_row = jnp.minimum(first_row, padded_rows(tokens, heads) - ROWS)

    wanted = -(-BLOCKS // (kv_heads * all_heads // heads))
    steps = -(-keys // KEYS)
    span_keys = KEYS * jnp.maximum(-(-steps.sum() // wanted), SHORTEST_SPAN)
    span_counts = -(-keys // span_keys)
    # Each tile's last span may be short, and there are at most `wanted` whole ones.
    own_tile, own_number = spread_work(span_counts, tiles + wanted)
    order = span_counts.sum() - 1 - jnp.arange(tiles + wanted)
    tile = own_tile[order]
    start = own_number[order] * span_keys
    stop = jnp.where(order < 0, start, jnp.minimum(start + span_keys, keys[tile]))
    row_zero = (first_query - first_position) * heads - first_row
    spans = Spans(order, sequence[tile], first_row[tile], row_zero[tile], start, stop)

    token = jnp.arange(tokens)
    owner = sequences.owners
    is_token = token < sequences.queries.sum()
    tile = (jnp.cumsum(tile_counts) - tile_counts)[owner] + (token - sequences.first_query[owner]) // each
    first_span = jnp.cumsum(span_counts) - span_counts
    fields = first_span[tile], span_counts[tile], token * heads - first_row[tile]
    return SpanPlan(spans, Merges(*(jnp.where(is_token, field, 0) for field in fields)))


def _tokens_in_tile(heads: int) -> int:
    """A tile starts at an aligned row, which may be before its first token."""
    return (ROWS - ALIGNMENT + math.gcd(heads, ALIGNMENT)) // heads
