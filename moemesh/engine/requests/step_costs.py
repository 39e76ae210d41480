"""What a step with guesses costs, as a multiple of a plain step of the same batch, learnt from the steps' times."""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

SAMPLES = 5  # each time is the median of the latest, so that a pause of the host does not count
ENOUGH_SAMPLES = 3
FRESH_STEPS = 32  # after which a batch's plain time may have changed, since contexts grow and requests come and go
STALE_STEPS = 2048  # after which a multiple is worth measuring again


def size_class(size: int) -> int:
    """Sizes within a fifth of each other count as one. No class crosses a power of two, where buckets end."""
    return math.ceil(4 * math.log2(size))


class Shape(NamedTuple):
    """What the cost of a step depends on, given its batch."""

    entries: int  # the size class of its sequences and guesses together, or 0 if it has no guesses
    passes: int  # of a drafter

    @classmethod
    def of(cls, sequences: int, guesses: int, passes: int) -> "Shape":
        return cls(size_class(sequences + guesses) if guesses else 0, passes)

    def is_within(self, other: "Shape") -> bool:
        return self.entries <= other.entries and self.passes <= other.passes


PLAIN = Shape(0, 0)


@dataclass
class _Measured:
    """The latest samples of one figure."""

    samples: deque[float] = field(default_factory=lambda: deque(maxlen=SAMPLES))
    value: float = 0.0
    step: int = 0  # of the last

    def add(self, sample: float, step: int) -> None:
        self.samples.append(sample)
        self.value = median(self.samples)
        self.step = step


class StepCosts:
    """The costs for one size class of batch. Each method takes the number of the present step.

    Times drift, so it keeps multiples, each measured against the plain time of that moment. While one shape runs on
    and on, its multiple is taken as known, and its times move the plain time instead.
    """

    def __init__(self) -> None:
        self.plain_steps_due = ENOUGH_SAMPLES  # its owner raises this to have the plain time measured again
        self._plain_seconds = _Measured()
        self._multiples: dict[Shape, _Measured] = {}
        self._last_shape = PLAIN
        self._repeats = 0  # of that shape, in a row
        self._last_step = 0

    @property
    def plain_seconds(self) -> float:
        """Of a plain step, as last measured; 0 before that."""
        return self._plain_seconds.value

    def is_ready(self, step: int) -> bool:
        """Whether it can measure a shape now."""
        return len(self._plain_seconds.samples) >= ENOUGH_SAMPLES and step - self._last_step <= FRESH_STEPS

    def add(self, shape: Shape, seconds: float, step: int) -> float | None:
        """Takes a step's time. Returns its multiple of a plain step, if that can be told."""
        if step - self._last_step > FRESH_STEPS:
            self._plain_seconds.samples.clear()
        is_ready = self.is_ready(step)
        self._repeats = self._repeats + 1 if shape == self._last_shape else 1
        self._last_shape = shape
        self._last_step = step

        if shape == PLAIN:
            self.plain_steps_due = max(self.plain_steps_due - 1, 0)
            self._plain_seconds.add(seconds, step)
            return 1.0
        known = self._multiples.get(shape)
        if is_ready and self._repeats <= SAMPLES:
            multiple = seconds / self._plain_seconds.value
            self._multiples.setdefault(shape, _Measured()).add(multiple, step)
            return multiple
        if known is None:
            self._repeats = 0
            return None
        self._plain_seconds.add(seconds / known.value, step)
        return known.value

    def at_most(self, shape: Shape) -> float:
        """A shape's multiple, or else the least of a larger one. Guesses are never taken to make a step quicker."""
        if shape in self._multiples:
            return max(self._multiples[shape].value, 1.0)
        larger = (known.value for other, known in self._multiples.items() if shape.is_within(other))
        return max(min(larger, default=math.inf), 1.0)

    def at_least(self, shape: Shape, step: int) -> float:
        """A shape's multiple if that is well known, or else the greatest of a smaller one."""
        fresh = {other: known for other, known in self._multiples.items() if step - known.step < STALE_STEPS}
        own = fresh.pop(shape, None)
        if own is not None and len(own.samples) >= ENOUGH_SAMPLES:
            return max(own.value, 1.0)
        return max([1.0, *(known.value for other, known in fresh.items() if other.is_within(shape))])
