"""KDA's convolutions and gates in one Mosaic GPU kernel. A block takes one head of one span of tokens."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from moemesh.kernels import mosaic
from moemesh.kernels.convolution.spans_gpu import SPAN, Channels, Row, SequenceRefs, Span, l2_normalize, silu
from moemesh.kernels.delta_rule.base import DeltaInputs, DeltaProjections, DeltaWeights
from moemesh.kernels.hopper import LANES
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.runs import State, repack, unpack
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.sequences import Sequences


def supports(histories: Array) -> bool:
    _, _, kept, _, heads, width = histories.shape
    return kept <= SPAN and width == LANES and heads <= LANES  # the heads' betas travel as one vector


def delta_inputs[S: State](
    projections: DeltaProjections,
    weights: DeltaWeights,
    state: S,
    layer: Array | int,
    sequences: Sequences,
    floor: float | None,
    version: KernelVersion,
) -> tuple[DeltaInputs, S]:
    """See `api.delta_inputs`."""
    histories, log, sequences = unpack(state, sequences)
    tokens = len(projections.beta)
    heads, width = histories.shape[-2:]
    histories_ref = jax.new_ref(histories)
    log_ref = jax.tree.map(jax.new_ref, log)

    def delta_inputs(
        block: Array,
        layer_ref: Ref,
        sequence_refs: SequenceRefs,
        joined_ref: Ref,  # [tokens, 3 * heads + 1, width]: the heads of q, of k and of v, and then all betas
        forget_ref: Ref,  # [tokens, heads * width]
        weight_refs: DeltaWeights,
        q_ref: Ref,  # out: [tokens, heads, width], as are the next three
        k_ref: Ref,
        v_ref: Ref,
        log_decay_ref: Ref,
        beta_ref: Ref,  # out: [tokens, heads, 1]
    ) -> None:
        first_token, head = mosaic.unravel(block, (tokens, heads))
        channels = mosaic.window(head * width, width)
        layer = layer_ref[0]
        span = Span(first_token, sequence_refs)

        @pl.when(span.exists)
        def run() -> None:
            qkv = []
            for part, taps_ref in enumerate(weight_refs.convolutions):
                history_ref = histories_ref.at[layer, span.request_slot, :, part, head]
                own_log_ref = None if log_ref is None else log_ref.at[layer, :, part, head]
                inputs_ref = joined_ref.at[:, part * heads + head]
                qkv.append(Channels(inputs_ref, history_ref, taps_ref.at[layer, channels, 0], own_log_ref))
            bias = mosaic.load_vector(weight_refs.forget_bias.at[layer, channels])
            rate = jnp.exp(weight_refs.log_rate[layer, head])

            def store(token: Array, convolved: Row) -> None:
                forget = mosaic.load_vector(forget_ref.at[token, channels]) + bias
                beta = joined_ref[token, 3 * heads, head]
                q, k, v = map(silu, convolved)
                log_decay = -rate * _softplus(forget) if floor is None else floor * lax.logistic(rate * forget)
                q_ref[token, head] = l2_normalize(q) * width**-0.5
                k_ref[token, head] = l2_normalize(k)
                v_ref[token, head] = v
                log_decay_ref[token, head] = log_decay
                beta_ref[token, head, 0] = lax.logistic(beta)

            span.convolve(qkv, store)

    vectors = jax.ShapeDtypeStruct((tokens, heads, width), jnp.float32)
    betas = jax.ShapeDtypeStruct((tokens, heads, 1), jnp.float32)
    results = [vectors, vectors, vectors, vectors, betas]
    kernel = mosaic.launch(delta_inputs, results, blocks=tokens * heads, version=version)
    # These come from one matmul, and XLA would take a launch for each shape to cut them out of its result.
    joined = jnp.concatenate([*projections.qkv, mosaic.pad_to_lanes(projections.beta, 0)], axis=1)
    joined = joined.reshape(tokens, -1, width)
    sequence_refs = SequenceRefs.of(sequences, has_runs=log is not None)
    inputs = kernel(mosaic.scalar(layer), sequence_refs, joined, projections.forget, weights)
    return DeltaInputs(*inputs), repack(state, jax.freeze(histories_ref), jax.tree.map(jax.freeze, log_ref))


def _softplus(x: Array) -> Array:
    """Mosaic has no `log1p`, so the logarithm is corrected for the rounding of its argument."""
    small = jnp.exp(-jnp.abs(x))
    rounded = 1 + small
    positive_part = jnp.maximum(x, 0.0)
    log1p = jnp.where(rounded == 1, small, jnp.log(rounded) * small / (rounded - 1))
    return positive_part + log1p
