"""A loop over layers of several kinds, in any order, that compiles each kind once."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def for_each_layer[Kind: Hashable, State](
    kinds: Sequence[Kind], run: Callable[[Kind, Array, State], State], state: State, *, is_differentiable: bool = False
) -> State:
    """Computes `state = run(kinds[layer], layer, state)` for each layer in turn.

    The layers are cut into rounds. A round has one inner loop for each kind, which may be empty. A branch
    on the kind would be simpler, but XLA copies the cache at a branch.
    """
    distinct = list(dict.fromkeys(kinds))
    rounds: list[list[tuple[int, int]]] = []  # (start, stop) for each kind
    previous, layer = len(distinct), 0
    for kind, same in itertools.groupby(kinds):
        index, length = distinct.index(kind), len(list(same))
        if index <= previous:
            rounds.append([(0, 0)] * len(distinct))
        rounds[-1][index] = (layer, layer + length)
        previous, layer = index, layer + length

    def run_round(bounds: Array | np.ndarray, state: State) -> State:
        for index, kind in enumerate(distinct):
            if isinstance(bounds, np.ndarray) and bounds[index, 0] == bounds[index, 1]:
                continue
            state = lax.fori_loop(bounds[index, 0], bounds[index, 1], partial(run, kind), state)
        return state

    table = np.array(rounds, np.int32)  # [rounds, kinds, 2]
    if len(table) == 1 or is_differentiable:  # which needs loops of fixed lengths
        return reduce(lambda state, bounds: run_round(bounds, state), table, state)
    return lax.fori_loop(0, len(table), lambda i, state: run_round(jnp.asarray(table)[i], state), state)
