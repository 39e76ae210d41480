"""Trials of sparse attention, in the shapes of GLM-5.3-Flash with tp=8."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

from moemesh.kernels.attention import EntryLayout
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.sparse_attention import Index, sparse_attention
from moemesh.kernels.trials.trial import PAGE_SIZE, ROUNDING_TOLERANCE, Trial, make_sequences, noise

HEADS = 8
WIDTH = 512
INDEX_HEADS = 32
INDEX_WIDTH = 128
POOL_SIZE = 4


def trials(scale: int) -> Iterator[Trial]:
    if scale == 1:
        yield sparse_trial("mixed", [(1, 1102), (1, 7), (3, 150)], budget=36)
    else:
        yield sparse_trial("decode", [(1, 4096 * scale + 1)] + [(1, 512 * scale + 2)] * 7, budget=512)
        yield sparse_trial("prefill", [(32 * scale, 512 * scale)], budget=512)


def sparse_trial(case: str, lengths: list[tuple[int, int]], budget: int) -> Trial:
    """`lengths` has each sequence's queries, and its tokens in all."""
    sequences = make_sequences(lengths)
    tokens = len(sequences.owners)
    pages = sequences.page_table.size
    queries = noise((tokens, 1, HEADS, WIDTH), jnp.bfloat16).astype(np.float32) / 16
    cache = noise((2, pages, PAGE_SIZE, 1, WIDTH), jnp.bfloat16)
    # Whole numbers make the scores exact, so that both versions choose the same pools.
    index_queries = np.round(noise((tokens, INDEX_HEADS, INDEX_WIDTH), np.float32))
    index_weights = np.round(noise((tokens, INDEX_HEADS), np.float32))
    keys = np.round(noise((2, pages, PAGE_SIZE // POOL_SIZE, 1, INDEX_WIDTH), np.float32)).astype(jnp.bfloat16)
    index = Index._make([index_queries, index_weights, keys])
    seen = np.concatenate([np.arange(length - count, length) + 1 for count, length in lengths])
    attended = int(np.minimum(seen, budget * POOL_SIZE).sum())
    all_entries = int(sequences.length.sum())
    moved = 2 * (all_entries // POOL_SIZE * INDEX_WIDTH + min(attended, all_entries) * WIDTH)
    flops = 2 * int(seen.sum()) // POOL_SIZE * INDEX_HEADS * INDEX_WIDTH + 4 * attended * HEADS * WIDTH

    def attend(queries: Array, cache: Array, layer: Array, sequences: Sequences, index: Index, version: str) -> Array:
        return sparse_attention(queries, cache, layer, sequences, EntryLayout(0, WIDTH), index, budget, version=version)

    arguments = queries, cache, np.int32(1), sequences, index
    return Trial("sparse_attention", case, attend, arguments, moved, flops, ROUNDING_TOLERANCE)
