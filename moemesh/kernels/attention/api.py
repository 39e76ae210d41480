"""The functions that an attention layer calls."""

import jax.numpy as jnp
from jax import Array

from moemesh.kernels import usage
from moemesh.kernels.attention import differentiable, x86, xla
from moemesh.kernels.attention.base import EntryLayout, as_stored, operation_for
from moemesh.kernels.attention.spans import SpanPlan, plan_spans
from moemesh.kernels.selection import DIFFERENTIABLE, MOSAIC_VERSIONS, XLA, KernelVersion
from moemesh.kernels.sequences import Sequences


def write_entries(cache: Array, layer: Array | int, places: Array, entries: Array) -> Array:
    """Stores entries [tokens, kv_heads, width] at places page * page_size + offset; skips those of -1."""
    _, num_pages, page_size = cache.shape[:3]
    page, offset = jnp.divmod(places, page_size)
    page = jnp.where(places < 0, num_pages, page)  # out of range, and so dropped
    return cache.at[layer, page, offset].set(as_stored(entries, cache.dtype), mode="drop")


def plan_attention(
    sequences: Sequences, kv_heads: int, heads: int, *, window: int | None = None, version: KernelVersion = XLA
) -> SpanPlan | None:
    """How `paged_attention` shares out a batch, for one device's KV heads with `heads` query heads each.

    It is the same for all layers with one `window`, so a step makes it once. Only the GPU's kernels need one.
    """
    return plan_spans(sequences, kv_heads, heads, window) if version in MOSAIC_VERSIONS else None


def paged_attention(
    queries: Array,
    cache: Array,
    layer: Array | int,
    sequences: Sequences,
    layout: EntryLayout,
    plan: SpanPlan | None = None,
    *,
    window: int | None = None,
    sinks: Array | None = None,
    version: KernelVersion = XLA,
) -> Array:
    """Attends each query to its sequence's entries, up to and including its own.

    Args:
        queries: float32 [tokens, kv_heads, heads per kv head, key width], already scaled.
        cache: [layers, pages, page_size, kv_heads, entry width], holding this batch's entries too. Floats, or `FP8`.
        plan: from `plan_attention`; without it, one is made here.
        window: how many entries a query sees, its own included. Pages wholly behind the window may hold anything.
        sinks: float32 [layers, kv_heads * heads per kv head]: a score that joins each head's softmax, with no value.

    Returns:
        float32 [tokens, kv_heads, heads per kv head, value width]. Rows of padding are finite.
    """
    if version == DIFFERENTIABLE:
        return differentiable.attend_whole_sequence(queries, cache, layer, layout, window, sinks)

    operation = operation_for(cache, "attention")
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.attention import gpu

        if gpu.supports(queries, cache, layout):
            usage.record(operation, version)
            if plan is None:
                _, kv_heads, heads, _ = queries.shape
                plan = plan_spans(sequences, kv_heads, heads, window)
            return gpu.paged_attention(
                queries, cache, layer, sequences.page_table, layout, plan, window, sinks, version
            )
        version = XLA

    usage.record(operation, version)
    if version == XLA:
        return xla.paged_attention(queries, cache, layer, sequences, layout, window, sinks)
    attended, _ = x86.attend_with_log_sums(queries, cache, layer, sequences, layout, version, window, sinks)
    return attended
