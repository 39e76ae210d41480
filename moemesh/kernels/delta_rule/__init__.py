"""The recurrence of KDA, Gated DeltaNet and Mamba-2, and the convolutions and gates that make KDA's inputs."""

from moemesh.kernels.delta_rule.api import commit_states, delta_inputs, delta_rule
from moemesh.kernels.delta_rule.base import DeltaInputs, DeltaLog, DeltaProjections, DeltaWeights

__all__ = ["DeltaInputs", "DeltaLog", "DeltaProjections", "DeltaWeights", "commit_states", "delta_inputs", "delta_rule"]
