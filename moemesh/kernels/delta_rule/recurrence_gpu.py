"""The delta rule inside a Mosaic GPU kernel: a block keeps some columns of one head's state in registers."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.delta_rule.base import DeltaInputs, DeltaLog
from moemesh.kernels.mosaic import Ref

TILE = 16  # tokens
STAGES = 2


class Tuning(NamedTuple):
    columns: int  # of the state, in one block
    unroll: int  # tokens


# A long chunk wants many blocks that each do little for a token, and overlap one token with the next.
PREFILL = Tuning(columns=16, unroll=8)
# Decodes want wide reads of their states, and few registers.
DECODE = Tuning(columns=32, unroll=1)


class InputRefs(NamedTuple):
    """`DeltaInputs`, as the kernel sees them."""

    q: Ref  # [tokens, groups, key]
    k: Ref  # [tokens, groups, key]
    v: Ref  # [tokens, heads, value]
    log_decay: Ref  # [tokens, heads, key] or [tokens, heads, 1]
    beta: Ref  # [tokens, heads, 1]


class Scratch(NamedTuple):
    """A block's shared memory: its declarations outside the kernel, and refs inside."""

    q: Ref  # [STAGES, TILE, key]
    k: Ref  # [STAGES, TILE, key]
    decay: Ref  # [STAGES, TILE, key], or [TILE] if a head has one decay
    v: Ref  # [STAGES, TILE, columns]
    beta: Ref  # [TILE]
    barriers: Ref  # [STAGES]


class _Gates(NamedTuple):
    """One number for each token of a tile. They are too narrow for TMA, so they come a tile ahead, in registers."""

    beta: Array
    log_decay: Array | None  # if a head has one decay


def declare_scratch(inputs: DeltaInputs, columns: int) -> Scratch:
    key_width = inputs.k.shape[2]
    has_one_decay = inputs.log_decay.shape[2] == 1
    staged_arrays = 3 if has_one_decay else 4
    return Scratch(
        q=plgpu.SMEM((STAGES, TILE, key_width), jnp.float32),
        k=plgpu.SMEM((STAGES, TILE, key_width), jnp.float32),
        decay=plgpu.SMEM((TILE,) if has_one_decay else (STAGES, TILE, key_width), jnp.float32),
        v=plgpu.SMEM((STAGES, TILE, columns), jnp.float32),
        beta=plgpu.SMEM((TILE,), jnp.float32),
        barriers=plgpu.Barrier(num_arrivals=staged_arrays, num_barriers=STAGES),
    )


class Recurrence:
    """Takes some columns of one head's state through tokens, inside the kernel."""

    def __init__(
        self, input_refs: InputRefs, outputs_ref: Ref, head: Array, columns: pl.Slice, tuning: Tuning, corrects: bool
    ) -> None:
        self._inputs = input_refs
        self._outputs_ref = outputs_ref
        self._head = head
        self._columns = columns
        self._tuning = tuning
        self._corrects = corrects
        self._has_one_decay = input_refs.log_decay.shape[2] == 1
        self._group_size = input_refs.v.shape[1] // input_refs.k.shape[1]
        self._group = lax.div(head, self._group_size)

        # Each warp has a quarter of the columns, two to a lane, so that a sum over keys stays inside a warp.
        width = tuning.columns
        tiling = plgpu.Tiling(((256 // width, width), (width // 4,), (2,)))
        self._layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1)

    def load_state(self, state_ref: Ref) -> Array:
        return plgpu.load(state_ref, layout=self._layout, optimized=False)

    def clear_output(self, token: Array, _: None) -> None:
        zeros = plgpu.layout_cast(jnp.zeros(self._tuning.columns, jnp.float32), self._layout.reduce(0))
        mosaic.store_tile(self._outputs_ref.at[token, self._head, self._columns], zeros)

    def run_token(self, token: Array, state: Array) -> Array:
        """Reads one token from global memory, and stores its output if there is a place for outputs."""
        head = self._head
        q = self._load_per_row(self._inputs.q.at[token, self._group])
        k = self._load_per_row(self._inputs.k.at[token, self._group])
        if self._has_one_decay:
            log_decay = self._inputs.log_decay[token, head, 0]
        else:
            log_decay = self._load_per_row(self._inputs.log_decay.at[token, head])
        v = self._load_per_column(self._inputs.v.at[token, head, self._columns])
        decay = jnp.exp(log_decay)
        state, output = self._apply_rule(state, q, k, v, decay, self._inputs.beta[token, head, 0])
        if self._outputs_ref is not None:
            mosaic.store_tile(self._outputs_ref.at[token, head, self._columns], output)
        return state

    def log_values(self, token: Array, log_refs: DeltaLog[Ref]) -> None:
        """Copies the block's columns of a token's value to one layer's log."""
        at = (token, self._head, self._columns)
        mosaic.store_tile(log_refs.v.at[at], self._load_per_column(self._inputs.v.at[at]))

    def log_gates(self, token: Array, log_refs: DeltaLog[Ref]) -> None:
        """Copies what all the head's blocks share, so one of them calls it. A group's first head copies the key."""
        inputs = self._inputs
        head = self._head
        log_refs.beta[token, head, 0] = inputs.beta[token, head, 0]
        if self._has_one_decay:
            log_refs.log_decay[token, head, 0] = inputs.log_decay[token, head, 0]
        else:
            mosaic.store_tile(log_refs.log_decay.at[token, head], self._load_per_row(inputs.log_decay.at[token, head]))

        @pl.when(head == self._group * self._group_size)
        def log_key() -> None:
            mosaic.store_tile(log_refs.k.at[token, self._group], self._load_per_row(inputs.k.at[token, self._group]))

    def run_tiles(self, first: Array, tiles: Array, state: Array, smem: Scratch) -> Array:
        """Runs whole tiles from the token `first` on, through a pipeline in shared memory."""
        inputs = self._inputs
        head = self._head
        tokens = inputs.q.shape[0]

        def fetch(tile: Array, stage: Array) -> None:
            rows = pl.ds(first + tile * TILE, TILE)
            barrier = smem.barriers.at[stage]
            plgpu.copy_gmem_to_smem(inputs.q.at[rows, self._group], smem.q.at[stage], barrier)
            plgpu.copy_gmem_to_smem(inputs.k.at[rows, self._group], smem.k.at[stage], barrier)
            if not self._has_one_decay:
                plgpu.copy_gmem_to_smem(inputs.log_decay.at[rows, head], smem.decay.at[stage], barrier)
            plgpu.copy_gmem_to_smem(inputs.v.at[rows, head, self._columns], smem.v.at[stage], barrier)

        def read_gates(tile: Array | int) -> _Gates:
            rows = pl.ds(jnp.minimum(first + tile * TILE, tokens - TILE), TILE)
            beta = self._load_per_row(inputs.beta.at[rows, head, 0])
            log_decay = self._load_per_row(inputs.log_decay.at[rows, head, 0]) if self._has_one_decay else None
            return _Gates(beta, log_decay)

        def run_tile(tile: Array, stage: Array, carry: tuple[Array, _Gates]) -> tuple[Array, _Gates]:
            state, gates = carry
            next_gates = read_gates(tile + 1)
            mosaic.store_tile(smem.beta, gates.beta)
            plgpu.barrier_wait(smem.barriers.at[stage])
            if gates.log_decay is None:
                smem.decay[stage] = jnp.exp(smem.decay[stage])  # once, and not in each warp
            else:
                mosaic.store_tile(smem.decay, jnp.exp(gates.log_decay))
            state, outputs = self._run_stage(state, smem, stage)
            rows = pl.ds(first + tile * TILE, TILE)
            mosaic.store_tile(self._outputs_ref.at[rows, head, self._columns], outputs)
            return state, next_gates

        state, _ = mosaic.pipeline(tiles, STAGES, fetch, run_tile, (state, read_gates(0)))
        return state

    def _run_stage(self, state: Array, smem: Scratch, stage: Array) -> tuple[Array, Array]:
        """Runs the tokens of one stage. A store waits for all warps, so their outputs are gathered in registers."""
        shape = (TILE, self._tuning.columns)
        output_rows = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=self._layout)

        def run_row(row: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            state, outputs = carry
            q = self._load_per_row(smem.q.at[stage, row])
            k = self._load_per_row(smem.k.at[stage, row])
            decay = smem.decay[row] if self._has_one_decay else self._load_per_row(smem.decay.at[stage, row])
            v = self._load_per_column(smem.v.at[stage, row])
            state, output = self._apply_rule(state, q, k, v, decay, smem.beta[row])
            return state, jnp.where(output_rows == row, self._broadcast(output, shape, axis=1), outputs)

        outputs = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), self._layout)
        return lax.fori_loop(0, TILE, run_row, (state, outputs), unroll=self._tuning.unroll)

    def _apply_rule(self, state: Array, q: Array, k: Array, v: Array, decay: Array, beta: Array) -> tuple[Array, Array]:
        """The state [key, columns] after one token, and the token's output [columns]."""
        q = self._broadcast(q, state.shape, axis=0)
        k = self._broadcast(k, state.shape, axis=0)
        state *= decay if self._has_one_decay else self._broadcast(decay, state.shape, axis=0)
        if self._corrects:
            v -= (k * state).sum(0)  # [columns]
        state += k * self._broadcast(beta * v, state.shape, axis=1)
        return state, (q * state).sum(0)

    def _load_per_row(self, ref: Ref) -> Array:
        """A vector with an entry for each row of a matrix in the state's layout."""
        return plgpu.load(ref, layout=self._layout.reduce(1), optimized=False)

    def _load_per_column(self, ref: Ref) -> Array:
        return plgpu.load(ref, layout=self._layout.reduce(0), optimized=False)

    def _broadcast(self, vector: Array, shape: tuple[int, ...], axis: int) -> Array:
        """The matrix that has the vector along `axis`."""
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), self._layout)
