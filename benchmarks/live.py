"""What changes to a running model cost: the gaps between tokens during a rebalance, an update, and planning."""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from compare import english_tokens

import moemesh
from moemesh.defaults import DEFAULT_MODEL
from moemesh.sharding import plan_placement


def seconds[**P, T](function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> tuple[T, float]:
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def gaps_during_a_rebalance(engine: moemesh.Engine, prompt: list[int]) -> str:
    stream = engine.stream(prompt, max_tokens=1000, ignore_eos=True)
    times = []
    for _ in zip(range(30), stream, strict=False):
        times.append(time.perf_counter())
    usual = statistics.median(np.diff(times))
    times = times[-1:]
    with ThreadPoolExecutor() as pool:
        rebalance = pool.submit(engine.rebalance)
        while not rebalance.done():
            next(stream)
            times.append(time.perf_counter())
    stream.close()
    moved = rebalance.result().moved_slots
    longest = np.diff(times).max()
    return f"{moved} slots moved; the longest gap was {longest / usual:.2f}x the median step of {usual * 1e3:.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    text = english_tokens(arguments.model, 2000)
    ratios = []

    for turn in range(arguments.rounds):
        engine, loading = seconds(moemesh.load, arguments.model, devices=4, redundant_experts=4)
        with engine:
            engine.generate(text[400 * turn :][:64], max_tokens=2)
            print(gaps_during_a_rebalance(engine, text[:1]), "(the target is 3x)", flush=True)
            ratios.append(seconds(engine.update_weights, arguments.model)[1] / loading)
    print(f"a whole update from disk takes {ratios[0]:.2f}x the first load (the target is 1x)")
    print(f"and {statistics.median(ratios):.2f}x a load at the median, where later ones find the process warm")

    first, second = np.random.default_rng(0).lognormal(sigma=0.8, size=(2, 58, 256))
    current, fresh = seconds(plan_placement, first, 32, 32)
    _, limited = seconds(plan_placement, second, 32, current=current, max_moves=28)
    print(
        f"58 layers of 256 experts on 32 devices: planned in {fresh:.2f} s, and again with 28 moves in {limited:.2f} s"
    )


if __name__ == "__main__":
    main()
