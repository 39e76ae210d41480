"""The choice of a version of the convolution. It counts as a part of the delta rule, whose inputs it makes."""

from jax import Array

from moemesh.kernels import native, usage
from moemesh.kernels.convolution import x86, xla
from moemesh.kernels.convolution.base import Filters, Part
from moemesh.kernels.runs import Runs, State, unpack
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA, KernelVersion
from moemesh.kernels.sequences import Sequences
from moemesh.kernels.window import commit_recent_rows


def convolve[S: State](
    x: Array,
    filters: Filters,
    histories: S,
    layer: Array | int,
    sequences: Sequences,
    *,
    parts: tuple[Part, ...],
    version: KernelVersion = XLA,
) -> tuple[list[Array], S]:
    """Filters each channel over its sequence's last few tokens, and applies SiLU.

    Args:
        x: float32 [tokens, channels]: all the groups' vectors of the first part, then those of the next, and so on.
        histories: [layers, request_slots, taps - 1, channels], each sequence's latest rows of x. All rows are rounded
            to this type, so that chunking changes nothing. If they are `Logged`, the log holds rows of x.

    Returns:
        float32 [tokens, groups, width] for each part, whose rows of padding may hold anything; and the histories
        after this batch.
    """
    array, _, _ = unpack(histories, sequences)
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.convolution import gpu

        if gpu.supports(array, parts):
            usage.record("delta_rule", version)
            return gpu.convolve(x, filters, histories, layer, sequences, parts, version)
    elif version in native.VERSIONS and x86.supports(array, parts):
        usage.record("delta_rule", version)
        return x86.convolve(x, filters, histories, layer, sequences, parts)

    usage.record("delta_rule", XLA)
    return xla.convolve(x, filters, histories, layer, sequences, parts)


def commit_rows(histories: Array, log: Array, runs: Runs[Array], kept: Array, *, version: KernelVersion = XLA) -> Array:
    """The histories [layers, request_slots, rows, ...] after each run's kept entries.

    Args:
        log: [layers, entries, ...], as `convolve` or `recent_rows` left it.
        kept: int32 [entries], with each run's count at its first entry.
    """
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.convolution import commit_gpu

        if commit_gpu.supports(histories):
            usage.record("delta_rule", version)
            return commit_gpu.commit_rows(histories, log, runs, kept, version)
        usage.record("delta_rule", XLA)
    return commit_recent_rows(histories, log, runs, kept)
