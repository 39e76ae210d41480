"""Causal attention over a paged cache, for a flat batch that mixes decodes and prefill chunks."""

from moemesh.kernels.attention.api import paged_attention, plan_attention, round_keys, write_entries
from moemesh.kernels.attention.base import FP8, EntryLayout
from moemesh.kernels.attention.spans import SpanPlan

__all__ = ["FP8", "EntryLayout", "SpanPlan", "paged_attention", "plan_attention", "round_keys", "write_entries"]
