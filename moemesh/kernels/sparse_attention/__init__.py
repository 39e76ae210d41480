"""Attention in which an index chooses, for each query, the pools of consecutive tokens that it sees."""

from moemesh.kernels.sparse_attention.api import sparse_attention
from moemesh.kernels.sparse_attention.base import Index

__all__ = ["Index", "sparse_attention"]
