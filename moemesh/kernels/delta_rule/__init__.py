"""The gated delta rule of Kimi Delta Attention (KDA), and the convolutions and gates that make its inputs."""

from moemesh.kernels.delta_rule.api import delta_inputs, delta_rule
from moemesh.kernels.delta_rule.base import DeltaInputs, DeltaProjections, DeltaWeights

__all__ = ["DeltaInputs", "DeltaProjections", "DeltaWeights", "delta_inputs", "delta_rule"]
