"""The parts of one step of paged attention's first kernel, in which a tile of queries meets `KEYS` entries."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.attention.base import EntryLayout
from moemesh.kernels.attention.spans import KEYS, ROWS, step_start
from moemesh.kernels.mosaic import SWIZZLE_COLUMNS, Ref
from moemesh.kernels.softmax import LOWEST, SoftmaxState

SCORES_SHAPE = (ROWS, KEYS)


@dataclass(frozen=True)
class KeyRange:
    """The positions of a span's keys. Its last step may end after them, and under a window its first begin before."""

    start: Array
    stop: Array
    starts_inside_step: bool

    @property
    def origin(self) -> Array:
        """The first position of its first step."""
        return step_start(self.start) if self.starts_inside_step else self.start

    def nearest(self, position: Array) -> Array:
        if self.starts_inside_step:
            position = jnp.maximum(position, self.start)
        return jnp.minimum(position, self.stop - 1)

    def cuts_step(self, first_key: Array) -> Array:
        """Whether the step that starts at `first_key` has positions outside the range."""
        is_cut = first_key + KEYS > self.stop
        return is_cut | (first_key < self.start) if self.starts_inside_step else is_cut

    def holds(self, first_key: Array, offsets: Array) -> Array:
        """Which of a step's positions are in the range."""
        is_held = offsets < self.stop - first_key
        return is_held & (offsets >= self.start - first_key) if self.starts_inside_step else is_held


@dataclass(frozen=True)
class Mask:
    """Which keys the rows of a tile see. Each token has `heads` rows."""

    heads: int
    window: int | None

    def apply(self, scores: Array, first_key: Array, row_zero: Array) -> Array:
        """Puts -inf in scores [ROWS, KEYS] where a key comes after the query, or is behind its window."""
        # A token's rows start at its position times the heads, so this is the causal mask. It also hides all keys
        # outside the span from the tile's own rows; the other rows are never read.
        key_positions = first_key + mosaic.tile_indices(SCORES_SHAPE, 1)
        key_rows = key_positions * self.heads + row_zero
        rows = mosaic.tile_indices(SCORES_SHAPE, 0)
        is_seen = key_rows <= rows
        if self.window is not None:
            is_seen &= key_rows > rows - self.window * self.heads
        return jnp.where(is_seen, scores, -jnp.inf)


@dataclass(frozen=True)
class ValuePart:
    """The columns of the values that one block sums."""

    layout: EntryLayout
    index: Array | int
    width: int

    def view(self, entries_smem: Ref, offset: int, columns: int) -> Ref:
        """Some of those columns, from `offset` on, in entries [KEYS, entry width]."""
        start = self.layout.value_start + self.index * self.width + offset
        return entries_smem.at[:, mosaic.window(start, columns, SWIZZLE_COLUMNS)]


def empty_state(value_width: int) -> SoftmaxState:
    value_sum = mosaic.as_tile(jnp.zeros((ROWS, value_width)))
    max_score = mosaic.as_column(jnp.full(ROWS, LOWEST))
    weight_sum = mosaic.as_column(jnp.full(ROWS, 0.0))
    return SoftmaxState(max_score, weight_sum, value_sum)


def clear_unseen_values(entries_smem: Ref, values: ValuePart, first_key: Array, keys: KeyRange) -> None:
    """Zeroes the values outside the span. They may be another request's NaN, which no zero weight hides."""

    @pl.when(keys.cuts_step(first_key))
    def clear() -> None:
        is_seen = keys.holds(first_key, mosaic.tile_indices((KEYS, SWIZZLE_COLUMNS), 0))
        for offset in range(0, values.width, SWIZZLE_COLUMNS):
            tile_smem = values.view(entries_smem, offset, SWIZZLE_COLUMNS)
            tile_smem[...] = jnp.where(is_seen, mosaic.load_tile(tile_smem), 0)
        plgpu.commit_smem()


def score_keys(queries_smem: Ref, entries_smem: Ref) -> Array:
    """queries @ keys.T, float32 [ROWS, KEYS]."""
    key_width = queries_smem.shape[1]

    def multiply(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, queries_smem, entries_smem.at[:, :key_width].transpose((1, 0)))
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC(SCORES_SHAPE, jnp.float32))
