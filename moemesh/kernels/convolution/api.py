"""The choice of a version of the convolution. It counts as a part of the delta rule, whose inputs it makes."""

from jax import Array

from moemesh.kernels import native, usage
from moemesh.kernels.convolution import x86, xla
from moemesh.kernels.convolution.base import Filters, Part
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA, KernelVersion
from moemesh.kernels.sequences import Sequences


def convolve(
    x: Array,
    filters: Filters,
    histories: Array,
    layer: Array | int,
    sequences: Sequences,
    *,
    parts: tuple[Part, ...],
    version: KernelVersion = XLA,
) -> tuple[list[Array], Array]:
    """Filters each channel over its sequence's last few tokens, and applies SiLU.

    Args:
        x: float32 [tokens, channels]: all the groups' vectors of the first part, then those of the next, and so on.
        histories: [layers, request_slots, taps - 1, channels], each sequence's latest rows of x. All rows are rounded
            to this type, so that chunking changes nothing.

    Returns:
        float32 [tokens, groups, width] for each part, whose rows of padding may hold anything; and the histories
        after this batch.
    """
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.convolution import gpu

        if gpu.supports(histories, parts):
            usage.record("delta_rule", version)
            return gpu.convolve(x, filters, histories, layer, sequences, parts, version)
    elif version in native.VERSIONS and x86.supports(histories, parts):
        usage.record("delta_rule", version)
        return x86.convolve(x, filters, histories, layer, sequences, parts)

    usage.record("delta_rule", XLA)
    return xla.convolve(x, filters, histories, layer, sequences, parts)
