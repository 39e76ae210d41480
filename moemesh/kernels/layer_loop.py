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
type Body[State] = Callable[[Array, State], State]  # runs the layer with that index


class Repeat(NamedTuple):
    """A loop over some layers: kinds 0, 1, 0, 1 are `Repeat((0, 1), 2)`."""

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
    kind_ids = tuple(distinct.index(kind) for kind in kinds)
    bodies = [partial(run, kind) for kind in distinct]
    if not (static_loops or is_differentiable):
        return _in_rounds(kind_ids, bodies, state)

    pattern = find_repeats(kind_ids)
    if not is_differentiable:
        pattern = tuple(_unrolled(item) for item in pattern)
    traced_once = [jax.jit(body) for body in bodies]
    return _in_static_loops(pattern, 0, traced_once, state, is_differentiable)


def set_entry(stack: Array, entry: Array, value: Array, *, static_loops: bool) -> Array:
    """Sets `stack[entry]`, for a small stack that `for_each_layer` carries."""
    if not static_loops:
        return lax.dynamic_update_index_in_dim(stack, value, entry, 0)
    # XLA fuses the selections of all the layers in one trip into one launch.
    is_entry = lax.broadcasted_iota(jnp.int32, stack.shape, 0) == entry
    return jnp.where(is_entry, value, stack)


@cache
def find_repeats(kinds: tuple[int, ...]) -> Pattern:
    """Writes the layers as nested repeats, with the fewest copies of a layer's body."""
    best: dict[int, Pattern] = {len(kinds): ()}  # for the layers from each index on
    for start in reversed(range(len(kinds))):
        best[start] = (kinds[start], *best[start + 1])
        covered = 0  # layers, by the latest repeat found
        for period in range(1, (len(kinds) - start) // 2 + 1):
            if 2 * period <= covered:  # a longer period that fits twice in a shorter one's repeats adds nothing
                continue
            group = kinds[start : start + period]
            stop = start + period
            while kinds[stop : stop + period] == group:
                stop += period
                covered = stop - start
                repeat = Repeat(find_repeats(group), covered // period)
                candidate = (repeat, *best[stop])
                if _count_bodies(candidate) <= _count_bodies(best[start]):
                    best[start] = candidate
    return best[0]


def _count_bodies(pattern: Pattern) -> int:
    """The copies of a layer's body that the pattern puts in a program."""
    return sum(_count_bodies(item.body) if isinstance(item, Repeat) else 1 for item in pattern)


def _count_layers(pattern: Pattern) -> int:
    """The layers that the pattern runs."""
    return sum(item.trips * _count_layers(item.body) if isinstance(item, Repeat) else 1 for item in pattern)


def _unrolled(item: int | Repeat) -> int | Repeat:
    """Unrolls a long run of one kind, so that what a GPU launches once in each trip serves several layers."""
    if not isinstance(item, Repeat) or _count_layers(item.body) > 1 or item.trips < LONG_RUN:
        return item
    layers = max(count for count in range(1, MOST_UNROLLED + 1) if item.trips % count == 0)
    return Repeat(item.body * layers, item.trips // layers)


def _in_static_loops[State](
    pattern: Pattern, first: Array | int, bodies: Sequence[Body[State]], state: State, is_differentiable: bool
) -> State:
    """Runs a pattern from the layer `first`, in loops whose trips the compiler can count."""
    offset = 0
    for item in pattern:
        layer = first + offset
        if isinstance(item, Repeat):
            state = _run_repeat(item, layer, bodies, state, is_differentiable)
        else:
            state = bodies[item](jnp.int32(layer), state)
        offset += _count_layers((item,))
    return state


def _run_repeat[State](
    repeat: Repeat, first: Array | int, bodies: Sequence[Body[State]], state: State, is_differentiable: bool
) -> State:
    period = _count_layers(repeat.body)

    def run_trip(layer: Array, state: State) -> State:
        return _in_static_loops(repeat.body, layer, bodies, state, is_differentiable)

    if is_differentiable:  # a `while_loop` has no gradient
        return lax.fori_loop(0, repeat.trips, lambda trip, state: run_trip(first + trip * period, state), state)

    # Every further index is a launch, so an outermost loop's counter is the layer itself.
    is_outermost = isinstance(first, int)
    start = first if is_outermost else 0
    stop = start + repeat.trips * period

    def has_more(carry: tuple[Array, State]) -> Array:
        counter, _ = carry
        return counter < stop

    def advance(carry: tuple[Array, State]) -> tuple[Array, State]:
        counter, state = carry
        # Without the barrier, late fusions repeat the sum, and XLA copies the counter to keep it for them.
        layer = counter if is_outermost else lax.optimization_barrier(first + counter)
        return counter + period, run_trip(layer, state)

    _, state = lax.while_loop(has_more, advance, (jnp.int32(start), state))
    return state


def _in_rounds[State](kinds: Sequence[int], bodies: Sequence[Body[State]], state: State) -> State:
    """Compiles each kind once. A round has one loop for each kind, which may be empty, with bounds from a table."""
    table = _round_bounds(kinds, len(bodies))

    def run_round(bounds: Array | np.ndarray, state: State) -> State:
        for kind, body in enumerate(bodies):
            state = lax.fori_loop(bounds[kind, 0], bounds[kind, 1], body, state)
        return state

    def run_round_at(index: Array, state: State) -> State:
        return run_round(jnp.asarray(table)[index], state)

    if len(table) == 1:
        return run_round(table[0], state)
    return lax.fori_loop(0, len(table), run_round_at, state)


def _round_bounds(kinds: Sequence[int], num_kinds: int) -> np.ndarray:
    """int32 [rounds, kinds, 2]: the layers at which each kind's loop starts and stops in each round."""
    rounds: list[list[tuple[int, int]]] = []
    previous_kind = num_kinds
    layer = 0
    for kind, same_kind in itertools.groupby(kinds):
        length = len(list(same_kind))
        if kind <= previous_kind:  # this round is past that kind's loop
            rounds.append([(0, 0)] * num_kinds)
        rounds[-1][kind] = (layer, layer + length)
        previous_kind = kind
        layer += length
    return np.array(rounds, np.int32)
