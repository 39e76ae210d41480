"""Chooses how much a step guesses: whatever is expected to give the most tokens in a second.

In an MoE a guess is not free. On a CPU it brings in experts of its own, on a GPU it is nearly free until compute binds,
and buckets make its cost a staircase. So costs are measured, and a choice that is not known to pay is a *probe*. Probes
may lose only a set share of the time. Nothing here reads a clock or draws a random number.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from moemesh.engine.requests.step_costs import ENOUGH_SAMPLES, PLAIN, Shape, StepCosts, size_class

PROBE_SHARE = 0.01  # of the time
GAIN_SHARE = 0.05  # of the time that guessing saves, which they may lose as well
MOST_CREDIT = 2.0  # plain steps, that are saved up for probes
MARGIN = 1.04  # by which a choice must be expected to beat a plain step, and a probe to be able to beat the choice
PLAIN_EVERY = 512  # steps; a few plain ones then show what guessing is worth by now
LAG = 2  # steps from a choice to the first that verifies its guesses, since the host runs ahead


class Choice(NamedTuple):
    """One amount of guessing that the next step could do."""

    guesses: int  # of all its sequences
    passes: int  # of the drafter, which is its depth; n-grams need none
    expected: float  # the guesses that will be kept
    hoped: float  # the same, if what is not well known turns out well


NO_GUESSES = Choice(0, 0, 0.0, 0.0)


class DepthPolicy:
    """The loop calls `observe` for each step, and then `choose` if any sequence could guess."""

    def __init__(self) -> None:
        self._costs: defaultdict[int, StepCosts] = defaultdict(StepCosts)  # by the size class of the batch
        self._step = 0
        self._credit = MOST_CREDIT
        self._debt = 0.0  # plain steps, which leave the credit only when guessing stops
        self._speedup = 1.0  # that is expected of the best known choice
        self._probed_passes = 0
        self._probe_ends = 0  # a drafter's probe lasts until this step, since its first step only drafts
        self._charged_until = -1  # the last step that a probe can have touched

    def observe(self, sequences: int, guesses: int, passes: int, kept: int, seconds: float | None) -> None:
        """Takes a finished step. `seconds` is None if its time says nothing of its guesses, as when it compiled."""
        self._step += 1
        if not self._step % PLAIN_EVERY:
            for each in self._costs.values():
                each.plain_steps_due = ENOUGH_SAMPLES

        costs = self._costs[size_class(sequences)]
        shape = Shape.of(sequences, guesses, passes)
        multiple = costs.add(shape, seconds, self._step) if seconds else None
        if multiple is None:
            multiple = 1.0 if shape == PLAIN else costs.at_most(shape)
        multiple = min(multiple, _worst_cost(sequences, guesses, passes))  # or one pause could end probing for long

        self._credit += PROBE_SHARE * multiple
        if guesses:
            self._credit += GAIN_SHARE * (self._speedup - 1) * multiple
        if self._step <= self._charged_until and shape != PLAIN:
            self._credit -= multiple - (1 + kept / sequences) / self._speedup
        if shape == PLAIN:
            self._credit -= self._debt
            self._debt = 0.0
        elif guesses:
            self._debt = max(self._debt - (self._speedup - 1) * multiple, 0.0)
        self._credit = min(self._credit, MOST_CREDIT)

    def observe_restart(self, sequences: int, passes: int, seconds: float) -> None:
        """Takes the time of a drafter's first step after plain ones, in which it catches up on what it has missed.

        What is spent is spent, so it does not end this probe. It puts off the next, unless guessing pays it back.
        """
        plain_seconds = self._costs[size_class(sequences)].plain_seconds
        if plain_seconds:
            self._debt += max(seconds / plain_seconds - _worst_cost(sequences, 0, passes), 0.0)

    def choose(self, sequences: int, choices: Sequence[Choice]) -> Choice:
        """Picks `NO_GUESSES` or one of the choices, which start with the least, for a batch of this size."""
        costs = self._costs[size_class(sequences)]
        if costs.plain_steps_due:
            return NO_GUESSES
        shapes = {choice: Shape.of(sequences, choice.guesses, choice.passes) for choice in choices}

        def expected_speedup(choice: Choice) -> float:
            return (1 + choice.expected / sequences) / costs.at_most(shapes[choice])

        def hoped_speedup(choice: Choice) -> float:
            return (1 + choice.hoped / sequences) / costs.at_least(shapes[choice], self._step)

        best = max(choices, key=expected_speedup, default=NO_GUESSES)
        if best is NO_GUESSES or expected_speedup(best) < MARGIN:
            best = NO_GUESSES
        self._speedup = 1.0 if best is NO_GUESSES else expected_speedup(best)

        if self._step < self._probe_ends:
            return next((choice for choice in choices if choice.passes == self._probed_passes), best)
        if self._credit <= 0 or not costs.is_ready(self._step):
            return best
        promising = [choice for choice in choices if choice != best and hoped_speedup(choice) > MARGIN * self._speedup]
        if not promising:
            return best
        probe = max(promising, key=hoped_speedup)
        if best is NO_GUESSES and probe.passes:  # a drafter that may be useless is tried where that loses least
            probe = promising[0]
        self._probed_passes = probe.passes
        self._probe_ends = self._step + (ENOUGH_SAMPLES if probe.passes else 0)
        self._charged_until = self._probe_ends + LAG
        return probe


def _worst_cost(sequences: int, guesses: int, passes: int) -> float:
    """As if each guess cost as much as a sequence does, and each pass of the drafter half a step."""
    return 1 + guesses / sequences + passes / 2
