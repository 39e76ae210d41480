"""The delta rule's inputs from one Mosaic GPU kernel, which updates the convolutions' histories in place.

A block takes one head of a few consecutive tokens of one sequence, with a channel in each lane. The grid has a block
for every token, and those that start no such span do nothing. Only a sequence's first block reaches back into its
history, so that block also writes the new one.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from moemesh.kernels import mosaic
from moemesh.kernels.delta_rule.base import L2_EPSILON, DeltaInputs, DeltaProjections, DeltaWeights
from moemesh.kernels.hopper import LANES
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.sequences import Sequences

SPAN = 4  # the tokens of a block; no fewer than a history's rows
QKV = range(3)

type Row = list[Array]  # one token's q, k and v for one head, each float32 [width]
type Window = list[Row]  # consecutive tokens, from the oldest


def supports(histories: Array) -> bool:
    _, _, kept, _, heads, width = histories.shape
    return kept <= SPAN and width == LANES and heads <= LANES  # the heads' betas travel as one vector


def delta_inputs(
    projections: DeltaProjections,
    weights: DeltaWeights,
    histories: Array,
    layer: Array | int,
    sequences: Sequences,
    floor: float | None,
    version: KernelVersion,
) -> tuple[DeltaInputs, Array]:
    """See `api.delta_inputs`."""
    tokens = len(projections.beta)
    _, _, kept, _, heads, width = histories.shape
    histories_ref = jax.new_ref(histories)

    def delta_inputs(
        block: Array,
        layer_ref: Ref,
        sequence_ids_ref: Ref,  # [tokens]
        query_starts_ref: Ref,  # [sequences]
        query_lens_ref: Ref,  # [sequences]
        seq_lens_ref: Ref,  # [sequences]
        request_slots_ref: Ref,  # [sequences]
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
        sequence = sequence_ids_ref[first_token]
        offset = first_token - query_starts_ref[sequence]
        query_len = query_lens_ref[sequence]
        earlier_tokens = seq_lens_ref[sequence] - query_len  # those of earlier steps
        rows = _HeadRows(joined_ref, histories_ref, layer, request_slots_ref[sequence], head)

        @pl.when((offset < query_len) & (lax.rem(offset, SPAN) == 0))
        def run() -> None:
            taps = []
            for tap in range(kept + 1):
                taps.append([mosaic.load_vector(ref.at[layer, channels, 0, tap]) for ref in weight_refs.convolutions])
            bias = mosaic.load_vector(weight_refs.forget_bias.at[layer, channels])
            rate = jnp.exp(weight_refs.log_rate[layer, head])

            def run_token(token: Array, window: Window) -> Window:
                window = [*window, rows.read_token(token)]
                forget = mosaic.load_vector(forget_ref.at[token, channels]) + bias
                beta = joined_ref[token, 3 * heads, head]
                q, k, v = _convolve_and_activate(window, taps)
                log_decay = -rate * _softplus(forget) if floor is None else floor * lax.logistic(rate * forget)
                q_ref[token, head] = _l2_normalize(q) * width**-0.5
                k_ref[token, head] = _l2_normalize(k)
                v_ref[token, head] = v
                log_decay_ref[token, head] = log_decay
                beta_ref[token, head, 0] = lax.logistic(beta)
                return window[1:]

            window = lax.cond(
                offset == 0, lambda: rows.read_history(earlier_tokens), lambda: rows.read_before(first_token)
            )
            stop = first_token + jnp.minimum(query_len - offset, SPAN)
            window = lax.fori_loop(first_token, stop, run_token, window)

            @pl.when(offset == 0)
            def write_history() -> None:
                latest = lax.cond(query_len > SPAN, lambda: rows.read_before(first_token + query_len), lambda: window)
                rows.write_history(latest)

    vectors = jax.ShapeDtypeStruct((tokens, heads, width), jnp.float32)
    betas = jax.ShapeDtypeStruct((tokens, heads, 1), jnp.float32)
    results = [vectors, vectors, vectors, vectors, betas]
    kernel = mosaic.launch(delta_inputs, results, blocks=tokens * heads, version=version)
    # These come from one matmul, and XLA would take a launch for each shape to cut them out of its result.
    joined = jnp.concatenate([*projections.qkv, mosaic.pad_to_lanes(projections.beta, 0)], axis=1)
    joined = joined.reshape(tokens, -1, width)
    inputs = kernel(
        mosaic.scalar(layer),
        sequences.sequence_ids,
        sequences.query_starts,
        sequences.query_lens,
        sequences.seq_lens,
        sequences.request_slots,
        joined,
        projections.forget,
        weights,
    )
    return DeltaInputs(*inputs), jax.freeze(histories_ref)


@dataclass(frozen=True)
class _HeadRows:
    """One head's q, k and v before the convolution, for one sequence: in this batch, and in its history."""

    joined_ref: Ref  # [tokens, 3 * heads + 1, width]
    histories_ref: Ref  # [layers, request_slots, kept, 3, heads, width]
    layer: Array
    request_slot: Array
    head: Array

    def read_token(self, token: Array) -> Row:
        """Rounds the row as a history's rows are rounded, so that chunking changes nothing."""
        heads = self.histories_ref.shape[4]
        row = []
        for part in QKV:
            vector = mosaic.load_vector(self.joined_ref.at[token, part * heads + self.head])
            row.append(vector.astype(self.histories_ref.dtype).astype(jnp.float32))
        return row

    def read_before(self, token: Array) -> Window:
        """As many of the batch's rows before `token` as a history has."""
        kept = self.histories_ref.shape[2]
        return [self.read_token(token - kept + index) for index in range(kept)]

    def read_history(self, earlier_tokens: Array) -> Window:
        """Gives zeros for rows before the sequence's start, where a request slot still holds its last occupant's."""
        kept = self.histories_ref.shape[2]

        def read(index: int, part: int) -> Array:
            exists = earlier_tokens >= kept - index
            vector = mosaic.load_vector(self._history_ref(index, part))
            return jnp.where(exists, vector.astype(jnp.float32), 0.0)

        window = []
        for index in range(kept):
            window.append([read(index, part) for part in QKV])
        return window

    def write_history(self, window: Window) -> None:
        for index, row in enumerate(window):
            for part in QKV:
                self._history_ref(index, part)[...] = row[part].astype(self.histories_ref.dtype)

    def _history_ref(self, index: int, part: int) -> Ref:
        return self.histories_ref.at[self.layer, self.request_slot, index, part, self.head]


def _convolve_and_activate(window: Window, taps: list[Row]) -> Row:
    """The depthwise convolution at the window's last token, and then SiLU."""
    convolved = []
    for part in QKV:
        convolved.append(sum(row[part] * tap[part] for row, tap in zip(window, taps, strict=True)))
    return [x * lax.logistic(x) for x in convolved]


def _l2_normalize(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum() + L2_EPSILON)


def _softplus(x: Array) -> Array:
    """Mosaic has no `log1p`, so the logarithm is corrected for the rounding of its argument."""
    small = jnp.exp(-jnp.abs(x))
    rounded = 1 + small
    positive_part = jnp.maximum(x, 0.0)
    log1p = jnp.where(rounded == 1, small, jnp.log(rounded) * small / (rounded - 1))
    return positive_part + log1p
