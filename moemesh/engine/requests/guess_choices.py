"""The amounts of guessing among which `DepthPolicy` chooses, and how many of their guesses would be kept."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from operator import mul

from moemesh.engine.argument_checks import MAX_DRAFT_TOKENS
from moemesh.engine.requests.depth import Choice

_DEPTHS = (1, 2, 3, 5, 7, 11, 15, 23, 31, 47)  # with its real token, a run of one of these fills a bucket or half
_ENTRIES = (2, 4, 8, 16, *(size << power for power in range(3, 15) for size in (3, 4)))  # of a step with n-grams
_DECAY = 0.98  # of what is known of a place in a run, for each step that tries it. The first decays in any step
_IDLE_DECAY = 0.995
_DOUBT = 2  # the trials that a place's own rate must outweigh


class DrafterOdds:
    """How often a drafter's guess at each place in a run has been kept, once those before it were."""

    def __init__(self) -> None:
        self._tried = [0.0]
        self._kept = [0.0]

    def record(self, runs: Mapping[tuple[int, int], int]) -> None:
        """Takes a step, even a plain one: how many runs it had of each number of guesses, and of guesses kept."""
        reached = max((min(kept + 1, guesses) for guesses, kept in runs), default=0)
        for counts in self._tried, self._kept:
            counts += [0.0] * (reached - len(counts))
            for place in range(len(counts)):
                counts[place] *= _DECAY if place < max(reached, 1) else _IDLE_DECAY

        for (guesses, kept), count in runs.items():
            for place in range(min(kept + 1, guesses)):
                self._tried[place] += count
                self._kept[place] += count * (place < kept)

    def choices(self, limits: Mapping[int, int], room: int) -> list[Choice]:
        """A choice for each depth that fits `room` guesses. `limits` counts the sequences by their most guesses."""
        most = max(limits, default=0)
        expected = self._kept_by_depth(most, is_hopeful=False)
        hoped = self._kept_by_depth(most, is_hopeful=True)

        def total(by_depth: Sequence[float], depth: int) -> float:
            return sum(count * by_depth[min(limit, depth)] for limit, count in limits.items())

        choices = []
        for depth in [*(depth for depth in _DEPTHS if depth < most), most]:
            guesses = int(total(range(MAX_DRAFT_TOKENS + 1), depth))
            if 0 < guesses <= room:
                choices.append(Choice(guesses, depth, total(expected, depth), total(hoped, depth)))
        return choices

    def _kept_by_depth(self, most: int, *, is_hopeful: bool) -> list[float]:
        """The guesses that a run of each depth from 0 keeps. A place that is little known is like the one before."""
        rates = []
        rate = float(is_hopeful)
        for place in range(most):
            if place < len(self._tried):
                rate = (self._kept[place] + _DOUBT * rate) / (self._tried[place] + _DOUBT)
            rates.append(rate)
        return list(accumulate(accumulate(rates, mul), initial=0.0))


class Offers:
    """The guesses that sequences have found by n-grams, of which a step takes the likeliest.

    Args:
        chances: for each sequence, the chance that each of its guesses is kept.
        forfeit: the tokens that a sequence loses by guessing at all.
    """

    def __init__(self, chances: Iterable[Sequence[float]], forfeit: int) -> None:
        self._chances = [own if sum(own) > forfeit else () for own in chances]
        self._forfeit = forfeit
        guesses = [
            (-chance, index, place) for index, own in enumerate(self._chances) for place, chance in enumerate(own)
        ]
        self._likeliest_first = sorted(guesses)

    def choices(self, sequences: int, room: int) -> list[Choice]:
        """A choice for all the guesses that fit `room`, and for each round number of entries below that."""
        gains = [-chance - (0 if place else self._forfeit) for chance, _, place in self._likeliest_first[:room]]
        kept = list(accumulate(gains, initial=0.0))
        most = len(gains)
        counts = [entries - sequences for entries in _ENTRIES if sequences < entries < sequences + most]
        return [Choice(count, 0, kept[count], kept[count]) for count in [*counts, most] if kept[count] > 0]

    def shares(self, choice: Choice) -> list[int]:
        """How many of a choice's guesses are each sequence's."""
        counts = [0] * len(self._chances)
        for _, index, _ in self._likeliest_first[: choice.guesses]:
            counts[index] += 1
        return counts
