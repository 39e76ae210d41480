"""What the forward pass is told about the tokens that it runs on."""

from typing import NamedTuple

from jax import Array

from moemesh.kernels.selection import DIFFERENTIABLE, KernelVersion
from moemesh.kernels.sequences import Sequences
from moemesh.model.adapters import Adapters


class Batch(NamedTuple):
    """One data row's tokens: those of each sequence in turn, then padding."""

    size: Array  # int32 []: the tokens that are not padding
    token_ids: Array  # int32 [tokens]
    positions: Array  # int32 [tokens]
    places: Array  # int32 [tokens]: page * page_size + offset in the cache (vLLM's slot mapping); -1 for padding
    sequences: Sequences
    adapters: Adapters | None = None
    is_training: bool = False  # the batch is then one whole sequence

    def kernel_version(self, serving_version: KernelVersion) -> KernelVersion:
        """The version of a kernel to run: the one chosen for serving, or in training the one that has gradients."""
        return DIFFERENTIABLE if self.is_training else serving_version


class LayerContext(NamedTuple):
    """What every module is told when it is called: the batch, and which layer of its stacked weights to use."""

    batch: Batch
    layer: Array | int = 0  # counted among the layers that the module serves, not among all the model's
