"""The delta rule as a Mosaic GPU kernel, for decodes and prefill chunks alike. It updates the states in place.

The columns of a state do not meet, so a block keeps a few of them in registers, for one head of one sequence, and
takes that sequence's tokens one after another. Whole tiles of tokens arrive ahead of their use in shared memory.
The tokens that are left, such as a decode's, are read directly. A run's blocks log its inputs, and store no state.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from moemesh.kernels import mosaic
from moemesh.kernels.delta_rule.base import DeltaInputs, DeltaLog
from moemesh.kernels.delta_rule.recurrence_gpu import (
    DECODE,
    PREFILL,
    TILE,
    InputRefs,
    Recurrence,
    Scratch,
    declare_scratch,
)
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.sequences import Sequences


def supports(states: Array) -> bool:
    key_width, value_width = states.shape[3:]
    return key_width in (64, 128) and value_width % DECODE.columns == 0


def delta_rule(
    inputs: DeltaInputs,
    states: Array,
    log: DeltaLog[Array] | None,
    layer: Array | int,
    sequences: Sequences,
    corrects: bool,
    version: KernelVersion,
) -> tuple[Array, Array, DeltaLog[Array] | None]:
    """See `api.delta_rule`. Returns the outputs, the states and the log."""
    tokens, heads, _ = inputs.v.shape
    max_sequences = len(sequences.request_slots)
    tuning = PREFILL if tokens > max_sequences else DECODE
    grid = (1 + max_sequences, heads, states.shape[4] // tuning.columns)
    states_ref = jax.new_ref(states)
    log_refs = jax.tree.map(jax.new_ref, log)

    def delta_rule(
        block: Array,
        layer_ref: Ref,
        sequence_count_ref: Ref,
        decode_count_ref: Ref | None,  # in a step with runs
        query_starts_ref: Ref,  # [sequences]
        query_lens_ref: Ref,  # [sequences]
        seq_lens_ref: Ref,  # [sequences]
        request_slots_ref: Ref,  # [sequences]
        input_refs: InputRefs,
        outputs_ref: Ref,  # out: [tokens, heads, value]
        scratch: Scratch | None,
    ) -> None:
        job, head, part = mosaic.unravel(block, grid)
        columns = mosaic.window(part * tuning.columns, tuning.columns)
        recurrence = Recurrence(input_refs, outputs_ref, head, columns, tuning, corrects)

        # The first job clears the padding. The others go backwards, so that the chunks start before the decodes.
        sequence = jnp.maximum(sequence_count_ref[0] - jnp.maximum(job, 1), 0)
        first = query_starts_ref[sequence]
        query_len = query_lens_ref[sequence]
        request_slot = request_slots_ref[sequence]
        is_new = seq_lens_ref[sequence] == query_len
        layer = layer_ref[0]

        @pl.when(job == 0)
        def clear_padding() -> None:
            lax.fori_loop(first + query_len, tokens, recurrence.clear_output, None)

        @pl.when((job > 0) & (job <= sequence_count_ref[0]))
        def run_sequence() -> None:
            state_ref = states_ref.at[layer, request_slot, head, :, columns]
            state = jnp.where(is_new, 0.0, recurrence.load_state(state_ref))  # [key, columns]
            tiles = lax.div(query_len, TILE)
            if scratch is not None:
                state = recurrence.run_tiles(first, tiles, state, scratch)
            state = lax.fori_loop(first + tiles * TILE, first + query_len, recurrence.run_token, state)
            if decode_count_ref is None:
                mosaic.store_tile(state_ref, state)
                return

            is_run = (sequence < decode_count_ref[0]) & (query_len > 1)
            pl.when(~is_run)(lambda: mosaic.store_tile(state_ref, state))
            layer_log_refs = DeltaLog(*(ref.at[layer] for ref in log_refs))

            @pl.loop(first, jnp.where(is_run, first + query_len, first))
            def log_entry(token: Array) -> None:
                recurrence.log_values(token, layer_log_refs)
                pl.when(part == 0)(lambda: recurrence.log_gates(token, layer_log_refs))

    scratch = declare_scratch(inputs, tuning.columns) if tokens >= TILE else None
    result = jax.ShapeDtypeStruct(inputs.v.shape, jnp.float32)
    kernel = mosaic.launch(delta_rule, result, blocks=math.prod(grid), scratch=[scratch], version=version)
    outputs = kernel(
        mosaic.scalar(layer),
        mosaic.scalar(sequences.sequence_count),
        None if log is None else mosaic.scalar(sequences.decode_count),
        sequences.query_starts,
        sequences.query_lens,
        sequences.seq_lens,
        sequences.request_slots,
        InputRefs(*inputs),
    )
    return outputs, jax.freeze(states_ref), jax.tree.map(jax.freeze, log_refs)
