"""The functions that an attention layer calls."""

import jax.numpy as jnp
from jax import Array

from moemesh.kernels import usage
from moemesh.kernels.attention import differentiable, key_rounding, x86, xla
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


def round_keys(keys: Array, queries: Array, *, version: KernelVersion = XLA) -> Array:
    """Rounds float32 keys [tokens, kv_heads, width] to values of E4M3, so that their errors cancel in the scores.

    Each channel first gets its nearest value. Then, in each of a few turns, one goes to the value on its other side:
    the first of those that most lessen the squared errors in the scores of the token's own `queries`, which are as
    `paged_attention` takes them. `key_rounding.py` says why.
    """
    if version not in MOSAIC_VERSIONS:
        return key_rounding.round_keys(keys, queries)
    from moemesh.kernels.attention import key_rounding_gpu

    return key_rounding_gpu.round_keys(keys, queries, version)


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
    value_scales: Array | None = None,
    version: KernelVersion = XLA,
) -> Array:
    """Attends each query to its sequence's entries, up to and including its own.

    Args:
        queries: float32 [tokens, kv_heads, heads per kv head, key width], already scaled.
        cache: [layers, pages, page_size, kv_heads, entry width], holding this batch's entries too. Floats, or `FP8`.
        plan: from `plan_attention`; without it, one is made here.
        window: how many entries a query sees, its own included. Pages wholly behind the window may hold anything.
        sinks: float32 [layers, kv_heads * heads per kv head]: a score that joins each head's softmax, with no value.
        value_scales: float32 [layers, kv_heads or 1], by which the values of a cache of `FP8` were divided.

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
                queries, cache, layer, sequences.page_table, layout, plan, window, sinks, value_scales, version
            )
        version = XLA

    usage.record(operation, version)
    if version == XLA:
        attended = xla.paged_attention(queries, cache, layer, sequences, layout, window, sinks)
    else:
        attended, _ = x86.attend_with_log_sums(queries, cache, layer, sequences, layout, version, window, sinks)
    return attended if value_scales is None else attended * value_scales[layer][:, None, None]
