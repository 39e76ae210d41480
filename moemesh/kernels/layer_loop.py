"""A loop over layers of several kinds, in any order, whose compile time does not grow with a pattern's repeats.

No version branches on a layer's kind, because XLA copies the cache at a branch.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LONG_RUN = 16  # layers of one kind; such a run takes several layers in each trip
MOST_UNROLLED = 4

type Pattern = tuple[int | Repeat, ...]  # an int is one layer of that kind


class Repeat(NamedTuple):
    body: Pattern
    trips: int


def for_each_layer[Kind: Hashable, State](
    kinds: Sequence[Kind],
    run: Callable[[Kind, Array, State], State],
    state: State,
    *,
    static_loops: bool = False,
    is_differentiable: bool = False,
) -> State:
    """Computes `state = run(kinds[layer], layer, state)` for each layer in turn. Each kind is traced once.

    `state` must hold no scalar counter: XLA would merge it with a loop's own, and no longer know the trips.
    """
    distinct = list(dict.fromkeys(kinds))
    numbers = tuple(distinct.index(kind) for kind in kinds)
    bodies = [partial(run, kind) for kind in distinct]
    if not (static_loops or is_differentiable):
        return _in_rounds(numbers, bodies, state)
    pattern = find_repeats(numbers)
    if not is_differentiable:
        pattern = tuple(map(_unrolled, pattern))
    return _in_static_loops(pattern, 0, [jax.jit(body) for body in bodies], state, is_differentiable)


def set_entry(stack: Array, entry: Array, value: Array, *, static_loops: bool) -> Array:
    """Sets `stack[entry]`, for a small stack that `for_each_layer` carries."""
    if not static_loops:
        return lax.dynamic_update_index_in_dim(stack, value, entry, 0)
    # XLA fuses the selections of all the layers in one trip into one launch.
    return jnp.where(lax.broadcasted_iota(jnp.int32, stack.shape, 0) == entry, value, stack)


@cache
def find_repeats(kinds: tuple[int, ...]) -> Pattern:
    """Writes the layers as nested repeats, with the fewest copies of a layer's body."""
    best: dict[int, tuple[int, Pattern]] = {len(kinds): (0, ())}  # the copies and the pattern, from each layer on
    for start in reversed(range(len(kinds))):
        copies, rest = best[start + 1]
        best[start] = (copies + 1, (kinds[start], *rest))
        covered = 0  # a longer period that fits twice in a shorter one's repeats adds nothing
        for period in range(1, (len(kinds) - start) // 2 + 1):
            if 2 * period <= covered:
                continue
            group = kinds[start : start + period]
            stop = start + period
            while kinds[stop : stop + period] == group:
                stop += period
                covered = stop - start
                body = find_repeats(group)
                copies, rest = best[stop]
                if copies + _copies(body) <= best[start][0]:
                    best[start] = (copies + _copies(body), (Repeat(body, covered // period), *rest))
    return best[0][1]


def _copies(pattern: Pattern) -> int:
    return sum(_copies(item.body) if isinstance(item, Repeat) else 1 for item in pattern)


def _depth(pattern: Pattern) -> int:
    return sum(item.trips * _depth(item.body) if isinstance(item, Repeat) else 1 for item in pattern)


def _unrolled(item: int | Repeat) -> int | Repeat:
    """Spreads what a GPU launches once in each trip over several layers."""
    if not isinstance(item, Repeat) or _depth(item.body) > 1 or item.trips < LONG_RUN:
        return item
    layers = max(count for count in range(1, MOST_UNROLLED + 1) if item.trips % count == 0)
    return Repeat(item.body * layers, item.trips // layers)


def _in_static_loops[State](
    pattern: Pattern,
    first: Array | int,
    bodies: Sequence[Callable[[Array, State], State]],
    state: State,
    is_differentiable: bool,
) -> State:
    """Runs a pattern from the layer `first`, in loops whose trips the compiler can count."""

    def repeat(item: Repeat, first: Array | int, state: State) -> State:
        period = _depth(item.body)

        def run_trip(layer: Array, state: State) -> State:
            return _in_static_loops(item.body, layer, bodies, state, is_differentiable)

        if is_differentiable:
            return lax.fori_loop(0, item.trips, lambda trip, state: run_trip(first + trip * period, state), state)

        # Every further index is a launch, so an outermost loop's counter is the layer itself.
        start = first if isinstance(first, int) else 0

        def advance(carry: tuple[Array, State]) -> tuple[Array, State]:
            counter, state = carry
            # Without the barrier, late fusions repeat the sum, and XLA copies the counter to keep it for them.
            layer = counter if isinstance(first, int) else lax.optimization_barrier(first + counter)
            return counter + period, run_trip(layer, state)

        stop = start + item.trips * period
        return lax.while_loop(lambda carry: carry[0] < stop, advance, (jnp.int32(start), state))[1]

    offset = 0
    for item in pattern:
        if isinstance(item, Repeat):
            state = repeat(item, first + offset, state)
        else:
            state = bodies[item](jnp.int32(first + offset), state)
        offset += _depth((item,))
    return state


def _in_rounds[State](kinds: Sequence[int], bodies: Sequence[Callable[[Array, State], State]], state: State) -> State:
    """Compiles each kind once. A round has one loop for each kind, which may be empty, with bounds from a table."""
    rounds: list[list[tuple[int, int]]] = []  # (start, stop) for each kind
    previous = len(bodies)
    layer = 0
    for kind, same in itertools.groupby(kinds):
        length = len(list(same))
        if kind <= previous:
            rounds.append([(0, 0)] * len(bodies))
        rounds[-1][kind] = (layer, layer + length)
        previous = kind
        layer += length

    def run_round(bounds: Array | np.ndarray, state: State) -> State:
        for kind, body in enumerate(bodies):
            state = lax.fori_loop(bounds[kind, 0], bounds[kind, 1], body, state)
        return state

    table = np.array(rounds, np.int32)  # [rounds, kinds, 2]
    if len(table) == 1:
        return run_round(table[0], state)
    return lax.fori_loop(0, len(table), lambda i, state: run_round(jnp.asarray(table)[i], state), state)
