"""Trials of sparse attention, in the shapes of GLM-5.3-Flash with tp=8."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

from moemesh.kernels.attention import EntryLayout
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.sparse_attention import Index, sparse_attention
from moemesh.kernels.trials.trial import (
    LAYER,
    LAYERS,
    PAGE_SIZE,
    ROUNDING_TOLERANCE,
    Lengths,
    Trial,
    make_sequences,
    noise,
)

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


def sparse_trial(case: str, lengths: Lengths, budget: int) -> Trial:
    """`budget` counts pools."""
    sequences = make_sequences(lengths)
    tokens = len(sequences.sequence_ids)
    pages = sequences.page_table.size
    queries = noise((tokens, 1, HEADS, WIDTH), jnp.bfloat16).astype(np.float32) / 16
    cache = noise((LAYERS, pages, PAGE_SIZE, 1, WIDTH), jnp.bfloat16)

    # Whole numbers make the scores exact, so that both versions choose the same pools.
    index_queries = np.round(noise((tokens, INDEX_HEADS, INDEX_WIDTH), np.float32))
    index_weights = np.round(noise((tokens, INDEX_HEADS), np.float32))
    keys = noise((LAYERS, pages, PAGE_SIZE // POOL_SIZE, 1, INDEX_WIDTH), np.float32)
    keys = np.round(keys).astype(jnp.bfloat16)
    index = Index._make([index_queries, index_weights, keys])

    positions = [np.arange(seq_len - query_len, seq_len) for query_len, seq_len in lengths]
    context_lens = np.concatenate(positions) + 1  # of each query
    attended = int(np.minimum(context_lens, budget * POOL_SIZE).sum())
    all_entries = int(sequences.seq_lens.sum())
    bytes_moved = 2 * (all_entries // POOL_SIZE * INDEX_WIDTH + min(attended, all_entries) * WIDTH)
    index_flops = 2 * int(context_lens.sum()) // POOL_SIZE * INDEX_HEADS * INDEX_WIDTH
    flops = index_flops + 4 * attended * HEADS * WIDTH

    def attend(
        queries: Array, cache: Array, layer: Array, sequences: Sequences, index: Index, version: KernelVersion
    ) -> Array:
        return sparse_attention(queries, cache, layer, sequences, EntryLayout(0, WIDTH), index, budget, version=version)

    arguments = (queries, cache, LAYER, sequences, index)
    return Trial("sparse_attention", case, attend, arguments, bytes_moved, flops, ROUNDING_TOLERANCE)
