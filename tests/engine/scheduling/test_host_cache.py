"""The host cache's books. The simulated devices assert that every entry that a query reads is the right one."""

import random
from collections import Counter

import pytest

from moemesh.engine.scheduling.sequences import Sequence
from tests.engine.scheduling.host_simulation import HostSimulation
from tests.engine.scheduling.simulation import PAGE_SIZE, Batchable, BatchableGuessing, Guessing
from tests.engine.scheduling.test_scheduler import assert_all_ended_rightly, disturb, random_sequence, random_sizes

KINDS = {
    "full": {},
    "window": {"window": 6, "window_pages": 8},
    "recurrent": {"saved_states": 2},
    "both": {"window": 6, "window_pages": 8, "saved_states": 2},
}
PROMPT = list(range(1000, 1021))
each_kind = pytest.mark.parametrize("kind", KINDS)


def run_random_traffic(seed, is_recurrent, has_window):
    rng = random.Random(seed)
    sizes = random_sizes(rng, is_recurrent, has_window) | {"pages": rng.choice([6, 9, 14])}
    simulation = HostSimulation(
        host_entries=rng.choice([1, 5, 16, 99, 99]),
        batch=rng.choice([1, 2, 5]),
        backlog=rng.choice([1, 4, 99]),
        spare=rng.choice([0, 2, 99]),
        fetches=rng.choice([1, 3, 99]),
        groups=rng.choice([None, list(range(sizes["rows"]))]),
        **sizes,
    )
    scheduler = simulation.scheduler
    kinds = [Batchable, Batchable, Guessing, BatchableGuessing]
    if seed % 2:
        simulation.set_depth(2)
    if seed % 3 == 0:
        simulation.ends_reply = lambda sequence: sequence.tokens[-1] % 13 == 0
    priorities = rng.choice([[0], [0, 0, 1, 20]])
    prompt_lengths = {}
    cancelled = set()
    for clock in range(3000):
        if clock < 100:
            while rng.random() < 0.17:
                sequence = random_sequence(rng, list(prompt_lengths), min(sizes["pages"], 10) * PAGE_SIZE, kinds)
                sequence.priority = rng.choice(priorities)
                prompt_lengths[sequence] = len(sequence.tokens)
                scheduler.add(sequence)
            if rng.random() < 0.5:
                cancelled.add(disturb(rng, scheduler))
        elif not scheduler.sequences:
            break
        simulation.copies_per_step = rng.choice([0, 1, 1, 99])
        simulation.step()

    assert_all_ended_rightly(scheduler, simulation, prompt_lengths, cancelled, has_window=has_window)
    assert scheduler.host_cached_tokens <= scheduler.cached_tokens
    return simulation.counts + Counter(from_host=scheduler.host_cached_tokens, preemptions=scheduler.preemptions)


@pytest.mark.parametrize("has_window", [False, True])
@pytest.mark.parametrize("is_recurrent", [False, True])
@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 130), marks=pytest.mark.matrix("pool"))])
def test_every_request_gets_the_tokens_that_it_would_get_alone(seeds, is_recurrent, has_window):
    counts = Counter()
    for seed in seeds:
        try:
            counts += run_random_traffic(seed, is_recurrent, has_window)
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert counts["from_host"] > 100 and counts["preemptions"] > 10


def simulate(kind="full", **sizes):
    return HostSimulation(**{"pages": 12, "request_slots": 3, "step_tokens": 16} | KINDS[kind] | sizes)


def evict_everything(simulation, first_token=2000):
    """With one long prompt for each row."""
    scheduler = simulation.scheduler
    length = scheduler.rows[0].pages.count * PAGE_SIZE - 1
    starts = range(first_token, first_token + len(scheduler.rows))
    simulation.run(*[range(start, start + length) for start in starts])


def on_host_only(kind="full", **sizes):
    simulation = simulate(kind, **sizes)
    simulation.run(PROMPT)
    evict_everything(simulation)
    return simulation


def add(simulation, prompt, new=1, **fields):
    sequence = Batchable(list(prompt), len(prompt) + new)
    for name, value in fields.items():
        setattr(sequence, name, value)
    simulation.scheduler.add(sequence)
    return sequence


def steps(simulation, count):
    for _ in range(count):
        simulation.step()


@each_kind
def test_a_prefix_resumes_from_the_host_where_it_would_on_the_device(kind):
    cached = []
    for evicts in (False, True):
        simulation = simulate(kind)
        (first,) = simulation.run(PROMPT, new=6)
        for number, prompt in enumerate([[*first.tokens, 7, 7], [*PROMPT, 9]]):
            if evicts:
                evict_everything(simulation, 2000 + 100 * number)
            cached += [simulation.run(prompt)[0].cached_tokens]
        assert simulation.scheduler.host_cached_tokens == (sum(cached[2:]) if evicts else 0)
    assert cached[:2] == cached[2:] == [27 if "saved_states" in KINDS[kind] else 24, 20]


def test_a_state_or_a_window_comes_back_to_pages_that_stayed():
    for kind in ("window", "recurrent"):
        simulation = simulate(kind, pages=60, request_slots=1)
        simulation.run(PROMPT)
        for start in range(2000, 2400, 100):
            simulation.run(range(start, start + 21))
        assert simulation.run(PROMPT)[0].cached_tokens == simulation.scheduler.host_cached_tokens == 20
        assert not simulation.scheduler.cached_host_pages


@pytest.mark.parametrize(("groups", "row"), [([0, 0], 1), ([0, 1], 0)])
def test_a_prefix_comes_back_in_any_row_of_the_hosts_that_have_it(groups, row):
    simulation = on_host_only(rows=2, groups=groups, pages=40)
    neighbours = [add(simulation, [5], new=30), add(simulation, [6], new=30), add(simulation, [7], new=30)]
    steps(simulation, 2)
    simulation.scheduler.remove(neighbours[1])
    if row == 0:  # one neighbour would outweigh so short a prefix
        simulation.scheduler.remove(neighbours[0])
        simulation.scheduler.remove(neighbours[2])
    reader = add(simulation, PROMPT, new=20)
    steps(simulation, 5)
    assert reader.cached_tokens == 20 and reader in simulation.scheduler.rows[row].running


@each_kind
def test_entries_are_held_while_they_come_back_though_the_host_fills_and_a_second_reader_leaves(kind):
    simulation = simulate(kind, host_entries=24, fetches=1, pages=16)
    simulation.run(PROMPT)
    evict_everything(simulation)
    simulation.copies_per_step = 0
    reader, second, third = (add(simulation, PROMPT) for _ in range(3))
    steps(simulation, 2)
    simulation.scheduler.remove(second)
    for start in range(3000, 3800, 100):
        other = add(simulation, range(start, start + 24))
        steps(simulation, 6)
        assert other.is_finished and not reader.has_started
    assert simulation.scheduler.cached_host_pages == 24

    simulation.copies_per_step = 99
    steps(simulation, 20)
    assert reader.cached_tokens == third.cached_tokens == simulation.scheduler.host_cached_tokens == 20


def test_a_reader_takes_over_from_one_that_leaves():
    simulation = on_host_only()
    simulation.copies_per_step = 0
    first, second = add(simulation, PROMPT), add(simulation, PROMPT)
    steps(simulation, 2)
    simulation.scheduler.remove(first)
    simulation.copies_per_step = 99
    steps(simulation, 5)
    assert second.cached_tokens == 20


@each_kind
@pytest.mark.parametrize("moment", ["on the host", "being saved", "being fetched", "still running"])
def test_nothing_comes_back_after_a_flush(kind, moment):
    simulation = simulate(kind)
    if moment == "still running":
        add(simulation, PROMPT, new=5)
        steps(simulation, 3)
        simulation.scheduler.flush_prefixes()
        steps(simulation, 9)
    else:
        simulation.run(PROMPT)
    simulation.copies_per_step = 0 if moment == "being saved" else 99
    evict_everything(simulation)

    simulation.copies_per_step = 0
    reader = add(simulation, PROMPT)
    if moment == "being fetched":
        simulation.step()
        assert simulation.counts["FetchFromHost"]
    if moment != "still running":
        simulation.scheduler.flush_prefixes()
    simulation.copies_per_step = 99
    steps(simulation, 6)
    assert reader.is_finished and reader.cached_tokens == 0


def test_another_namespace_finds_nothing():
    simulation = on_host_only()
    readers = [add(simulation, PROMPT, cache_namespace=namespace) for namespace in ("salt", None, ())]
    steps(simulation, 20)
    assert [reader.cached_tokens for reader in readers] == [0, 0, 20]


def test_those_that_go_ahead_take_neither_the_room_nor_the_turn_of_one_that_waits():
    simulation = on_host_only(pages=40, request_slots=2, step_tokens=4)
    simulation.copies_per_step = 0
    reader = add(simulation, [*PROMPT, *range(9)])
    long, last = add(simulation, range(3000, 3100)), add(simulation, [5])
    steps(simulation, 3)
    assert long.has_started and not reader.has_started

    simulation.copies_per_step = 99
    steps(simulation, 5)
    assert reader.is_finished and reader.cached_tokens == 20
    assert long.computed_tokens < 40 and not last.has_started


@pytest.mark.parametrize(("priority", "preemptions"), [(0, 0), (-1, 1)])
def test_a_running_sequence_takes_pages_from_a_restore_unless_that_is_more_urgent(priority, preemptions):
    simulation = on_host_only()
    running = add(simulation, [5], new=40)
    simulation.step()
    simulation.copies_per_step = 0
    reader = add(simulation, PROMPT, priority=priority)
    steps(simulation, 30)
    assert simulation.scheduler.preemptions == preemptions

    simulation.copies_per_step = 99
    steps(simulation, 40)
    assert running.is_finished and reader.cached_tokens == 20


@pytest.mark.parametrize("other_kind", [Batchable, Sequence])
def test_those_that_go_ahead_cannot_keep_a_restore_from_ending_or_its_sequence_from_running(other_kind):
    simulation = simulate(pages=24, request_slots=8, batch=1, fetches=2)
    scheduler = simulation.scheduler
    prompt = range(5000, 5049)
    simulation.run(prompt)
    evict_everything(simulation)
    simulation.copies_per_step = 1
    for step in range(120):
        while len(scheduler.waiting) < 4:
            scheduler.add(other_kind([step] * 3, 20 + step % 7))
        if step == 10:
            reader = add(simulation, prompt, new=10)
        simulation.step()
    assert reader.is_finished and reader.cached_tokens == 48


def test_a_prompt_that_takes_back_its_turn_holds_up_no_decode():
    simulation = on_host_only(pages=40, step_tokens=4)
    simulation.set_depth(0)  # so that the host guesses nothing
    simulation.copies_per_step = 0
    reader = add(simulation, [*PROMPT, *range(30)])
    unbatched = Sequence([5], 40)
    simulation.scheduler.add(unbatched)
    steps(simulation, 3)
    simulation.copies_per_step = 99
    before = len(unbatched.tokens)
    steps(simulation, 15)
    assert reader.is_finished and len(unbatched.tokens) == before + 15


@each_kind
def test_a_preempted_sequence_comes_back_from_the_host(kind):
    simulation = simulate(kind, request_slots=1)
    sequence = add(simulation, PROMPT, new=20)
    steps(simulation, 12)
    add(simulation, range(2000, 2046), priority=-20)
    while simulation.scheduler.preemptions == 0 or sequence not in simulation.scheduler.running:
        length = len(sequence.tokens)
        simulation.step()
    assert simulation.counts["WriteFetched"] and sequence.computed_tokens == length > 16 + PAGE_SIZE
    assert simulation.scheduler.host_cached_tokens == simulation.scheduler.cached_tokens == 0


def test_a_long_prompt_saves_what_it_evicts_step_by_step_and_loses_none():
    simulation = simulate(pages=100, host_entries=200, backlog=2, spare=2, step_tokens=8)
    simulation.run(range(399))
    simulation.run(range(1000, 1399))
    assert simulation.run(range(399))[0].cached_tokens == 396


def test_pages_that_are_evicted_one_by_one_share_launches():
    simulation = simulate(pages=40, batch=8)
    simulation.run(range(159))
    simulation.run([500], new=124)
    assert simulation.scheduler.cached_host_pages == 32 and simulation.counts["SaveToHost"] == 4


def test_when_copies_fall_behind_new_sequences_wait_and_running_ones_do_not():
    simulation = simulate(pages=30, backlog=1, spare=1, batch=1)
    simulation.run(range(119))
    simulation.copies_per_step = 0
    running = add(simulation, [500], new=40)
    steps(simulation, 10)
    late = add(simulation, [600])
    steps(simulation, 32)
    assert running.is_finished and not late.has_started and simulation.scheduler.cached_host_pages == 2

    simulation.copies_per_step = 99
    steps(simulation, 3)
    assert late.is_finished
