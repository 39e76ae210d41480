"""The short causal convolution with which a recurrent layer makes its queries, keys and values."""

from moemesh.kernels.convolution.api import commit_rows, convolve
from moemesh.kernels.convolution.base import Filters, Part

__all__ = ["Filters", "Part", "commit_rows", "convolve"]
