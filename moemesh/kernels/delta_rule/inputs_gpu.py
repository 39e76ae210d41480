"""The delta rule's inputs from one Mosaic GPU kernel, which updates the convolutions' histories in place.

A block takes one head of a few consecutive tokens of one sequence, with a channel in each lane. Only a sequence's
first block reaches back into its history, so that block also writes the new one.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.delta_rule.api import DeltaInputs
from moemesh.kernels.delta_rule.inputs_xla import UNIT_EPSILON, DeltaProjections, DeltaWeights
from moemesh.kernels.hopper import LANES
from moemesh.kernels.sequences import Sequences

SPAN = 4  # the tokens of a block; no fewer than a history's rows

type Window = list[list[Array]]  # a history's rows, from the oldest; each has a vector for q, for k and for v


def takes(histories: Array) -> bool:
    return histories.shape[2] <= SPAN and histories.shape[4] <= histories.shape[5] == LANES


def delta_inputs_on_gpu(
    projections: DeltaProjections,
    weights: DeltaWeights,
    histories: Array,
    layer: Array | int,
    sequences: Sequences,
    floor: float | None,
    version: str,
) -> tuple[DeltaInputs, Array]:
    tokens = len(projections.beta)
    _, _, kept, _, heads, width = histories.shape
    histories_ref = jax.new_ref(histories)

    def delta_inputs(block: Array, layer_ref: Any, owners_ref: Any, first_ref: Any, *refs: Any) -> None:
        queries_ref, length_ref, request_slots_ref, joined_ref, forget_ref = refs[:5]
        taps_refs = refs[5:8]
        bias_ref, log_rate_ref, *result_refs = refs[8:]
        results = DeltaInputs(*result_refs)
        token, head = mosaic.unravel(block, (tokens, heads))
        channels = pl.ds(pl.multiple_of(head * width, width), width)
        layer = layer_ref[0]
        sequence = owners_ref[token]
        offset = token - first_ref[sequence]
        count = queries_ref[sequence]
        earlier = length_ref[sequence] - count  # tokens in earlier steps
        request_slot = request_slots_ref[sequence]

        def read_row(token: Array) -> list[Array]:
            """Rounded as a history's rows are, so that chunking changes nothing."""
            row = (_load(joined_ref.at[token, part * heads + head]) for part in range(3))
            return [x.astype(histories.dtype).astype(jnp.float32) for x in row]

        def read_window(stop: Array) -> Window:
            return [read_row(stop - kept + row) for row in range(kept)]

        def read_history() -> Window:
            # A request slot still holds its last occupant's rows when a new sequence starts there.
            return [
                [
                    jnp.where(earlier >= kept - row, _load(history(row, part)).astype(jnp.float32), 0.0)
                    for part in range(3)
                ]
                for row in range(kept)
            ]

        def history(row: int, part: int) -> Any:
            return histories_ref.at[layer, request_slot, row, part, head]

        @pl.when((offset < count) & (lax.rem(offset, SPAN) == 0))
        def run() -> None:
            taps = [[_load(ref.at[layer, channels, 0, tap]) for ref in taps_refs] for tap in range(kept + 1)]
            bias = _load(bias_ref.at[layer, channels])
            rate = jnp.exp(log_rate_ref[layer, head])

            def run_token(token: Array, window: Window) -> Window:
                window = [*window, read_row(token)]
                forget = _load(forget_ref.at[token, channels]) + bias
                beta = joined_ref[token, 3 * heads, head]
                sums = [sum(row[part] * tap[part] for row, tap in zip(window, taps, strict=True)) for part in range(3)]
                q, k, v = (x * lax.logistic(x) for x in sums)
                log_decay = -rate * _softplus(forget) if floor is None else floor * lax.logistic(rate * forget)
                results.q[token, head] = _unit(q) * width**-0.5
                results.k[token, head] = _unit(k)
                results.v[token, head] = v
                results.log_decay[token, head] = log_decay
                results.beta[token, head, 0] = lax.logistic(beta)
                return window[1:]

            window = lax.cond(offset == 0, read_history, lambda: read_window(token))
            window = lax.fori_loop(token, token + jnp.minimum(count - offset, SPAN), run_token, window)

            @pl.when(offset == 0)
            def write_history() -> None:
                latest = lax.cond(count > SPAN, lambda: read_window(token + count), lambda: window)
                for row in range(kept):
                    for part in range(3):
                        history(row, part)[...] = latest[row][part].astype(histories.dtype)

    results = [jax.ShapeDtypeStruct((tokens, heads, size), jnp.float32) for size in (width, width, width, width, 1)]
    kernel = mosaic.launch(delta_inputs, results, blocks=tokens * heads, version=version)
    extents = sequences.owners, sequences.first_query, sequences.queries, sequences.length, sequences.request_slots
    # These come from one matmul, and XLA would take a launch for each shape to cut them out of its result.
    joined = jnp.concatenate([*projections.qkv, mosaic.pad_to_lanes(projections.beta, 0)], axis=1)
    arrays = joined.reshape(tokens, -1, width), projections.forget, *jax.tree.leaves(weights)
    inputs = kernel(mosaic.scalar(layer), *extents, *arrays)
    return DeltaInputs(*inputs), jax.freeze(histories_ref)


def _load(ref: Any) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.WG_STRIDED(ref.shape, vec_size=1), optimized=False)


def _unit(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum() + UNIT_EPSILON)


def _softplus(x: Array) -> Array:
    """Mosaic has no `log1p`, so the logarithm is corrected for the rounding of its argument."""
    small = jnp.exp(-jnp.abs(x))
    rounded = 1 + small
    return jnp.maximum(x, 0.0) + jnp.where(rounded == 1, small, jnp.log(rounded) * small / (rounded - 1))
