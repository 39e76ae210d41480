"""The delta rule as a Mosaic GPU kernel, for decodes and prefill chunks alike. It updates the states in place.

The columns of a state do not meet, so a block keeps a few of them in registers, for one head of one sequence, and
takes that sequence's tokens one after another. Whole tiles of tokens arrive ahead of their use in shared memory.
The tokens that are left, such as a decode's, are read directly.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.delta_rule.api import DeltaInputs
from moemesh.kernels.sequences import Sequences

TILE = 16  # tokens
STAGES = 2
# The columns of a block, and the tokens that are unrolled. A long chunk wants many blocks that each do little for a
# token, and overlap one token with the next. Decodes want wide reads of their states, and few registers.
PREFILL = 16, 8
DECODE = 32, 1


def takes(states: Array) -> bool:
    return states.shape[3] in (64, 128) and states.shape[4] % DECODE[0] == 0


def delta_rule_on_gpu(
    inputs: DeltaInputs, states: Array, layer: Array | int, sequences: Sequences, version: str
) -> tuple[Array, Array]:
    tokens, heads, key = inputs.q.shape
    slots = len(sequences.request_slots)
    width, unroll = PREFILL if tokens > slots else DECODE
    grid = 1 + slots, heads, states.shape[4] // width
    layout = _state_layout(width)
    states_ref = jax.new_ref(states)

    def delta_rule(block: Array, layer_ref: Any, size_ref: Any, first_ref: Any, queries_ref: Any, *refs: Any) -> None:
        length_ref, request_slots_ref, q_ref, k_ref, v_ref, log_decay_ref, beta_ref, outputs_ref, *scratch = refs
        job, head, part = mosaic.unravel(block, grid)
        columns = pl.ds(pl.multiple_of(part * width, width), width)

        def run_tiles(first: Array, tiles: Array, state: Array) -> Array:
            q_smem, k_smem, decay_smem, v_smem, beta_smem, arrived = scratch

            def fetch(tile: Array, stage: Array) -> None:
                rows = pl.ds(first + tile * TILE, TILE)
                for source, target in ((q_ref, q_smem), (k_ref, k_smem), (log_decay_ref, decay_smem)):
                    plgpu.copy_gmem_to_smem(source.at[rows, head], target.at[stage], arrived.at[stage])
                plgpu.copy_gmem_to_smem(v_ref.at[rows, head, columns], v_smem.at[stage], arrived.at[stage])

            def read_betas(tile: Array | int) -> Array:
                rows = pl.ds(jnp.minimum(first + tile * TILE, tokens - TILE), TILE)
                return _load(beta_ref.at[rows, head, 0], layout.reduce(1))

            def run_tile(tile: Array, stage: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                state, betas = carry
                next_betas = read_betas(tile + 1)  # they are too narrow for an asynchronous copy
                mosaic.store_tile(beta_smem, betas)
                plgpu.barrier_wait(arrived.at[stage])
                decay_smem[stage] = jnp.exp(decay_smem[stage])  # once, and not in each warp
                rows = plgpu.broadcasted_iota(jnp.int32, (TILE, width), 0, layout=layout)

                def run_row(row: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                    state, outputs = carry
                    q, k, decay = (_load(ref.at[stage, row], layout.reduce(1)) for ref in (q_smem, k_smem, decay_smem))
                    v = _load(v_smem.at[stage, row], layout.reduce(0))
                    state, output = _one_token(state, q, k, v, decay, beta_smem[row], layout)
                    return state, jnp.where(rows == row, _spread(output, outputs.shape, 1, layout), outputs)

                # A store waits for all warps, so the tile's outputs are stored together.
                outputs = plgpu.layout_cast(jnp.zeros((TILE, width), jnp.float32), layout)
                state, outputs = lax.fori_loop(0, TILE, run_row, (state, outputs), unroll=unroll)
                mosaic.store_tile(outputs_ref.at[pl.ds(first + tile * TILE, TILE), head, columns], outputs)
                return state, next_betas

            return mosaic.pipeline(tiles, STAGES, fetch, run_tile, (state, read_betas(0)))[0]

        def run_token(token: Array, state: Array) -> Array:
            q, k, log_decay = (_load(ref.at[token, head], layout.reduce(1)) for ref in (q_ref, k_ref, log_decay_ref))
            v = _load(v_ref.at[token, head, columns], layout.reduce(0))
            state, output = _one_token(state, q, k, v, jnp.exp(log_decay), beta_ref[token, head, 0], layout)
            mosaic.store_tile(outputs_ref.at[token, head, columns], output)
            return state

        def clear_token(token: Array, _: None) -> None:
            zeros = plgpu.layout_cast(jnp.zeros(width, jnp.float32), layout.reduce(0))
            mosaic.store_tile(outputs_ref.at[token, head, columns], zeros)

        # The first job clears the padding. The others go backwards, so that the chunks start before the decodes.
        sequence = jnp.maximum(size_ref[0] - jnp.maximum(job, 1), 0)
        first = first_ref[sequence]
        count = queries_ref[sequence]
        request_slot = request_slots_ref[sequence]
        is_new = length_ref[sequence] == count
        layer = layer_ref[0]

        @pl.when(job == 0)
        def clear_padding() -> None:
            lax.fori_loop(first + count, tokens, clear_token, None)

        @pl.when((job > 0) & (job <= size_ref[0]))
        def run_sequence() -> None:
            own = states_ref.at[layer, request_slot, head, :, columns]
            state = jnp.where(is_new, 0.0, _load(own, layout))
            tiles = lax.div(count, TILE)
            if tokens >= TILE:
                state = run_tiles(first, tiles, state)
            mosaic.store_tile(own, lax.fori_loop(first + tiles * TILE, first + count, run_token, state))

    staged = [plgpu.SMEM((STAGES, TILE, size), jnp.float32) for size in (key, key, key, width)]
    scratch = [*staged, plgpu.SMEM((TILE,), jnp.float32), plgpu.Barrier(num_arrivals=len(staged), num_barriers=STAGES)]
    kernel = mosaic.launch(
        delta_rule,
        jax.ShapeDtypeStruct(inputs.v.shape, jnp.float32),
        blocks=grid[0] * grid[1] * grid[2],
        scratch=scratch if tokens >= TILE else [],
        version=version,
    )
    extents = sequences.first_query, sequences.queries, sequences.length, sequences.request_slots
    outputs = kernel(mosaic.scalar(layer), mosaic.scalar(sequences.size), *extents, *inputs)
    return outputs, jax.freeze(states_ref)


def _state_layout(width: int) -> Any:
    """Gives each warp a quarter of the columns, two to a lane, so that a sum over keys stays inside a warp."""
    rows = 256 // width
    tiling = plgpu.Tiling(((rows, width), (width // 4,), (2,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1)


def _one_token(
    state: Array, q: Array, k: Array, v: Array, decay: Array, beta: Array, layout: Any
) -> tuple[Array, Array]:
    q, k, decay = (_spread(vector, state.shape, 0, layout) for vector in (q, k, decay))
    state *= decay
    correction = beta * (v - (k * state).sum(0))  # [columns]
    state += k * _spread(correction, state.shape, 1, layout)
    return state, (q * state).sum(0)


def _load(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _spread(vector: Array, shape: tuple[int, ...], axis: int, layout: Any) -> Array:
    """The matrix that has the vector along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), layout)
