"""The commit of runs to the delta rule's states, as one Mosaic GPU kernel for all the layers.

A block takes one head of one run in one layer. It reads and writes that state once, however many entries are kept.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from moemesh.kernels import mosaic
from moemesh.kernels.delta_rule.base import DeltaLog
from moemesh.kernels.delta_rule.recurrence_gpu import DECODE, InputRefs, Recurrence
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.runs import Runs
from moemesh.kernels.selection import KernelVersion


def commit_states(
    states: Array, log: DeltaLog[Array], runs: Runs[Array], kept: Array, corrects: bool, version: KernelVersion
) -> Array:
    """See `api.commit_states`."""
    layers, _, heads, _, value_width = states.shape
    grid = (len(runs.starts), layers, heads)
    states_ref = jax.new_ref(states)

    def commit_states(block: Array, run_refs: Runs[Ref], kept_ref: Ref, log_refs: DeltaLog[Ref]) -> None:
        run, layer, head = mosaic.unravel(block, grid)
        start = run_refs.starts[run]
        count = jnp.minimum(kept_ref[start], run_refs.lengths[run])
        k_ref, *other_refs = (ref.at[layer] for ref in log_refs)
        input_refs = InputRefs(k_ref, k_ref, *other_refs)  # nothing is made of the queries

        @pl.loop(0, jnp.where(count > 0, value_width // DECODE.columns, 0))
        def commit_columns(part: Array) -> None:
            columns = mosaic.window(part * DECODE.columns, DECODE.columns)
            recurrence = Recurrence(input_refs, None, head, columns, DECODE, corrects)
            state_ref = states_ref.at[layer, run_refs.request_slots[run], head, :, columns]
            state = jnp.where(run_refs.earlier_tokens[run] == 0, 0.0, recurrence.load_state(state_ref))
            mosaic.store_tile(state_ref, lax.fori_loop(start, start + count, recurrence.run_token, state))

    kernel = mosaic.launch(commit_states, [], blocks=math.prod(grid), version=version)
    kernel(runs, kept, log)
    return jax.freeze(states_ref)
