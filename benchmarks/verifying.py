"""What a step with guesses costs at each depth, in plain steps, and so the most that a draft head could gain."""

import argparse
import statistics
import time
from typing import NamedTuple

from compare import ESSAY

import moemesh
from moemesh.defaults import DEFAULT_MODEL
from moemesh.engine.loop.depths import Depths

DEPTHS = (0, 1, 2, 3)
TOKENS = 96


class Decoding(NamedTuple):
    seconds_a_step: float
    tokens_a_step: float


def decode(engine: moemesh.Engine) -> Decoding:
    """Writes an essay, and leaves out its prompt's step."""
    stream = engine.stream([{"role": "user", "content": ESSAY}], max_tokens=TOKENS, temperature=0)
    next(stream)
    before = engine.stats()
    start = time.perf_counter()
    list(stream)
    seconds = time.perf_counter() - start
    after = engine.stats()

    steps = after.steps - before.steps
    return Decoding(seconds / steps, (after.generated_tokens - before.generated_tokens) / steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--head", help="a draft head's folder, for a model that ships none")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    plain = moemesh.load(arguments.model, devices=1)
    guessing = moemesh.load(arguments.model, devices=1, speculate="mtp", draft_model=arguments.head)
    costs: dict[int, list[float]] = {depth: [] for depth in DEPTHS}
    tokens = {}
    for _ in range(1 + arguments.rounds):  # the first compiles
        plain_seconds = decode(plain).seconds_a_step
        for depth in DEPTHS:
            Depths.forced = depth
            seconds, tokens[depth] = decode(guessing)
            costs[depth].append(seconds / plain_seconds)

    for depth in DEPTHS:
        cost = statistics.median(costs[depth][1:])
        print(
            f"depth {depth}: a step costs {cost:.2f} plain ones and gives {tokens[depth]:.2f} tokens, "
            f"so {tokens[depth] / cost:.2f}x; with every guess kept, {(1 + depth) / cost:.2f}x"
        )


if __name__ == "__main__":
    main()
