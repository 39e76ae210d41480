"""The operations by which each half of a layer reads the residual stream, for each kind of stream."""

from moemesh.kernels.residual.api import add_and_normalize, attend_over_depth, sinkhorn
from moemesh.kernels.residual.base import Depth, FindDepth, Norm, rms_normalize

__all__ = ["Depth", "FindDepth", "Norm", "add_and_normalize", "attend_over_depth", "rms_normalize", "sinkhorn"]
