"""The delta rule's decode step as a Mosaic GPU kernel, which reads and writes each state once, in place.

The columns of a state do not meet, so a block takes 32 of them, for one head of one sequence.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.delta_rule import DeltaInputs
from moemesh.kernels.sequences import Sequences

COLUMNS = 32


def takes(states: Array) -> bool:
    return states.shape[3] in (64, 128) and states.shape[4] % COLUMNS == 0


def decode_on_gpu(
    inputs: DeltaInputs, states: Array, layer: Array | int, sequences: Sequences, version: str
) -> tuple[Array, Array]:
    """The outputs [sequence slots, heads, value], unset past the decodes; and the new states."""
    slots, (_, seats, heads, key, value) = len(sequences.seats), states.shape
    grid, shape = (slots, heads, value // COLUMNS), (key, COLUMNS)
    states_ref = jax.new_ref(states.reshape(-1, heads, key, value))

    def delta_decode(block: Array, seats_ref: Any, is_new_ref: Any, *refs: Any) -> None:
        q_ref, k_ref, v_ref, log_decay_ref, beta_ref, outputs_ref = refs
        sequence, head, part = mosaic.unravel(block, grid)
        seat, columns = seats_ref[sequence], pl.ds(part * COLUMNS, COLUMNS)

        def by_key(ref: Any) -> Array:
            return plgpu.load(ref.at[sequence, head], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)

        @pl.when(seat >= 0)
        def run() -> None:
            own = states_ref.at[seat, head, :, columns]
            state = jnp.where(is_new_ref[sequence] == 1, 0.0, mosaic.load_tile(own))
            state *= mosaic.per_row(jnp.exp(by_key(log_decay_ref)), shape)
            q, k = (mosaic.per_row(by_key(ref), shape) for ref in (q_ref, k_ref))
            v = plgpu.load(v_ref.at[sequence, head, columns], layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
            correction = beta_ref[sequence, head, 0] * (v - (k * state).sum(0))
            state += k * jax.lax.broadcast_in_dim(correction, shape, [1])
            mosaic.store_tile(own, state)
            mosaic.store_tile(outputs_ref.at[sequence, head, columns], (q * state).sum(0))

    result = jax.ShapeDtypeStruct((slots, heads, value), jnp.float32)
    own_seats = jnp.where(jnp.arange(slots) < sequences.decodes, layer * seats + sequences.seats, -1)
    kernel = mosaic.launch(delta_decode, result, blocks=grid[0] * grid[1] * grid[2], version=version)
    outputs = kernel(own_seats, (sequences.length == 1).astype(jnp.int32), *inputs)
    return outputs, jax.freeze(states_ref).reshape(states.shape)
