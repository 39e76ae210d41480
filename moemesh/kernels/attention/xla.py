"""Paged attention in plain JAX, in loops whose lengths follow the batch's real contexts."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.attention.base import EntryLayout, as_float32
from moemesh.kernels.rounding import ceil_div
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.softmax import LOWEST, SoftmaxState

DECODE_GROUP = 16  # decodes that share a loop; they are sorted by length, so little of it is wasted
QUERY_TILE = 64
KEY_BLOCK = 64

type Fetch = Callable[[Array], tuple[Array, Array]]  # see `online_softmax`


def paged_attention(
    queries: Array,
    cache: Array,
    layer: Array | int,
    sequences: Sequences,
    layout: EntryLayout,
    window: int | None,
    sinks: Array | None,
) -> Array:
    """See `api.paged_attention`. It takes the decodes a group at a time, and then each chunk a tile at a time."""
    tokens = len(queries)
    max_sequences = len(sequences.seq_lens)
    group_size = min(max_sequences, DECODE_GROUP)
    tile_size = min(tokens, QUERY_TILE)
    padded_queries = jnp.pad(queries, ((0, tile_size), (0, 0), (0, 0), (0, 0)))
    own_sinks = None if sinks is None else sinks[layer]

    def attend(queries: Array, last_seen: Array, page_table: Array) -> Array:
        blocks, fetch = _blocks_seen(last_seen, window, cache, layer, page_table)
        return online_softmax(queries, blocks, fetch, layout, own_sinks)

    def attend_decodes(group: Array, result: Array) -> Array:
        first = jnp.minimum(group * group_size, max_sequences - group_size)  # a decode's token has its own index
        own_queries = lax.dynamic_slice_in_dim(queries, first, group_size)
        lengths = lax.dynamic_slice_in_dim(sequences.seq_lens, first, group_size)
        page_table = lax.dynamic_slice_in_dim(sequences.page_table, first, group_size)
        is_decode = first + jnp.arange(group_size) < sequences.decode_count
        last_seen = jnp.where(is_decode, lengths - 1, -1)
        attended = attend(own_queries[:, None], last_seen[:, None], page_table)
        return lax.dynamic_update_slice_in_dim(result, attended[:, 0], first, 0)

    def attend_chunk(sequence: Array, result: Array) -> Array:
        query_len = sequences.query_lens[sequence]
        seq_len = sequences.seq_lens[sequence]

        def attend_tile(tile: Array, result: Array) -> Array:
            # A chunk's last tile runs on into the next chunk, which then overwrites those rows.
            first = sequences.query_starts[sequence] + tile * tile_size
            positions = seq_len - query_len + tile * tile_size + jnp.arange(tile_size)
            own_queries = lax.dynamic_slice_in_dim(padded_queries, first, tile_size)
            last_seen = jnp.minimum(positions, seq_len - 1)
            attended = attend(own_queries[None], last_seen[None], sequences.page_table[sequence][None])
            return lax.dynamic_update_slice_in_dim(result, attended[0], first, 0)

        return lax.fori_loop(0, ceil_div(query_len, tile_size), attend_tile, result)

    result = jnp.zeros((*padded_queries.shape[:-1], layout.value_width), jnp.float32)
    result = lax.fori_loop(0, ceil_div(sequences.decode_count, group_size), attend_decodes, result)
    if tokens > 1:
        result = lax.fori_loop(sequences.decode_count, sequences.sequence_count, attend_chunk, result)
    return result[:tokens]


def _blocks_seen(
    last_seen: Array,  # [sequences, queries]: the last position that each query sees, in rising order
    window: int | None,
    cache: Array,
    layer: Array | int,
    page_table: Array,  # [sequences, pages]
) -> tuple[Array, Fetch]:
    """How many blocks of pages the longest context or window present has, and the function that reads one."""
    page_size = cache.shape[2]
    pages_per_block = max(KEY_BLOCK // page_size, 1)
    block_size = pages_per_block * page_size

    def fetch(block: Array) -> tuple[Array, Array]:
        table_columns = block * pages_per_block + jnp.arange(pages_per_block)
        page_ids = jnp.take(page_table, table_columns, axis=1, mode="clip")  # [sequences, pages_per_block]
        entries = cache[layer, page_ids].reshape(len(page_table), block_size, *cache.shape[3:])
        positions = block * block_size + jnp.arange(block_size)
        return entries, positions <= last_seen[:, :, None]

    if window is None:
        return last_seen.max() // block_size + 1, fetch

    # Each sequence starts at a block of its own. Blocks keep their bounds, so a token's sums keep their order.
    first_seen = jnp.maximum(last_seen - window + 1, 0)  # [sequences, queries]
    first_block = first_seen[:, :1] // block_size  # [sequences, 1]

    def fetch_in_window(index: Array) -> tuple[Array, Array]:
        block = first_block + index  # [sequences, 1]
        table_columns = block * pages_per_block + jnp.arange(pages_per_block)
        page_ids = jnp.take_along_axis(page_table, table_columns, axis=1, mode="clip")  # [sequences, pages_per_block]
        entries = cache[layer, page_ids].reshape(len(page_table), block_size, *cache.shape[3:])
        positions = block[:, :, None] * block_size + jnp.arange(block_size)  # [sequences, 1, keys]
        return entries, (first_seen[:, :, None] <= positions) & (positions <= last_seen[:, :, None])

    return (last_seen // block_size - first_block).max() + 1, fetch_in_window


def online_softmax(
    queries: Array, num_blocks: Array | int, fetch: Fetch, layout: EntryLayout, sinks: Array | None = None
) -> Array:
    """Attends queries [sequences, queries, kv_heads, heads, key width] to one block of entries after another.

    `fetch(block)` gives the entries [sequences, keys, kv_heads, entry width], and which of those keys each query
    sees, bool [sequences, queries, keys]. `sinks` are those of one layer, [kv_heads * heads].
    """

    def add_block(block: Array, state: SoftmaxState) -> SoftmaxState:
        entries, is_seen = fetch(block)
        precision = lax.Precision.HIGHEST if entries.dtype == jnp.float32 else None
        # A page's unused end holds another request's entries. They may be NaN, which no zero weight hides.
        is_used = is_seen.any(1)[:, :, None, None]
        entries = jnp.where(is_used, as_float32(entries), 0)
        keys = entries[..., : queries.shape[-1]]
        values = entries[..., layout.value_columns]

        scores = jnp.einsum("sqkhd,stkd->skqht", queries, keys, precision=precision)
        scores = jnp.where(is_seen[:, None, :, None], scores, -jnp.inf)  # [sequences, kv_heads, queries, heads, keys]
        max_score = jnp.maximum(state.max_score, scores.max(-1))
        weights = jnp.exp(scores - max_score[..., None])
        rescale = jnp.exp(state.max_score - max_score)

        weighted_values = jnp.einsum("skqht,stkd->skqhd", weights, values, precision=precision)
        weight_sum = state.weight_sum * rescale + weights.sum(-1)
        value_sum = state.value_sum * rescale[..., None] + weighted_values
        return SoftmaxState(max_score, weight_sum, value_sum)

    shape = queries.swapaxes(1, 2).shape[:-1]  # [sequences, kv_heads, queries, heads]
    state = lax.fori_loop(0, num_blocks, add_block, _first_state(shape, layout.value_width, sinks))
    weight_sum = jnp.maximum(state.weight_sum, 1)  # it is 0 for padding, and else at least 1
    return (state.value_sum / weight_sum[..., None]).swapaxes(1, 2)


def _first_state(shape: tuple[int, ...], value_width: int, sinks: Array | None) -> SoftmaxState:
    """The state of queries [sequences, kv_heads, queries, heads] that have seen nothing but their sinks."""
    if sinks is None:
        return SoftmaxState(jnp.full(shape, LOWEST, jnp.float32), jnp.zeros(shape), jnp.zeros((*shape, value_width)))
    _, kv_heads, _, heads = shape
    max_score = jnp.broadcast_to(sinks.reshape(kv_heads, 1, heads), shape)
    return SoftmaxState(jnp.maximum(max_score, LOWEST), jnp.ones(shape), jnp.zeros((*shape, value_width)))
