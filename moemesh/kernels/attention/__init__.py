"""Causal attention over a paged cache, for a flat batch that mixes decodes and prefill chunks."""

from moemesh.kernels.attention.api import EntryLayout, paged_attention, plan_attention, write_entries
from moemesh.kernels.attention.spans import SpanPlan

__all__ = ["EntryLayout", "SpanPlan", "paged_attention", "plan_attention", "write_entries"]
