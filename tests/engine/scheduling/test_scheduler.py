import random
from collections import Counter
from unittest.mock import patch

import pytest

from moemesh.engine.cache.window_pool import pages_behind
from moemesh.engine.scheduling.scheduler import Scheduler
from moemesh.engine.scheduling.sequences import Sequence
from tests.engine.scheduling.simulation import (
    PAGE_SIZE,
    Batchable,
    BatchableGuessing,
    Guessing,
    Simulation,
    as_chunks,
    next_token,
)


def random_sizes(rng, is_recurrent, has_window):
    """Pools that are mostly tight, down to the least that holds one sequence."""
    sizes = {
        "rows": rng.choice([1, 1, 2, 3]),
        "pages": rng.choice([6, 6, 12, 40]),
        "request_slots": rng.randint(1, 4),
        "step_tokens": rng.choice([4, 5, 7, 9, 24]),
        "saved_states": rng.randint(1, 2) if is_recurrent else 0,
    }
    if has_window:
        sizes["window"] = rng.choice([1, 2, 4, 5, 6, 9, 13])
        sizes["window_pages"] = pages_behind(sizes["window"], PAGE_SIZE) + rng.choice([1, 2, 4, 8, 20])
    return sizes


def random_sequence(rng, earlier, longest, kinds=(Sequence, Batchable, Batchable)):
    """It begins like others, or goes on from all or part of an earlier one and its reply."""
    prompt = [0] * rng.randint(0, 10)
    if earlier and rng.random() < 0.6:
        tokens = rng.choice(earlier).tokens
        prompt = tokens[: len(tokens) - rng.choice([0, 0, 1, 3, 6])]
    prompt += rng.choices([0, 1], k=rng.choice([1, 1, 2, 14]))
    prompt = prompt[:longest]

    kind = rng.choice(kinds)
    sequence = kind(prompt, min(len(prompt) + rng.randint(0, 14), longest))
    sequence.runs_ahead = kind.can_join_decode_batch is True or rng.random() < 0.75
    sequence.cache_namespace = rng.choice([0, 0, 0, 0, 1, None])
    return sequence


def assert_all_ended_rightly(scheduler, simulation, prompt_lengths, cancelled, *, has_window):
    """Every page is free again, and each reply is whole and has the right tokens."""
    assert not scheduler.sequences
    for row in scheduler.rows:
        assert row.pages.available == row.pages.count
        assert not has_window or row.windows.available == row.windows.count
    for sequence, prompt_length in prompt_lengths.items():
        tokens = sequence.tokens
        assert sequence in cancelled or len(tokens) == sequence.max_length or simulation.ends_reply(sequence)
        for position in range(prompt_length, len(tokens)):
            assert tokens[position] == next_token(sequence.cache_namespace, tokens[:position])


def disturb(rng, scheduler):
    """Now and then, does what callers do between steps. Returns any sequence that it cancelled."""
    chance = rng.random()
    if chance < 0.01:
        scheduler.flush_prefixes()
    elif chance < 0.03 and scheduler.running:
        scheduler.preempt(rng.choice(scheduler.running))
    elif chance < 0.08 and scheduler.sequences:
        cancelled = rng.choice(scheduler.sequences)
        scheduler.remove(cancelled)
        return cancelled
    return None


def assert_nobody_was_overtaken(waiting, arrivals):
    """Of those that waited before a step, none that began is less urgent, or as urgent and later, than one left."""
    ranks = {each: (each.priority, arrivals.index(each)) for each in waiting}
    began = [rank for each, rank in ranks.items() if each.has_started]
    left = [rank for each, rank in ranks.items() if not each.has_started]
    assert not began or not left or max(began) < min(left)


def run_random_traffic(seed, is_recurrent, has_window, priorities=(0,), has_drafter=False):
    """Returns counts of what happened."""
    rng = random.Random(seed)
    sizes = random_sizes(rng, is_recurrent, has_window)
    simulation = Simulation(**sizes)
    scheduler = simulation.scheduler
    kinds = (Sequence, Batchable, Batchable)
    if has_drafter:
        kinds = (Guessing, Batchable, BatchableGuessing, BatchableGuessing)
        simulation.set_depth(3)
        simulation.ends_reply = lambda sequence: sequence.tokens[-1] % 13 == 0
        for row in scheduler.rows:
            row.runs.entries = rng.choice([sizes["request_slots"], 6, 24])
    prompt_lengths = {}
    cancelled = set()
    for clock in range(2000):
        if clock < 60:
            while rng.random() < 0.2:
                sequence = random_sequence(rng, list(prompt_lengths), min(sizes["pages"], 12) * PAGE_SIZE, kinds)
                prompt_lengths[sequence] = len(sequence.tokens)
                sequence.priority = priorities[hash((seed, len(prompt_lengths))) % len(priorities)]
                scheduler.add(sequence)
            cancelled.add(disturb(rng, scheduler))
        elif not scheduler.sequences:
            break
        if has_drafter and rng.random() < 0.2:
            simulation.set_depth(rng.choice([0, 1, 3, 6]))
        unstarted = [sequence for sequence in scheduler.waiting if not sequence.has_started]
        simulation.step()
        assert_nobody_was_overtaken(unstarted, arrivals=list(prompt_lengths))

    assert_all_ended_rightly(scheduler, simulation, prompt_lengths, cancelled, has_window=has_window)

    hits = [sequence.cached_tokens for sequence in prompt_lengths if sequence.cached_tokens]
    hits_inside_a_page = sum(hit % PAGE_SIZE > 0 for hit in hits)
    return simulation.counts + Counter(
        preemptions=scheduler.preemptions, hits=len(hits), hits_inside_a_page=hits_inside_a_page
    )


@pytest.mark.parametrize("has_window", [False, True])
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_every_request_gets_the_tokens_that_it_would_get_alone(is_recurrent, has_window):
    counts = Counter()
    for seed in range(200):
        try:
            counts += run_random_traffic(seed, is_recurrent, has_window)
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert counts["preemptions"] > 100 and counts["hits"] > 200 and counts["kept"] > 100
    assert not is_recurrent or counts["hits_inside_a_page"] > 5


@pytest.mark.parametrize("has_window", [False, True])
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_so_it_does_with_a_drafter_whose_outcome_the_host_learns_a_step_late(is_recurrent, has_window):
    counts = Counter()
    for seed in range(100):
        try:
            counts += run_random_traffic(seed, is_recurrent, has_window, has_drafter=True)
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert min(counts[name] for name in ("kept", "rejected", "unsure_runs")) > 200
    assert min(counts[name] for name in ("preemptions", "hits", "stops_inside_a_run")) > 20


def test_priorities_change_the_order_and_lose_nothing():
    with_priorities = Counter()
    without = Counter()
    for seed in range(50):
        kind = {"is_recurrent": seed % 2 == 1, "has_window": seed % 4 >= 2}
        with_priorities += run_random_traffic(seed, **kind, priorities=(-30, 0, 0, 1, 12, 40))
        without += run_random_traffic(seed, **kind, priorities=(7,))
    assert with_priorities["preemptions"] > 1.5 * without["preemptions"]


def prioritised(scheduler, *priorities, length=4):
    """Adds a sequence of each priority. No two share a prefix."""
    sequences = []
    for priority in priorities:
        sequence = Batchable([len(scheduler.sequences)] * length, 99)
        sequence.priority = priority
        scheduler.add(sequence)
        sequences.append(sequence)
    return sequences


def test_when_pages_run_out_the_newest_of_the_least_urgent_gives_up_its_own():
    simulation = Simulation(pages=12, request_slots=4, step_tokens=16)
    scheduler = simulation.scheduler
    older, newer = prioritised(scheduler, 5, 5)
    simulation.step()
    prioritised(scheduler, 0, 1)
    with patch.object(scheduler, "preempt", wraps=scheduler.preempt) as preempt:
        while scheduler.preemptions < 2:
            simulation.step()
    assert [call.args[0] for call in preempt.call_args_list] == [newer, older]
    assert list(scheduler.waiting) == [older, newer]


@pytest.mark.parametrize(("priority", "displaces"), [(10, False), (9, True)])
def test_an_arrival_displaces_only_what_is_over_ten_less_urgent(priority, displaces):
    simulation = Simulation(rows=2, pages=99, request_slots=2, step_tokens=16)
    scheduler = simulation.scheduler
    *_, least_urgent = prioritised(scheduler, 0, 19, 19, 20)
    simulation.step()
    (arrival,) = prioritised(scheduler, priority)
    for _ in range(5):
        simulation.step()
        assert list(scheduler.waiting) == [least_urgent if displaces else arrival]
    assert scheduler.preemptions == displaces


@pytest.mark.parametrize(("length", "displaced"), [(4, 0), (20, 1), (40, 2), (56, 0)])
def test_no_more_are_displaced_than_it_takes_and_none_in_vain(length, displaced):
    simulation = Simulation(pages=16, request_slots=4, step_tokens=64)
    scheduler = simulation.scheduler
    prioritised(scheduler, 0, 50, 50, length=9)
    simulation.step()
    (arrival,) = prioritised(scheduler, 0, length=length)
    simulation.step()
    assert (scheduler.preemptions, arrival.has_started) == (displaced, length < 56)


@pytest.mark.parametrize("has_started", [False, True])
@pytest.mark.parametrize("is_hastened", [False, True])
def test_urgent_traffic_starves_a_lax_sequence_unless_that_is_hastened(has_started, is_hastened):
    simulation = Simulation(pages=99, request_slots=2, step_tokens=16)
    scheduler = simulation.scheduler
    lax = prioritised(scheduler, 50, 50, 60)
    if has_started:
        simulation.step()
    for clock in range(400):
        while len(scheduler.waiting) < 6:
            (urgent,) = prioritised(scheduler, -(clock // 100))
            urgent.max_length = 8
        if is_hastened and clock > 5:
            scheduler.hasten(set(lax))
        simulation.step()
    assert [sequence.is_finished for sequence in lax] == [is_hastened] * 3


def test_a_request_goes_to_the_row_that_holds_its_prefix_unless_that_is_crowded():
    scheduler = Scheduler(rows=2, pages=500, page_size=4, request_slots=9, step_tokens=999)
    for sequence in [Sequence([1] * 9, 999), *(Sequence([2] * 200 + [n], 999) for n in range(6))]:
        scheduler.add(sequence)
    other_row, its_row = ([chunk.start for chunk in batch.chunks] for batch in scheduler.schedule())
    assert (other_row, its_row) == ([0, 0], [0, 200, 200, 200, 200])


def test_another_namespaces_prefix_does_not_draw_a_request_to_its_row():
    scheduler = Scheduler(rows=2, pages=500, page_size=4, request_slots=9, step_tokens=999)
    for salt in "a", "b", "a":
        sequence = Sequence([2] * 201, 999)
        sequence.cache_namespace = salt
        scheduler.add(sequence)
    rows = [[(chunk.sequence.cache_namespace, chunk.start) for chunk in batch.chunks] for batch in scheduler.schedule()]
    assert rows == [[("a", 0), ("a", 200)], [("b", 0)]]


def test_a_long_prefill_does_not_hold_up_decodes():
    scheduler = Scheduler(rows=1, pages=100, page_size=4, request_slots=4, step_tokens=8)
    short = Batchable([0], 50)
    long = Batchable([0] * 100, 101)
    scheduler.add(short)
    scheduler.add(long)
    for _ in range(5):
        (chunks,) = map(as_chunks, scheduler.schedule())
        assert [(chunk.sequence, chunk.stop - chunk.start) for chunk in chunks] == [(short, 1), (long, 7)]
        short.append_token(0)


def test_sequences_are_spread_over_the_rows():
    scheduler = Scheduler(rows=3, pages=100, page_size=4, request_slots=4, step_tokens=8)
    for _ in range(6):
        scheduler.add(Sequence([0], 2))
    assert [batch.token_count for batch in scheduler.schedule()] == [2, 2, 2]


def test_a_sequence_that_may_not_start_keeps_its_place_and_holds_up_nobody():
    scheduler = Scheduler(rows=1, pages=100, page_size=4, request_slots=4, step_tokens=8)
    barred, held, free = (Sequence([token] * 2, 9) for token in range(3))
    held.is_held = True
    for sequence in (barred, held, free):
        scheduler.add(sequence)
    (batch,) = scheduler.schedule(lambda sequence: sequence is not barred)
    assert (batch.sequences, list(scheduler.waiting)) == ([free], [barred, held])
    assert scheduler.prompt_tokens == 2  # or a long queue would lower the share of cached tokens
