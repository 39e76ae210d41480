import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moemesh import InputError
from moemesh.sharding import device_loads, plan_placement, utilization
from moemesh.sharding.moves import split_move
from moemesh.sharding.placement import checkpoint_order
from tests.support import published_file


def skewed(seed, shape=(4, 256)):
    return np.random.default_rng(seed).lognormal(sigma=0.8, size=shape)


def busiest_share(load, placement, devices):
    """Utilisation, by a plain loop."""
    ratios = []
    for counts, row in zip(load, placement.physical_to_logical.tolist(), strict=True):
        totals = [
            sum(counts[e] / row.count(e) for e in own if e >= 0) for own in itertools.batched(row, len(row) // devices)
        ]
        ratios.append(np.mean(totals) / max(totals))
    return np.mean(ratios)


@given(st.integers(1, 20), st.integers(1, 7), st.integers(0, 30), st.sampled_from([0, 1, 99]), st.integers(0, 99))
def test_every_plan_is_valid(experts, devices, spare, used, seed):
    load = skewed(seed, (2, experts)) * (np.arange(experts) < used)
    start = checkpoint_order(2, experts, devices, spare)
    limited = plan_placement(load, devices, current=start, max_moves=seed % 4)
    assert (limited.physical_to_logical != start.physical_to_logical).sum(1).max() <= seed % 4
    for placement in (plan_placement(load, devices, spare), plan_placement(load, devices, current=start), limited):
        assert placement.physical_to_logical.shape == start.physical_to_logical.shape
        for row in placement.physical_to_logical:
            assert set(row) - {-1} == set(range(experts))
            assert all(len(set(own[own >= 0])) == np.sum(own >= 0) for own in row.reshape(devices, -1))


@pytest.mark.parametrize("source", ["made up", "deepseek-v3"])
def test_balance_from_scratch_and_within_a_budget(source):
    if source == "made up":
        loads = [skewed(0) * skewed(seed) ** 0.5 for seed in (1, 2)]
    else:
        paths = sorted(published_file("", "expert-load").glob("*.json"))
        loads = [np.array(json.loads(path.read_text())["logical_count"])[3:] for path in paths]
    for load, later in itertools.pairwise([*loads, loads[0]]):
        fresh = plan_placement(load, 32, 32)
        assert utilization(device_loads(load, fresh, 32)) == pytest.approx(busiest_share(load, fresh, 32))
        assert busiest_share(load, fresh, 32) >= 0.99 and plan_placement(load, 32, current=fresh) == fresh
        adapted = plan_placement(later, 32, current=fresh, max_moves=28)
        assert busiest_share(later, adapted, 32) >= 0.96
        assert (adapted.physical_to_logical != fresh.physical_to_logical).mean(1).max() <= 0.1


def test_each_group_stays_on_one_host():
    fresh = plan_placement(skewed(0), 32, 32, groups=8, hosts=4)
    for placement in (fresh, plan_placement(skewed(1), 32, current=fresh, groups=8, hosts=4)):
        assert {len(set(host // 32)) for host in placement.physical_to_logical.reshape(-1, 72)} == {2}
    assert busiest_share(skewed(0), fresh, 32) > 0.9


@given(st.integers(1, 6), st.integers(1, 5), st.integers(0, 999))
def test_each_part_of_a_move_brings_its_slots_their_experts_and_loses_none(devices, each, seed):
    random = np.random.default_rng(seed)
    old = random.integers(-1, seed % 20 + 1, devices * each)
    experts = np.unique(old[old >= 0])
    new = random.permutation([*experts, *random.choice([-1, *experts], len(old) - len(experts))])
    row = old
    for part in split_move(old, new, devices):
        result = row.reshape(devices, each).copy()
        for sent, senders, targets in part.rounds:
            for device in np.flatnonzero(targets >= 0):
                result[device, targets[device]] = row[senders[device] * each + sent[senders[device]]]
        assert (result.ravel() == part.row)[part.row >= 0].all()
        assert set(experts) <= set(part.row) and (part.row != row).any()
        (again,) = split_move(row, part.row, devices)  # as every process does, given the row
        assert len(again.rounds) == len(part.rounds)
        row = part.row
    assert (row == new).all()


@pytest.mark.parametrize("load", [[1, 2], [[1], [1, 2]], [[-1]], [[float("nan")]], [[]], "load"])
def test_bad_loads(load):
    with pytest.raises(InputError, match="a load is a table"):
        plan_placement(load, 2)
