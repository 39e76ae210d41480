"""The grouped matmul, under every dense layer (one group) and expert layer (a group to an expert)."""

from moemesh.kernels.matmul.api import grouped_matmul

__all__ = ["grouped_matmul"]
