import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moemesh import MoemeshError, Placement
from moemesh.sharding.placement import check_placement, checkpoint_order, replica_lookup
from tests.support import FIXTURES, load_tiny


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 20))
def test_checkpoint_order_is_whole_even_and_free_of_duplicates(experts, devices, redundant):
    placement = checkpoint_order(2, experts, devices, redundant)
    check_placement(placement, 2, experts, devices)
    held = [[e for e in own if e >= 0] for own in placement.physical_to_logical[0].reshape(devices, -1)]
    assert all(len(set(own)) == len(own) for own in held)
    assert max(map(len, held)) - min(map(len, held)) <= 1
    assert sum(map(len, held)) == min(experts + redundant, experts * devices)


@given(st.lists(st.integers(-1, 4), max_size=8).flatmap(lambda extra: st.permutations([*range(5), *extra])))
def test_the_lookup_lists_exactly_each_experts_slots(row):
    (slots,), (first,), (count,) = replica_lookup(Placement([row]), 5)
    for expert in range(5):
        assert slots[first[expert] :][: count[expert]].tolist() == [i for i, e in enumerate(row) if e == expert]


def test_a_version_1_file_opens_and_is_what_save_writes(tmp_path):
    sample = FIXTURES / "formats" / "placement-v1.json"
    placement = Placement.load(sample)
    assert placement.physical_to_logical.tolist() == [
        [9, 0, 1, 2, 3, -1, 4, 5, 6, 7, 8, 0],
        [0, 1, 2, 3, 4, 5, 5, 6, 7, 8, 9, -1],
    ]
    placement.save(tmp_path / "saved.json")
    assert (tmp_path / "saved.json").read_text() == sample.read_text()
    with load_tiny(devices=2, placement=str(sample)) as engine:
        assert engine.placement == placement


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"version": 2, "physical_to_logical": [[0]]}', "version 2"),
        ('{"logical": []}', "not a placement"),
        ('{"physical_to_logical": [[0, 1], [0]]}', "same number of slots"),
        ('{"physical_to_logical": [[0.5]]}', "table of integers"),
        ('{"physical_to_logical": [[-2]]}', "not -2"),
        ('{"physical_to_logical": [[4294967296]]}', "not 4294967296"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused(tmp_path, content, cause):
    (tmp_path / "placement.json").write_text(content)
    with pytest.raises(MoemeshError, match=cause):
        Placement.load(tmp_path / "placement.json")


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ([range(10)], "has 1 layers, but the model has 2"),
        ([range(-1, 10)] * 2, "11 slots do not divide among 2 devices"),
        ([range(10), [*range(9), 0]], r"leaves out experts \[9\] in layer 1"),
        ([range(12)] * 2, "names expert 11"),
    ],
)
def test_a_placement_that_does_not_fit_is_refused(table, cause):
    with pytest.raises(MoemeshError, match=cause):
        load_tiny(devices=2, placement=Placement(np.array(table)))
