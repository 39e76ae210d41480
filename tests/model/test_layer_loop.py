import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moemesh.engine.runtime.gpus import absent_gpus
from moemesh.kernels.layer_loop import find_repeats, for_each_layer, set_entry

MODES = {"table": {}, "static": {"static_loops": True}, "differentiable": {"is_differentiable": True}}
KIMI_K3 = [0, 1, 1, *[2, 1, 1, 1] * 22, 2, 2]


def random_kinds(seed):
    """Repeats of groups that hold repeats, among layers that follow no rule."""
    random = np.random.default_rng(seed)

    def group(levels):
        if levels == 0 or random.random() < 0.3:
            return [int(random.integers(3))]
        return [kind for _ in range(random.integers(1, 4)) for kind in group(levels - 1) * int(random.integers(1, 4))]

    return group(2) + group(2)


def make_logger(kinds, **mode):
    """A program that notes each layer that it runs; its argument; and the kinds that get traced for it."""
    traced = []

    def run(kind, layer, log):
        traced.append(kind)
        return set_entry(log, (log[:, 0] >= 0).sum(), jnp.array([layer, kind]), static_loops="static_loops" in mode)

    return jax.jit(lambda log: for_each_layer(kinds, run, log, **mode)), np.full((len(kinds), 2), -1, np.int32), traced


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kinds", [[0], [0, *[1] * 18], KIMI_K3, *map(random_kinds, range(3))])
def test_runs_each_layer_in_order_and_traces_each_kind_once(kinds, mode):
    program, start, traced = make_logger(kinds, **MODES[mode])
    assert program(start).tolist() == [list(pair) for pair in enumerate(kinds)]
    assert sorted(traced) == sorted(set(kinds))


@pytest.mark.gpu_compile
def test_a_gpu_knows_the_trips_of_every_loop():
    (device,) = absent_gpus(1)
    program, start, _ = make_logger([*KIMI_K3, *[0] * 18, *random_kinds(0)], static_loops=True)
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh([device], ["one"]), jax.P())
    text = program.lower(jax.ShapeDtypeStruct(start.shape, start.dtype, sharding=sharding)).compile().as_text()
    assert text.count(" while(") == text.count("known_trip_count") >= 5


def spell_out(pattern):
    return [
        kind for item in pattern for kind in ([item] if isinstance(item, int) else spell_out(item.body) * item.trips)
    ]


def copies(pattern):
    return sum(1 if isinstance(item, int) else copies(item.body) for item in pattern)


@functools.cache
def fewest_copies(kinds):
    """By trying every cut and every period."""
    cuts = [fewest_copies(kinds[:cut]) + fewest_copies(kinds[cut:]) for cut in range(1, len(kinds))]
    groups = [kinds[:period] for period in range(1, len(kinds)) if kinds[:period] * (len(kinds) // period) == kinds]
    return min([len(kinds), *cuts, *map(fewest_copies, groups)])


def test_any_pattern_gets_the_fewest_copies():
    for seed in range(200):
        kinds = tuple(random_kinds(seed)[:30])
        pattern = find_repeats(kinds)
        assert tuple(spell_out(pattern)) == kinds
        assert copies(pattern) == fewest_copies(kinds)
    assert copies(find_repeats(tuple(KIMI_K3))) == 5
