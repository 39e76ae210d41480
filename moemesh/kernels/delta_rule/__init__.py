"""The gated delta rule of Kimi Delta Attention (KDA), and the convolutions and gates that make its inputs."""

from moemesh.kernels.delta_rule.api import DeltaInputs, delta_rule
from moemesh.kernels.delta_rule.inputs_xla import DeltaProjections, DeltaWeights, delta_inputs

__all__ = ["DeltaInputs", "DeltaProjections", "DeltaWeights", "delta_inputs", "delta_rule"]
