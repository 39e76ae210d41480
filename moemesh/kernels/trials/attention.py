"""Trials of paged attention."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from moemesh.kernels.attention import EntryLayout, paged_attention, round_keys
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.sequences import Sequences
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


def trials(scale: int) -> Iterator[Trial]:
    yield from _trials(scale, is_fp8=False)
    yield from _trials(scale, is_fp8=True)
    for width in (64, 128):
        yield rounding_trial(3 * scale, kv_heads=2, heads=8, width=width)


def _trials(scale: int, *, is_fp8: bool) -> Iterator[Trial]:
    trial = partial(attention_trial, is_fp8=is_fp8)
    decodes = [(1, 530 + 100 * scale), (1, 7)] + [(1, 256 * scale)] * (4 * scale - 4)
    chunks = [(19 * scale, 80 * scale)] * scale
    phases = {"decode": decodes, "prefill": chunks} if scale > 1 else {"mixed": decodes + chunks}
    kv_heads = min(scale, 4)
    for phase, lengths in phases.items():
        yield trial(f"GQA {phase}", lengths, kv_heads, heads=8, key_width=128, layout=EntryLayout(128, 128))
    for phase, lengths in phases.items():
        yield trial(f"MLA {phase}", lengths, kv_heads=1, heads=12, key_width=576, layout=EntryLayout(0, 512))
    for phase, lengths in phases.items():  # MiMo's heads
        layout = EntryLayout(192, 128)
        yield trial(f"window and sinks {phase}", lengths, kv_heads, 8, 192, layout, 129, has_sinks=True)
    for phase, lengths in phases.items():  # Gemma's, of which shared memory holds only one step
        yield trial(f"wide {phase}", lengths, 1, heads=8, key_width=512, layout=EntryLayout(512, 512))


def attention_trial(
    case: str,
    lengths: Lengths,
    kv_heads: int,
    heads: int,
    key_width: int,
    layout: EntryLayout,
    window: int | None = None,
    has_sinks: bool = False,
    is_fp8: bool = False,
) -> Trial:
    """`heads` query heads share each KV head."""
    sequences = make_sequences(lengths)
    tokens = len(sequences.sequence_ids)
    entry_width = max(key_width, layout.value_start + layout.value_width)
    queries = noise((tokens, kv_heads, heads, key_width), jnp.bfloat16).astype(np.float32) / 16
    cache = cache_noise((LAYERS, sequences.page_table.size, PAGE_SIZE, kv_heads, entry_width), is_fp8=is_fp8)
    sinks = 4 + noise((LAYERS, kv_heads * heads), np.float32) if has_sinks else None  # as heavy as many keys
    scales = np.linspace(0.5, 2, LAYERS * kv_heads, dtype=np.float32).reshape(LAYERS, kv_heads) if is_fp8 else None

    def attend(
        queries: Array,
        cache: Array,
        layer: Array,
        sequences: Sequences,
        sinks: Array | None,
        scales: Array | None,
        *,
        version: KernelVersion,
    ) -> Array:
        return paged_attention(
            queries, cache, layer, sequences, layout, window=window, sinks=sinks, value_scales=scales, version=version
        )

    reach = window or int(sequences.seq_lens.max())
    entries_read = sum(min(seq_len, query_len - 1 + reach) for query_len, seq_len in lengths)
    query_key_pairs = 0
    for query_len, seq_len in lengths:
        query_key_pairs += sum(min(seq_len - later, reach) for later in range(query_len))
    return Trial(
        "fp8_attention" if is_fp8 else "attention",
        case,
        function=attend,
        arguments=(queries, cache, LAYER, sequences, sinks, scales),
        bytes_moved=entries_read * kv_heads * entry_width * cache.itemsize,
        flops=2 * query_key_pairs * kv_heads * heads * (key_width + layout.value_width),
        tolerance=ROUNDING_TOLERANCE,
    )


def rounding_trial(tokens: int, kv_heads: int, heads: int, width: int) -> Trial:
    """Few bits make the sums exact, so that both versions choose the same channels."""
    keys = np.round(128 * noise((tokens, kv_heads, width), np.float32)) / 16
    queries = np.round(2 * noise((tokens, kv_heads, heads, width), np.float32))
    return Trial(
        "fp8_attention", f"rounding keys of {width}", round_keys, (keys, queries), 2 * keys.nbytes, tolerance=0
    )
