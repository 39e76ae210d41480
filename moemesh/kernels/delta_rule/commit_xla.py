"""The commit of runs to the delta rule's states, in plain JAX. Each run keeps its first `counts` entries."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.delta_rule.base import DeltaLog, inputs_of
from moemesh.kernels.delta_rule.xla import one_token
from moemesh.kernels.runs import Runs


def commit_each_layer(states: Array, log: DeltaLog[Array], runs: Runs[Array], counts: Array, corrects: bool) -> Array:
    """For a CPU: one state at a time, in the shapes of a decode, so that it is rounded alike."""
    layers = len(states)

    def commit(index: Array, states: Array) -> Array:
        run, layer = jnp.divmod(index, layers)
        request_slot = runs.request_slots[run]
        state = _replay(states[layer, request_slot], layer, log, runs, run, counts[run], corrects)
        return lax.dynamic_update_slice(states, state[None, None], (layer, request_slot, 0, 0, 0))

    return lax.fori_loop(0, jnp.count_nonzero(runs.lengths) * layers, commit, states)


def commit_all_layers(states: Array, log: DeltaLog[Array], runs: Runs[Array], counts: Array, corrects: bool) -> Array:
    """For a GPU, which does best to make few launches: all of a run's layers at once."""

    def commit(run: Array, states: Array) -> Array:
        request_slot = runs.request_slots[run]
        replay = partial(_replay, log=log, runs=runs, run=run, count=counts[run], corrects=corrects)
        own_states = jax.vmap(replay)(states[:, request_slot], jnp.arange(len(states)))
        return lax.dynamic_update_index_in_dim(states, own_states, request_slot, 1)

    return lax.fori_loop(0, jnp.count_nonzero(runs.lengths), commit, states)


def _replay(
    state: Array, layer: Array, log: DeltaLog[Array], runs: Runs[Array], run: Array, count: Array, corrects: bool
) -> Array:
    """Takes a state [heads, key, value] through the first `count` entries of a run."""

    def run_entry(entry: Array, state: Array) -> Array:
        inputs = inputs_of(jax.tree.map(lambda stack: stack[layer, entry], log))
        state, _ = one_token(state, inputs, corrects)
        return state

    is_new = (runs.earlier_tokens[run] == 0) & (count > 0)
    return lax.fori_loop(runs.starts[run], runs.starts[run] + count, run_entry, jnp.where(is_new, 0, state))
