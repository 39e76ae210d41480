"""Trials of sparse attention, in the shapes that one device has of published models."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.sparse_attention import Index, Source, attend_to_chosen, choose_pools
from moemesh.kernels.trials.trial import (
    LAYER,
    LAYERS,
    PAGE_SIZE,
    ROUNDING_TOLERANCE,
    Lengths,
    Trial,
    cache_noise,
    make_sequences,
    noise,
)

VALUE_WIDTH = 512
INDEX_WIDTH = 128


class Shape(NamedTuple):
    heads: int
    width: int  # of an entry
    index_heads: int
    pool_size: int
    has_sinks: bool = False


POOLS = Shape(heads=8, width=512, index_heads=32, pool_size=4)  # GLM-5.3-Flash with tp=8
TOKENS = Shape(heads=32, width=576, index_heads=64, pool_size=1, has_sinks=True)  # DeepSeek-V3.2 with tp=4; Hy4's sinks


def trials(scale: int) -> Iterator[Trial]:
    yield from _trials(scale, is_fp8=False)
    yield from _trials(scale, is_fp8=True)


def _trials(scale: int, *, is_fp8: bool) -> Iterator[Trial]:
    trial = partial(sparse_trial, is_fp8=is_fp8)
    if scale == 1:
        yield trial("pools", [(1, 1102), (1, 7), (3, 150)], POOLS, budget=36)
        yield trial("tokens", [(1, 300), (1, 7), (2, 140)], TOKENS, budget=130)
        return

    decodes = [(1, 4096 * scale + 1)] + [(1, 512 * scale + 2)] * 7
    for name, shape in (("pools", POOLS), ("tokens", TOKENS)):
        budget = 2048 // shape.pool_size
        yield trial(f"{name}, decode", decodes, shape, budget)
        yield trial(f"{name}, prefill", [(32 * scale, 512 * scale)], shape, budget)


def sparse_trial(case: str, lengths: Lengths, shape: Shape, budget: int, is_fp8: bool = False) -> Trial:
    """`budget` counts pools."""
    sequences = make_sequences(lengths)
    tokens = len(sequences.sequence_ids)
    pages = sequences.page_table.size
    queries = noise((tokens, shape.heads, shape.width), jnp.bfloat16).astype(np.float32) / 16
    cache = cache_noise((LAYERS, pages, PAGE_SIZE, 1, shape.width), is_fp8=is_fp8)
    sinks = 4 + noise((shape.heads,), np.float32)  # as heavy as a hundred keys

    # Whole numbers make the scores exact, so that both versions choose the same pools.
    index_queries = np.round(noise((tokens, shape.index_heads, INDEX_WIDTH), np.float32))
    index_weights = np.round(noise((tokens, shape.index_heads), np.float32))
    keys = noise((LAYERS, pages, PAGE_SIZE // shape.pool_size, 1, INDEX_WIDTH), np.float32)
    keys = np.round(keys).astype(jnp.bfloat16)
    index = Index._make([index_queries, index_weights, keys])

    positions = [np.arange(seq_len - query_len, seq_len) for query_len, seq_len in lengths]
    context_lens = np.concatenate(positions) + 1  # of each query
    attended = int(np.minimum(context_lens, budget * shape.pool_size).sum())
    all_entries = int(sequences.seq_lens.sum())
    index_bytes = all_entries // shape.pool_size * INDEX_WIDTH * keys.itemsize
    bytes_moved = index_bytes + min(attended, all_entries) * shape.width * cache.itemsize
    index_flops = 2 * int(context_lens.sum()) // shape.pool_size * shape.index_heads * INDEX_WIDTH
    flops = index_flops + 2 * attended * shape.heads * (shape.width + VALUE_WIDTH)

    def attend(
        queries: Array,
        cache: Array,
        layer: Array,
        sequences: Sequences,
        index: Index,
        sinks: Array,
        version: KernelVersion,
    ) -> Array:
        choice = choose_pools(index, layer, sequences, shape.pool_size, budget, version=version)
        source = Source(cache, layer, choice, shape.pool_size)
        return attend_to_chosen(queries, [source], VALUE_WIDTH, sinks if shape.has_sinks else None, version=version)

    arguments = (queries, cache, LAYER, sequences, index, sinks)
    operation = "fp8_attention" if is_fp8 else "sparse_attention"
    return Trial(operation, case, attend, arguments, bytes_moved, flops, ROUNDING_TOLERANCE)
