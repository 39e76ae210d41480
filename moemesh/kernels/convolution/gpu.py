"""The convolution as a Mosaic GPU kernel. A block takes one group's vector of each part, for one span of tokens."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from moemesh.kernels import mosaic
from moemesh.kernels.convolution.base import Filters, Part
from moemesh.kernels.convolution.spans_gpu import SPAN, Channels, Row, SequenceRefs, Span, l2_normalize, silu
from moemesh.kernels.hopper import LANES
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.runs import State, repack, unpack
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.sequences import Sequences

MAX_CHANNELS = 18 * LANES  # in a group; a block keeps their taps and their window in registers


def supports(histories: Array, parts: tuple[Part, ...]) -> bool:
    kept = histories.shape[2]
    widths = [part.width for part in parts]
    return kept <= SPAN and all(width % LANES == 0 for width in widths) and sum(widths) <= MAX_CHANNELS


def convolve[S: State](
    x: Array,
    filters: Filters,
    state: S,
    layer: Array | int,
    sequences: Sequences,
    parts: tuple[Part, ...],
    version: KernelVersion,
) -> tuple[list[Array], S]:
    """See `api.convolve`."""
    histories, log, sequences = unpack(state, sequences)
    tokens, channels = x.shape
    groups = channels // sum(part.width for part in parts)
    histories_ref = jax.new_ref(histories)
    log_ref = None if log is None else jax.new_ref(log.reshape(*log.shape[:2], channels))

    def convolution(
        block: Array,
        layer_ref: Ref,
        sequence_refs: SequenceRefs,
        x_ref: Ref,  # [tokens, channels]
        filter_refs: Filters,
        *result_refs: Ref,  # out: [tokens, groups, width] for each part
    ) -> None:
        first_token, group = mosaic.unravel(block, (tokens, groups))
        layer = layer_ref[0]
        entry = filter_refs.entry(layer)
        span = Span(first_token, sequence_refs)

        @pl.when(span.exists)
        def run() -> None:
            views = []
            biases = []
            for own in _channels_of(group, groups, parts):
                history_ref = histories_ref.at[layer, span.request_slot, :, own]
                own_log_ref = None if log_ref is None else log_ref.at[layer, :, own]
                views.append(Channels(x_ref.at[:, own], history_ref, filter_refs.taps.at[entry, own, 0], own_log_ref))
                biases.append(0.0 if filter_refs.bias is None else mosaic.load_vector(filter_refs.bias.at[entry, own]))

            def store(token: Array, convolved: Row) -> None:
                for part, vector, bias, result_ref in zip(parts, convolved, biases, result_refs, strict=True):
                    activated = silu(vector + bias)
                    if part.length is not None:
                        activated = l2_normalize(activated) * part.length
                    result_ref[token, group] = activated

            span.convolve(views, store)

    results = [jax.ShapeDtypeStruct((tokens, groups, part.width), jnp.float32) for part in parts]
    kernel = mosaic.launch(convolution, results, blocks=tokens * groups, version=version)
    vectors = kernel(mosaic.scalar(layer), SequenceRefs.of(sequences, has_runs=log is not None), x, filters)
    log = None if log_ref is None else jax.freeze(log_ref).reshape(log.shape)
    return list(vectors), repack(state, jax.freeze(histories_ref), log)


def _channels_of(group: Array, groups: int, parts: tuple[Part, ...]) -> list[pl.Slice]:
    """Where a group's vector of each part lies."""
    slices = []
    start = 0
    for part in parts:
        slices.append(mosaic.window(start + group * part.width, part.width, LANES))
        start += groups * part.width
    return slices
