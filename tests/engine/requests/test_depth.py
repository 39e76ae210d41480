"""The depth policy, against simulated steps whose costs and acceptance are known."""

import random
from collections import Counter, deque

import pytest

from moemesh.engine.requests.depth import DepthPolicy
from moemesh.engine.requests.guess_choices import DrafterOdds, Offers
from moemesh.engine.requests.speculation import CopyOdds, Drafter

ROOM = 512  # entries in a step
BUCKETS = (8, 16, 64, 128, 256, 512)
# The seconds of a step, from its entries and the drafter's passes.
COSTS = {
    "cpu": lambda entries, passes: entries**0.58 + 0.1 * passes,  # a second token costs half a step
    "gpu": lambda entries, passes: max(1, min(size for size in BUCKETS if size >= entries) / 96) + 0.04 * passes,
    "compute": lambda entries, passes: entries + 0.3 * passes,
    "slow drafter": lambda entries, passes: 1 + 0.001 * entries + 0.7 * passes,
}


class Steps:
    """Times that drift and jitter, with a rare long pause. One step in twenty cannot be timed, as if it prefilled."""

    def __init__(self, cost, seed):
        self.random = random.Random(seed)
        self.policy = DepthPolicy()
        self.seconds = 0.0
        self.plain_seconds = 0.0  # that plain steps would have taken for the same tokens
        self._cost = COSTS[cost]
        self.drift = 1.0

    def run(self, batch, guesses, passes, kept):
        self.drift *= self.random.lognormvariate(0.0003, 0.005)
        cost = self._cost(batch + guesses, passes)
        self.seconds += cost
        self.plain_seconds += self._cost(batch, 0) * (1 + kept / batch)
        seen = cost * self.drift * self.random.lognormvariate(0, 0.05) * (8 if self.random.random() < 0.01 else 1)
        self.policy.observe(batch, guesses, passes, kept, None if self.random.random() < 0.05 else seen)

    @property
    def speedup(self):
        return self.plain_seconds / self.seconds


def draft(cost, phases, most=3, seed=0, catching_up=0):
    """Each phase has its steps, batch and acceptance. As in the engine, a choice is drafted two steps later."""
    steps = Steps(cost, seed)
    odds = DrafterOdds()
    chosen = deque([0, 0])
    drafted = 0
    for count, batch, acceptance in phases:
        for _ in range(count):
            passes = chosen.popleft()
            depth = min(drafted, passes, ROOM // batch - 1)
            kept = [next((i for i in range(depth) if steps.random.random() >= acceptance), depth) for _ in range(batch)]
            if passes == drafted:
                steps.run(batch, batch * depth, passes, sum(kept))
            else:
                seconds = COSTS[cost](batch * (1 + depth), passes) + (0 if drafted else catching_up)
                if not drafted:
                    steps.policy.observe_restart(batch, passes, seconds * steps.drift)
                steps.seconds += seconds
                steps.plain_seconds += COSTS[cost](batch, 0) * (1 + sum(kept) / batch)
                steps.policy.observe(batch, batch * depth, passes, sum(kept), None)
            drafted = passes
            odds.record(Counter((depth, each) for each in kept))
            chosen.append(steps.policy.choose(batch, odds.choices({most: batch}, ROOM - batch)).passes)
    return steps.speedup


def best_fixed_depth(cost, batch, acceptance, most):
    def speedup(depth):
        tokens = sum(acceptance**place for place in range(depth + 1))
        return tokens * COSTS[cost](batch, 0) / COSTS[cost](batch * (1 + depth), depth)

    return max(speedup(depth) for depth in range(min(most, ROOM // batch - 1) + 1))


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("batch", [1, 6, pytest.param(64, marks=pytest.mark.matrix)])
def test_a_drafter_loses_under_3_percent_and_gains_most_of_what_it_can(cost, batch):
    for seed, acceptance in enumerate([0, 0.3, 0.55, 0.8, 0.95]):
        speedup = draft(cost, [(800, batch, acceptance)], most=5, seed=seed)
        assert speedup > 0.97, acceptance
        assert speedup > 0.87 * best_fixed_depth(cost, batch, acceptance, most=5), acceptance


@pytest.mark.parametrize("cost", ["cpu", "gpu"])
def test_the_depth_follows_the_acceptance_and_the_batch(cost):
    phases = [(800, 2, 0.05), (800, 2, 0.9), (300, 128, 0.4), (800, 1, 0.9), (800, 1, 0.0)]
    assert draft(cost, phases[:2]) > 1 + 0.3 * (best_fixed_depth(cost, 2, 0.9, most=3) - 1)
    assert draft(cost, phases) > 1
    restless = [(25, batch, 0.1) for batch in random.Random(0).choices(range(1, 40), k=60)]
    assert draft(cost, restless) > 0.97


def test_a_draft_models_catching_up_counts_against_its_probes_but_does_not_end_one():
    assert draft("gpu", [(3000, 1, 0.0)], catching_up=15) > 0.97
    assert draft("gpu", [(300, 1, 0.8)], catching_up=15) > 2


def test_steps_that_cannot_be_timed_still_bound_the_probes():
    policy = DepthPolicy()
    odds = DrafterOdds()
    passes = 0
    guessing_steps = 0
    for step in range(2000):
        policy.observe(1, passes, passes, 0, None if passes else 1.0 + step % 2 / 100)
        odds.record({(passes, 0): 1})
        passes = policy.choose(1, odds.choices({3: 1}, ROOM)).passes
        guessing_steps += bool(passes)
    assert 0 < guessing_steps < 30


def copying_text(generator, length, mean_copy, mean_gap):
    """A prompt, and a reply that copies spans of it between runs of new tokens."""
    prompt = [generator.randrange(10**6) for _ in range(400)]
    reply = []
    while len(reply) < length:
        start = generator.randrange(200)
        reply += prompt[start : start + 3 + int(generator.expovariate(1 / mean_copy))]
        reply += [generator.randrange(10**6) for _ in range(1 + int(generator.expovariate(1 / mean_gap)))]
    return prompt, reply[:length]


def copy(steps, odds, prompt, reply, *, takes_all=False):
    """One request by n-grams, alone in its batch."""
    tokens = list(prompt)
    drafter = Drafter(tokens, 15, odds)
    drafts = []
    while (done := len(tokens) - len(prompt)) < len(reply) - 16:
        kept = next((i for i, guess in enumerate(drafts) if guess != reply[done + i]), len(drafts))
        steps.run(1, len(drafts), 0, kept)
        for token in reply[done : done + kept + 1]:
            tokens.append(token)
            drafts = drafter.propose()
        if drafts and not takes_all:
            offers = Offers([drafter.chances(len(drafts))], forfeit=0)
            (count,) = offers.shares(steps.policy.choose(1, offers.choices(1, ROOM)))
            drafts = drafts[:count]


def copying_speedup(cost, texts, **settings):
    steps = Steps(cost, seed=0)
    odds = CopyOdds()
    for prompt, reply in texts:
        copy(steps, odds, prompt, reply, **settings)
    return steps.speedup


@pytest.mark.parametrize("cost", ["cpu", "gpu", "compute"])
def test_ngrams_lose_under_3_percent_on_short_copies_and_keep_their_gain_on_long_ones(cost):
    generator = random.Random(0)
    prose = [copying_text(generator, 200, mean_copy=1.5, mean_gap=5) for _ in range(8)]
    edits = [copying_text(generator, 200, mean_copy=60, mean_gap=1) for _ in range(8)]
    assert copying_speedup(cost, prose) > 0.97
    assert cost != "compute" or copying_speedup(cost, prose, takes_all=True) < 0.9
    for texts in edits, [text for pair in zip(prose, edits, strict=True) for text in pair]:
        assert copying_speedup(cost, texts) > max(0.97, 0.96 * copying_speedup(cost, texts, takes_all=True))


def test_a_step_takes_the_likeliest_guesses_of_those_worth_sitting_out_for():
    offers = Offers([[0.5, 0.3, 0.1], [0.9, 0.8, 0.7, 0.2], [0.95, 0.6]], forfeit=1)
    choices = offers.choices(sequences=4, room=5)
    assert [(choice.guesses, offers.shares(choice)) for choice in choices] == [(4, [0, 3, 1]), (5, [0, 3, 2])]
    assert choices[1].expected == pytest.approx(0.9 + 0.8 + 0.7 + 0.95 + 0.6 - 2)
