"""The call of the delta rule in the native library, native/delta_rule.cc. It updates the states in place."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import native
from moemesh.kernels.delta_rule.base import DeltaInputs, DeltaLog, inputs_of
from moemesh.kernels.runs import Runs
from moemesh.kernels.sequences import Sequences

VECTOR = 8  # floats; kVector in delta_rule.h


def supports(states: Array) -> bool:
    return states.shape[4] % VECTOR == 0


def delta_rule(
    inputs: DeltaInputs, states: Array, layer: Array | int, sequences: Sequences, corrects: bool, has_runs: bool
) -> tuple[Array, Array]:
    """See `api.delta_rule`."""
    integers = [sequences.query_starts, sequences.query_lens, sequences.seq_lens, sequences.request_slots]
    if has_runs:
        integers.append(sequences.decode_count)
    return _call(inputs, states, layer, integers, corrects)


def commit_states(states: Array, log: DeltaLog[Array], runs: Runs[Array], counts: Array, corrects: bool) -> Array:
    """See `api.commit_states`. Each run's first `counts` entries go through each layer as a chunk."""
    integers = [runs.starts, counts, runs.earlier_tokens + counts, runs.request_slots]

    def commit_layer(layer: Array, states: Array) -> Array:
        inputs = inputs_of(jax.tree.map(lambda stack: stack[layer], log))
        _, states = _call(inputs, states, layer, integers, corrects)
        return states

    return lax.fori_loop(0, len(states), commit_layer, states)


def _call(
    inputs: DeltaInputs, states: Array, layer: Array | int, integers: list[Array], corrects: bool
) -> tuple[Array, Array]:
    q, k, v, log_decay, beta = inputs
    results = [jax.ShapeDtypeStruct(v.shape, jnp.float32), jax.ShapeDtypeStruct(states.shape, jnp.float32)]
    call = jax.ffi.ffi_call(native.DELTA_RULE, results, input_output_aliases={0: 1})
    outputs, states = call(states, q, k, v, jnp.exp(log_decay), beta, jnp.int32(layer), *integers, corrects=corrects)
    return outputs, states
