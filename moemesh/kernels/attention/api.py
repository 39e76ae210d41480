"""Causal attention over a paged cache, for a flat batch that mixes decodes and prefill chunks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moemesh.kernels import native
from moemesh.kernels.attention.spans import plan_spans
from moemesh.kernels.selection import DIFFERENTIABLE, MOSAIC_VERSIONS, XLA
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.usage import record

DECODE_GROUP = 16  # decodes that share a loop; they are sorted by length, so little of it is wasted
QUERY_TILE = 64
KEY_BLOCK = 64


@dataclass(frozen=True)
class EntryLayout:
    """Where a cache entry keeps its value. Its key is at the start, as wide as a query."""

    value_start: int
    value_width: int


def write_entries(cache: Array, layer: Array | int, places: Array, entries: Array) -> Array:
    """Stores entries [tokens, kv_heads, width] at places page * page_size + offset; skips those of -1."""
    page, offset = jnp.divmod(places, cache.shape[2])
    page = jnp.where(places < 0, cache.shape[1], page)
    return cache.at[layer, page, offset].set(entries.astype(cache.dtype), mode="drop")


def plan_attention(sequences: Sequences, kv_heads: int, heads: int, *, version: str = XLA) -> Any:
    """How `paged_attention` shares out a batch, for one device's KV heads with `heads` query heads each.

    It is the same for all layers, so a step makes it once.
    """
    return plan_spans(sequences, kv_heads, heads) if version in MOSAIC_VERSIONS else None


def paged_attention(
    queries: Array,
    cache: Array,
    layer: Array | int,
    sequences: Sequences,
    layout: EntryLayout,
    plan: Any = None,
    *,
    version: str = XLA,
) -> Array:
    """Attends each query to its sequence's entries, up to and including its own.

    Args:
        queries: float32 [tokens, kv_heads, heads per kv head, key width], already scaled.
        cache: [layers, pages, page_size, kv_heads, entry width], holding this batch's entries too.
        plan: from `plan_attention`; without it, one is made here.

    Returns:
        float32 [tokens, kv_heads, heads per kv head, value width]. Rows of padding are finite.
    """
    if version == DIFFERENTIABLE:
        entries = cache[layer].reshape(1, len(queries), *cache.shape[3:])
        is_seen = jnp.tri(len(queries), dtype=bool)
        return online_softmax(queries[None], 1, lambda _: (entries, is_seen[None]), layout)[0]
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.attention import gpu as attention_gpu

        if attention_gpu.takes(queries, cache, layout):
            record("attention", version)
            plan = plan or plan_spans(sequences, *queries.shape[1:3])
            return attention_gpu.attend_on_gpu(queries, cache, layer, sequences.page_table, layout, plan, version)
        version = XLA
    record("attention", version)
    if version == XLA:
        return _in_loops(queries, cache, layer, sequences, layout)
    result = jax.ShapeDtypeStruct((*queries.shape[:-1], layout.value_width), jnp.float32)
    extents = sequences.first_query, sequences.queries, sequences.length, sequences.page_table
    settings = {"value_start": np.int64(layout.value_start), "avx512": version == native.AVX512}
    return jax.ffi.ffi_call(native.PAGED_ATTENTION, result)(queries, cache, jnp.int32(layer), *extents, **settings)


def _in_loops(queries: Array, cache: Array, layer: Array | int, sequences: Sequences, layout: EntryLayout) -> Array:
    tokens = len(queries)
    slots = len(sequences.length)
    group = min(slots, DECODE_GROUP)
    tile = min(tokens, QUERY_TILE)

    def attend_decodes(index: Array, result: Array) -> Array:
        first = jnp.minimum(index * group, slots - group)
        own, length, page_table = (
            lax.dynamic_slice_in_dim(x, first, group) for x in (queries, sequences.length, sequences.page_table)
        )
        last = jnp.where(first + jnp.arange(group) < sequences.decodes, length - 1, -1)
        attended = _attend(own[:, None], last[:, None], cache, layer, page_table, layout)
        return lax.dynamic_update_slice_in_dim(result, attended[:, 0], first, 0)

    def attend_chunk(sequence: Array, result: Array) -> Array:
        count = sequences.queries[sequence]
        length = sequences.length[sequence]

        def attend_tile(index: Array, result: Array) -> Array:
            # A chunk's last tile runs on into the next chunk, which then overwrites those rows.
            first = sequences.first_query[sequence] + index * tile
            positions = length - count + index * tile + jnp.arange(tile)
            own = lax.dynamic_slice_in_dim(padded, first, tile)
            last = jnp.minimum(positions, length - 1)
            attended = _attend(own[None], last[None], cache, layer, sequences.page_table[sequence][None], layout)
            return lax.dynamic_update_slice_in_dim(result, attended[0], first, 0)

        return lax.fori_loop(0, -(-count // tile), attend_tile, result)

    padded = jnp.pad(queries, ((0, tile), (0, 0), (0, 0), (0, 0)))
    result = jnp.zeros((*padded.shape[:-1], layout.value_width), jnp.float32)
    result = lax.fori_loop(0, -(-sequences.decodes // group), attend_decodes, result)
    if tokens > 1:
        result = lax.fori_loop(sequences.decodes, sequences.size, attend_chunk, result)
    return result[:tokens]


def _attend(
    queries: Array,  # [sequences, queries, kv_heads, heads, key width]
    last: Array,  # [sequences, queries]: the last position that each query sees
    cache: Array,
    layer: Array | int,
    page_table: Array,  # [sequences, pages]
    layout: EntryLayout,
) -> Array:
    """Stops at the longest context present."""
    page_size = cache.shape[2]
    pages = max(KEY_BLOCK // page_size, 1)
    block = pages * page_size

    def fetch(index: Array) -> tuple[Array, Array]:
        page_ids = jnp.take(page_table, index * pages + jnp.arange(pages), axis=1, mode="clip")
        entries = cache[layer, page_ids].reshape(len(queries), block, *cache.shape[3:])
        return entries, index * block + jnp.arange(block) <= last[:, :, None]

    return online_softmax(queries, last.max() // block + 1, fetch, layout)


def online_softmax(
    queries: Array, blocks: Array | int, fetch: Callable[[Array], tuple[Array, Array]], layout: EntryLayout
) -> Array:
    """Attends queries [sequences, queries, kv_heads, heads, key width] to one block of entries after another.

    `fetch(index)` gives a block [sequences, keys, kv_heads, entry width], and which of its keys each query
    sees, bool [sequences, queries, keys].
    """

    def add_block(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, mass, total = state  # [sequences, kv_heads, queries, heads] twice, then with the value width
        entries, is_seen = fetch(index)
        precision = lax.Precision.HIGHEST if entries.dtype == jnp.float32 else None
        # A page's unused end holds another request's entries. They may be NaN, which no zero weight hides.
        entries = jnp.where(is_seen.any(1)[:, :, None, None], entries.astype(jnp.float32), 0)
        keys = entries[..., : queries.shape[-1]]
        values = entries[..., layout.value_start : layout.value_start + layout.value_width]
        scores = jnp.einsum("sqkhd,stkd->skqht", queries, keys, precision=precision)
        scores = jnp.where(is_seen[:, None, :, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1))
        weights = jnp.exp(scores - new_peak[..., None])
        fade = jnp.exp(peak - new_peak)
        added = jnp.einsum("skqht,stkd->skqhd", weights, values, precision=precision)
        return new_peak, mass * fade + weights.sum(-1), total * fade[..., None] + added

    shape = queries.swapaxes(1, 2).shape[:-1]
    start = (
        jnp.full(shape, jnp.finfo(jnp.float32).min),
        jnp.zeros(shape),
        jnp.zeros((*shape, layout.value_width)),
    )
    _, mass, total = lax.fori_loop(0, blocks, add_block, start)
    return (total / jnp.maximum(mass, 1)[..., None]).swapaxes(1, 2)  # mass is 0 for padding, else at least 1
