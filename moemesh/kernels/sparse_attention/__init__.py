"""Attention in which an index chooses, for each query, the pools of consecutive tokens that it sees."""

from moemesh.kernels.sparse_attention.api import Index, sparse_attention

__all__ = ["Index", "sparse_attention"]
