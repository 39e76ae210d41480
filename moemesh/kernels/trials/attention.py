"""Trials of paged attention."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np

from moemesh.kernels.attention import EntryLayout, paged_attention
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


def trials(scale: int) -> Iterator[Trial]:
    decodes = [(1, 530 + 100 * scale), (1, 7)] + [(1, 256 * scale)] * (4 * scale - 4)
    chunks = [(19 * scale, 80 * scale)] * scale
    phases = {"decode": decodes, "prefill": chunks} if scale > 1 else {"mixed": decodes + chunks}
    for phase, lengths in phases.items():
        kv_heads = min(scale, 4)
        yield attention_trial(f"GQA {phase}", lengths, kv_heads, heads=8, key_width=128, layout=EntryLayout(128, 128))
    for phase, lengths in phases.items():
        yield attention_trial(f"MLA {phase}", lengths, kv_heads=1, heads=12, key_width=576, layout=EntryLayout(0, 512))


def attention_trial(
    case: str, lengths: Lengths, kv_heads: int, heads: int, key_width: int, layout: EntryLayout
) -> Trial:
    """`heads` query heads share each KV head."""
    sequences = make_sequences(lengths)
    tokens = len(sequences.sequence_ids)
    entry_width = max(key_width, layout.value_start + layout.value_width)
    queries = noise((tokens, kv_heads, heads, key_width), jnp.bfloat16).astype(np.float32) / 16
    cache = noise((LAYERS, sequences.page_table.size, PAGE_SIZE, kv_heads, entry_width), jnp.bfloat16)

    query_key_pairs = sum(query_len * (2 * seq_len - query_len + 1) // 2 for query_len, seq_len in lengths)
    return Trial(
        "attention",
        case,
        function=partial(paged_attention, layout=layout),
        arguments=(queries, cache, LAYER, sequences),
        bytes_moved=int(sequences.seq_lens.sum()) * kv_heads * entry_width * cache.itemsize,
        flops=2 * query_key_pairs * kv_heads * heads * (key_width + layout.value_width),
        tolerance=ROUNDING_TOLERANCE,
    )
