"""Attention to each query's chosen entries, as a Mosaic GPU kernel. XLA merges its spans, and adds the sinks.

A block attends some of one token's heads to one span of its pools. Two things differ from FlashAttention:

- A copy into swizzled memory takes eight rows, and a pool may be one. So the pools land in plain shared memory, and
  the lanes move them on to where `wgmma` reads them, widening any E4M3. The next step's pools then land during this
  step's products.
- Both products are transposed, with a column for each head. `wgmma` takes rows by the 64 but columns by the 8, so a
  device's few heads waste nothing, and the sums of a whole value fit one block's registers.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.attention.base import FP8
from moemesh.kernels.attention.widening_gpu import move_entries
from moemesh.kernels.hopper import ALIGNMENT, CORES, LANES, WGMMA_ROWS
from moemesh.kernels.mosaic import SWIZZLE_COLUMNS, Ref
from moemesh.kernels.rounding import ceil_div, round_up
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.softmax import LOWEST, SoftmaxState
from moemesh.kernels.sparse_attention.base import Source

KEYS = WGMMA_ROWS  # in one step
MOST_HEADS = 32  # in one block, by registers
WIDEST_VALUE = 512  # by registers
WIDEST_ENTRY = 576  # by shared memory
SHORTEST_SPAN = 2  # steps; a shorter one would not pay for its merging
COPIES_AT_ONCE = 16  # whose places are read together, so that their latencies overlap


class _Spans(NamedTuple):
    """Attention to each span of one source alone. A span past a token's entries is not written."""

    outputs: Array  # float32 [tokens, spans, heads, value width]
    log_sums: Array  # float32 [tokens, spans, heads, 1]: the log-sum-exp of the scores
    is_written: Array  # bool [tokens, spans, 1, 1]


def supports(sources: Sequence[Source], value_width: int) -> bool:
    def is_readable(source: Source) -> bool:
        width = source.cache.shape[-1]
        is_tiled = width % SWIZZLE_COLUMNS == 0 and KEYS % source.pool_size == 0
        is_copied = not _is_ragged(source) or width > LANES
        return source.cache.dtype in (jnp.bfloat16, FP8) and is_tiled and is_copied and width <= WIDEST_ENTRY

    return value_width % WGMMA_ROWS == 0 and value_width <= WIDEST_VALUE and all(map(is_readable, sources))


def _is_ragged(source: Source) -> bool:
    """A copy must have as many bytes for each lane, which one entry of 576 E4M3 has not.

    Such an entry comes in two copies, which land side by side: its whole runs of 128 columns, and its last 128.
    """
    return source.pool_size * source.cache.shape[-1] * source.cache.dtype.itemsize % LANES != 0


def attend_to_chosen(
    queries: Array, sources: Sequence[Source], value_width: int, sinks: Array | None, version: KernelVersion
) -> Array:
    """See `api.attend_to_chosen`. Each source takes a launch."""
    all_spans = [_attend_to_source(queries, source, value_width, version) for source in sources]
    outputs = [jnp.where(spans.is_written, spans.outputs, 0) for spans in all_spans]
    log_sums = [jnp.where(spans.is_written, spans.log_sums, LOWEST) for spans in all_spans]
    if sinks is None and len(outputs) == 1 and outputs[0].shape[1] == 1:
        return outputs[0][:, 0]
    if sinks is not None:
        log_sums.append(sinks[None, None, :, None])  # one more span, whose output is zero

    # A softmax over all the spans. Joining them in one array would take a launch.
    largest = reduce(jnp.maximum, [log_sum.max(1, keepdims=True) for log_sum in log_sums])  # [tokens, 1, heads, 1]
    weights = [jnp.exp(log_sum - largest) for log_sum in log_sums]
    weight_sum = reduce(jnp.add, [weight.sum(1) for weight in weights])
    weighted = [(weight * output).sum(1) for weight, output in zip(weights, outputs, strict=False)]
    return reduce(jnp.add, weighted) / weight_sum


def _attend_to_source(queries: Array, source: Source, value_width: int, version: KernelVersion) -> _Spans:
    """Cuts each token's pools into as many spans as keep all cores busy. A *group* is the heads that share a block."""
    tokens, heads, width = queries.shape
    groups = ceil_div(heads, MOST_HEADS)
    group_heads = round_up(ceil_div(heads, groups), ALIGNMENT)
    grouped = jnp.pad(queries.astype(jnp.bfloat16), ((0, 0), (0, groups * group_heads - heads), (0, 0)))
    grouped = grouped.reshape(tokens, groups, group_heads, width)

    max_steps = ceil_div(source.choice.places.shape[1] * source.pool_size, KEYS)
    wanted_spans = max(CORES // (tokens * groups), 1)
    span_steps = max(ceil_div(max_steps, wanted_spans), SHORTEST_SPAN)
    spans = ceil_div(max_steps, span_steps)

    outputs, log_sums = _attend_spans(grouped, source, value_width, spans, span_steps, version)
    is_written = jnp.arange(spans) * span_steps * KEYS < source.choice.num_entries[:, None]
    return _Spans(
        outputs=outputs.reshape(tokens, spans, -1, value_width)[:, :, :heads],
        log_sums=log_sums.reshape(tokens, spans, -1, 1)[:, :, :heads],
        is_written=is_written[:, :, None, None],
    )


def _attend_spans(
    queries: Array, source: Source, value_width: int, spans: int, span_steps: int, version: KernelVersion
) -> tuple[Array, Array]:
    """Each span's result, and the log-sum-exp of its scores."""
    tokens, groups, heads, width = queries.shape
    _, pages_in_layer, page_size = source.cache.shape[:3]
    pool_size = source.pool_size
    pools_per_step = KEYS // pool_size
    is_ragged = _is_ragged(source)
    whole_columns = width - width % LANES if is_ragged else width
    landing_width = whole_columns + LANES if is_ragged else width
    grid = (tokens, spans, groups)

    def sparse_attention(
        block: Array,
        layer_ref: Ref,
        places_ref: Ref,  # [tokens, pools]
        num_entries_ref: Ref,  # [tokens]
        queries_ref: Ref,  # [tokens, groups, heads, width]
        cache_ref: Ref,  # [layers * pages * page_size, width]
        outputs_ref: Ref,  # out: [tokens, spans, groups, heads, value width]
        log_sums_ref: Ref,  # out: [tokens, spans, groups, heads]
        queries_smem: Ref,  # [heads, width]
        landing_smem: Ref,  # [KEYS, landing width]
        entries_smem: Ref,  # [KEYS, width]
        weights_smem: Ref,  # [heads, KEYS]
        queries_barrier: Ref,
        landing_barrier: Ref,
    ) -> None:
        token, span, group = mosaic.unravel(block, grid)
        num_entries = num_entries_ref[token]
        first_step = span * span_steps
        stop_step = jnp.minimum(first_step + span_steps, mosaic.ceil_div(num_entries, KEYS))
        first_entry = layer_ref[0] * (pages_in_layer * page_size)

        def fetch(step: Array) -> None:
            """Starts a copy for each pool of the step. Past the token's last pool, it copies that one again."""
            last_pool = lax.div(num_entries - 1, pool_size)
            at_once = min(pools_per_step, COPIES_AT_ONCE)

            @pl.loop(0, pools_per_step, step=at_once)
            def fetch_pools(first: Array) -> None:
                pools = [jnp.minimum(step * pools_per_step + first + n, last_pool) for n in range(at_once)]
                places = [places_ref[token, pool] for pool in pools]
                for n, place in enumerate(places):
                    pool_ref = cache_ref.at[pl.ds(first_entry + place * pool_size, pool_size)]
                    pool_smem = landing_smem.at[pl.ds((first + n) * pool_size, pool_size)]
                    if is_ragged:
                        _copy_rows(pool_ref.at[:, :whole_columns], pool_smem.at[:, :whole_columns], landing_barrier)
                        _copy_rows(pool_ref.at[:, width - LANES :], pool_smem.at[:, whole_columns:], landing_barrier)
                    else:
                        _copy_rows(pool_ref, pool_smem, landing_barrier)

        def add_step(step: Array, state: SoftmaxState) -> SoftmaxState:
            keys_left = num_entries - step * KEYS
            plgpu.barrier_wait(landing_barrier)
            if is_ragged:
                move_entries(landing_smem, entries_smem.at[:, :whole_columns])
                move_entries(landing_smem.at[:, landing_width - width % LANES :], entries_smem.at[:, whole_columns:])
            else:
                move_entries(landing_smem, entries_smem)
            if pool_size > 1:
                _clear_unseen_entries(entries_smem, keys_left)
            plgpu.commit_smem()
            pl.when(step + 1 < stop_step)(lambda: fetch(step + 1))

            scores = _scores(entries_smem, queries_smem, keys_left)
            return _add_keys(state, scores, entries_smem, weights_smem)

        @pl.when(first_step < stop_step)
        def run() -> None:
            plgpu.copy_gmem_to_smem(queries_ref.at[token, group], queries_smem, queries_barrier)
            fetch(first_step)
            plgpu.barrier_wait(queries_barrier)
            state = lax.fori_loop(first_step, stop_step, add_step, _empty_state(heads, value_width))
            output = state.value_sum * _per_column(1 / state.weight_sum, state.value_sum.shape)
            _store_transposed(outputs_ref.at[token, span, group], output)
            mosaic.store_tile(log_sums_ref.at[token, span, group], state.max_score + jnp.log(state.weight_sum))

    results = [
        jax.ShapeDtypeStruct((*grid, heads, value_width), jnp.float32),
        jax.ShapeDtypeStruct((*grid, heads), jnp.float32),
    ]
    scratch = [
        mosaic.swizzled((heads, width), jnp.bfloat16),
        plgpu.SMEM((KEYS, landing_width), source.cache.dtype),
        mosaic.swizzled((KEYS, width), jnp.bfloat16),
        mosaic.swizzled((heads, KEYS), jnp.bfloat16),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=2 * pools_per_step if is_ragged else pools_per_step),
    ]
    blocks = math.prod(grid)
    kernel = mosaic.launch(sparse_attention, results, blocks=blocks, scratch=scratch, version=version, approximate=True)
    return kernel(mosaic.scalar(source.layer), *source.choice, queries, source.cache.reshape(-1, width))


def _copy_rows(rows_ref: Ref, rows_smem: Ref, barrier: Ref) -> None:
    """The promise makes it a copy of plain bytes. One that checks bounds takes no more than 256 columns."""
    plgpu.copy_gmem_to_smem(rows_ref, rows_smem, barrier, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def _clear_unseen_entries(entries_smem: Ref, keys_left: Array) -> None:
    """Zeroes the rest of an unfinished pool. It may be another request's NaN, which no zero weight hides."""

    @pl.when(keys_left < KEYS)
    def clear() -> None:
        @pl.loop(0, entries_smem.shape[1], step=SWIZZLE_COLUMNS)
        def clear_columns(offset: Array) -> None:
            tile_smem = entries_smem.at[:, mosaic.window(offset, SWIZZLE_COLUMNS)]
            is_seen = mosaic.tile_indices((KEYS, SWIZZLE_COLUMNS), 0) < keys_left
            tile_smem[...] = jnp.where(is_seen, mosaic.load_tile(tile_smem), 0)


def _scores(entries_smem: Ref, queries_smem: Ref, keys_left: Array) -> Array:
    """float32 [KEYS, heads], with -inf past the token's last key."""
    shape = (KEYS, queries_smem.shape[0])

    def multiply(accumulator: Ref) -> Array:
        # If this were unrolled, the addresses of all its operands would crowd the registers.
        @pl.loop(0, entries_smem.shape[1], step=SWIZZLE_COLUMNS)
        def add_columns(offset: Array) -> None:
            columns = mosaic.window(offset, SWIZZLE_COLUMNS)
            plgpu.wgmma(accumulator, entries_smem.at[:, columns], queries_smem.at[:, columns].transpose((1, 0)))

        return accumulator[...]

    scores = pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))
    return jnp.where(mosaic.tile_indices(shape, 0) < keys_left, scores, -jnp.inf)


def _empty_state(heads: int, value_width: int) -> SoftmaxState:
    """Its `value_sum` is transposed: [value width, heads]."""
    by_column = plgpu.Layout.WGMMA.reduce(0)
    return SoftmaxState(
        max_score=plgpu.layout_cast(jnp.full(heads, LOWEST), by_column),
        weight_sum=plgpu.layout_cast(jnp.zeros(heads), by_column),
        value_sum=mosaic.as_tile(jnp.zeros((value_width, heads))),
    )


def _add_keys(state: SoftmaxState, scores: Array, entries_smem: Ref, weights_smem: Ref) -> SoftmaxState:
    """`softmax_gpu.add_keys`, transposed. The weights are the right operand, which must be in shared memory."""
    max_score = jnp.maximum(state.max_score, scores.max(0))
    weights = jnp.exp(scores - _per_column(max_score, scores.shape))  # [KEYS, heads]
    rescale = jnp.exp(state.max_score - max_score)
    _store_transposed(weights_smem, weights)
    plgpu.commit_smem()

    def add_values(accumulator: Ref) -> None:
        values_smem = entries_smem.at[:, : accumulator.shape[0]]
        plgpu.wgmma(accumulator, values_smem.transpose((1, 0)), weights_smem.transpose((1, 0)))

    rescaled = state.value_sum * _per_column(rescale, state.value_sum.shape)
    value_sum = pl.run_state(add_values)(plgpu.ACC.init(rescaled))
    return SoftmaxState(max_score, state.weight_sum * rescale + weights.sum(0), value_sum)


def _per_column(vector: Array, shape: tuple[int, ...]) -> Array:
    return mosaic.as_tile(lax.broadcast_in_dim(vector, shape, [1]))


def _store_transposed(ref: Ref, tile: Array) -> None:
    transposed = plgpu.layout_cast(tile.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
    mosaic.store_tile(ref.transpose((1, 0)), transposed)
