"""What makes a CPU round a token's sums alike in every batch, for the models that need it.

In sparse attention, an indexer scores pools of tokens, and a query sees only the best. So two scores that differ in
their last bit can move logits by tenths, and rounding the scores would only move that edge. Instead, nothing that
leads to them may depend on the size of the step.
"""

from moemesh.model.decoder import Decoder

SMALLEST_BUCKET = 16  # XLA multiplies fewer rows with other loops, which add in another order
# XLA would hand large reductions to a library and keep small ones. This leaves the library only its matmuls.
CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def smallest_cpu_bucket(model: Decoder) -> int:
    """The fewest tokens to which a step of this model is padded on a CPU."""
    return SMALLEST_BUCKET if model.has_indexer else 1


def cpu_options(model: Decoder) -> dict[str, str]:
    """What XLA is told when it compiles this model for a CPU."""
    return CPU_OPTIONS if model.has_indexer else {}
