"""Trials of paged attention."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np

from moemesh.kernels.attention import EntryLayout, paged_attention
from moemesh.kernels.trials.trial import PAGE_SIZE, ROUNDING_TOLERANCE, Trial, make_sequences, noise


def trials(scale: int) -> Iterator[Trial]:
    decodes = [(1, 530 + 100 * scale), (1, 7)] + [(1, 256 * scale)] * (4 * scale - 4)
    chunks = [(19 * scale, 80 * scale)] * scale
    for name, shape in {
        "GQA": (min(scale, 4), 8, 128, EntryLayout(128, 128)),
        "MLA": (1, 12, 576, EntryLayout(0, 512)),
    }.items():
        for phase, lengths in (
            {"decode": decodes, "prefill": chunks}.items() if scale > 1 else [("mixed", decodes + chunks)]
        ):
            yield attention_trial(f"{name} {phase}", lengths, *shape)


def attention_trial(
    case: str, lengths: list[tuple[int, int]], kv_heads: int, heads: int, key_width: int, layout: EntryLayout
) -> Trial:
    """`lengths` has each sequence's queries, and its tokens in all."""
    sequences = make_sequences(lengths)
    entry = max(key_width, layout.value_start + layout.value_width)
    queries = noise((len(sequences.owners), kv_heads, heads, key_width), jnp.bfloat16).astype(np.float32) / 16
    cache = noise((2, sequences.page_table.size, PAGE_SIZE, kv_heads, entry), jnp.bfloat16)
    pairs = sum(count * (2 * length - count + 1) // 2 for count, length in lengths)
    moved = int(sequences.length.sum()) * kv_heads * entry * 2
    flops = 2 * pairs * kv_heads * heads * (key_width + layout.value_width)
    function = partial(paged_attention, layout=layout)
    return Trial(
        "attention", case, function, (queries, cache, np.int32(1), sequences), moved, flops, ROUNDING_TOLERANCE
    )
