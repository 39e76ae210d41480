"""A short convolution inside a Mosaic GPU kernel, which updates the histories in place.

A block takes some channels of a span: a few consecutive tokens of one sequence. The grid has a block for every token,
and those that start no span do nothing. Only a sequence's first span reaches back into its history, so that block also
writes the new one, unless the sequence is a run. A run's spans log their rows instead.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from moemesh.kernels import mosaic
from moemesh.kernels.convolution.base import L2_EPSILON
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.sequences import Sequences

SPAN = 4  # tokens; no fewer than a history's rows

type Row = list[Array]  # one token's float32 vector for each of the block's `Channels`
type Window = list[Row]  # consecutive tokens, from the oldest


class SequenceRefs(NamedTuple):
    """The fields of `Sequences` that a span reads: arrays outside the kernel, and refs inside."""

    sequence_ids: Ref  # [tokens]
    query_starts: Ref  # [sequences], as are the rest
    query_lens: Ref
    seq_lens: Ref
    request_slots: Ref
    decode_count: Ref | None  # [1], in a step with runs

    @classmethod
    def of(cls, sequences: Sequences, *, has_runs: bool) -> "SequenceRefs":
        refs = cls(*(getattr(sequences, name) for name in cls._fields))
        return refs._replace(decode_count=mosaic.scalar(sequences.decode_count) if has_runs else None)


class Channels(NamedTuple):
    """Views of one vector of channels, whose width is a multiple of the lanes."""

    inputs_ref: Ref  # [tokens, width]
    history_ref: Ref  # [kept, width], of the span's sequence
    taps_ref: Ref  # [width, kept + 1]
    log_ref: Ref  # [entries, width] in a step with runs, and otherwise None

    def read_token(self, token: Array) -> Array:
        """Rounds the vector as a history's rows are rounded, so that chunking changes nothing."""
        vector = mosaic.load_vector(self.inputs_ref.at[token])
        return vector.astype(self.history_ref.dtype).astype(jnp.float32)


class Span:
    """The tokens of the block that starts at `first_token`."""

    def __init__(self, first_token: Array, refs: SequenceRefs) -> None:
        sequence = refs.sequence_ids[first_token]
        self._first_token = first_token
        self._offset = first_token - refs.query_starts[sequence]
        self._query_len = refs.query_lens[sequence]
        self._earlier_tokens = refs.seq_lens[sequence] - self._query_len  # those of earlier steps
        self.request_slot = refs.request_slots[sequence]
        self.exists = (self._offset < self._query_len) & (lax.rem(self._offset, SPAN) == 0)
        self._is_run = None
        if refs.decode_count is not None:
            self._is_run = (sequence < refs.decode_count[0]) & (self._query_len > 1)

    def convolve(self, channels: Sequence[Channels], use: Callable[[Array, Row], None]) -> None:
        """Calls `use(token, convolved)` for each token. The span must exist."""
        first_token = self._first_token
        kept = channels[0].history_ref.shape[0]
        taps = []
        for tap in range(kept + 1):
            taps.append([mosaic.load_vector(own.taps_ref.at[:, tap]) for own in channels])

        def read_token(token: Array) -> Row:
            return [own.read_token(token) for own in channels]

        def read_before(token: Array) -> Window:
            return [read_token(token - kept + index) for index in range(kept)]

        def run_token(token: Array, window: Window) -> Window:
            window = [*window, read_token(token)]
            use(token, _weighted_sum(window, taps))
            if self._is_run is not None:
                pl.when(self._is_run)(lambda: _log_row(channels, token, window[-1]))
            return window[1:]

        is_first = self._offset == 0
        window = lax.cond(is_first, lambda: self._read_history(channels), lambda: read_before(first_token))
        stop = first_token + jnp.minimum(self._query_len - self._offset, SPAN)
        window = lax.fori_loop(first_token, stop, run_token, window)

        @pl.when(is_first if self._is_run is None else is_first & ~self._is_run)
        def write_history() -> None:
            latest = lax.cond(
                self._query_len > SPAN, lambda: read_before(first_token + self._query_len), lambda: window
            )
            for index, row in enumerate(latest):
                for own, vector in zip(channels, row, strict=True):
                    own.history_ref[index] = vector.astype(own.history_ref.dtype)

    def _read_history(self, channels: Sequence[Channels]) -> Window:
        """Gives zeros for rows before the sequence's start, where a request slot still holds its last occupant's."""
        kept = channels[0].history_ref.shape[0]
        window = []
        for index in range(kept):
            exists = self._earlier_tokens >= kept - index
            row = [mosaic.load_vector(own.history_ref.at[index]) for own in channels]
            window.append([jnp.where(exists, vector.astype(jnp.float32), 0.0) for vector in row])
        return window


def silu(x: Array) -> Array:
    return x * lax.logistic(x)


def l2_normalize(vector: Array) -> Array:
    return vector * lax.rsqrt((vector * vector).sum() + L2_EPSILON)


def _log_row(channels: Sequence[Channels], token: Array, row: Row) -> None:
    for own, vector in zip(channels, row, strict=True):
        own.log_ref[token] = vector.astype(own.log_ref.dtype)


def _weighted_sum(window: Window, taps: list[Row]) -> Row:
    """The depthwise convolution at the window's last token."""
    convolved = []
    for index in range(len(window[0])):
        first, *others = (row[index] * tap[index] for row, tap in zip(window, taps, strict=True))
        convolved.append(sum(others, first))
    return convolved
