"""What changes to a running model cost: a rebalance, an update, planning, and with --hand-over an adapter."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from compare import english_tokens

import moemesh
from moemesh.defaults import DEFAULT_MODEL
from moemesh.sharding import plan_placement

DECODE_STEPS = 16
QUIET_STEPS = 40
MESH = {"devices": 4, "redundant_experts": 4}


def seconds[**P, T](function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> tuple[T, float]:
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def gap_during_a_rebalance(engine: moemesh.Engine, text: list[int]) -> float:
    """Rebalances for the load of a new text while one reply streams. Gives the longest gap, in median steps."""
    engine.expert_load(reset=True)
    engine.generate(text, max_tokens=2)
    stream = engine.stream(text[:1], max_tokens=2000, ignore_eos=True)
    quiet = [time.perf_counter() for _ in itertools.islice(stream, QUIET_STEPS)]
    times = quiet[-1:]
    with ThreadPoolExecutor() as pool:
        rebalance = pool.submit(engine.rebalance)
        while not rebalance.done():
            next(stream)
            times.append(time.perf_counter())
    times += [time.perf_counter() for _ in itertools.islice(stream, 2)]  # the steps that were behind the last move
    stream.close()

    usual = statistics.median(np.diff(quiet))
    gaps = np.diff(times) / usual
    print(
        f"{rebalance.result().moved_slots} slots moved over {len(gaps)} steps. In steps of {usual * 1e3:.0f} ms, the "
        f"longest gap was {gaps.max():.2f} (gap {gaps.argmax()}) and the 90th percentile {np.quantile(gaps, 0.9):.2f}; "
        f"before it began, the longest was {np.diff(quiet)[2:].max() / usual:.2f}",
        flush=True,
    )
    return float(gaps.max())


def gaps(model: str, rounds: int, bytes_per_step: int | None) -> None:
    """The first rebalance is not counted, since it compiles or loads the move, as `warm_up` would have."""
    text = english_tokens(model, 64 * (rounds + 1))
    with moemesh.load(model, **MESH, eplb_rebalance_bytes_per_step=bytes_per_step) as engine:
        first, *later = [gap_during_a_rebalance(engine, list(part)) for part in itertools.batched(text, 64)]
    print(f"the longest gap is {statistics.median(later):.2f}x a step at the median (the target is 1.5x)")
    print(f"and {first:.2f}x in the first rebalance, with no warm-up")


def hand_over(model: str, rounds: int) -> None:
    """Takes turns at replacing an adapter from a trainer's arrays, and at decoding one sequence without and with it."""
    prompt = english_tokens(model, 16)

    def clocks() -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time()])

    def decode_step(adapter: str | None) -> np.ndarray:
        stream = engine.stream(prompt, max_tokens=DECODE_STEPS, ignore_eos=True, adapter=adapter)
        times = [clocks() for _ in stream]
        return (times[-2] - times[1]) / (len(times) - 3)  # the first and the last do not overlap another step

    with moemesh.load(model) as engine:
        lora = moemesh.Lora(engine, rank=8, targets=["experts", "q_proj", "k_proj", "v_proj", "o_proj"])
        params = lora.init()
        turns = []
        for _ in range(rounds + 1):
            params = jax.block_until_ready(jax.tree.map(lambda factor: factor + 1e-4, params))
            start = clocks()
            engine.load_adapter("policy", lora.adapter(params))
            turns.append([clocks() - start, decode_step(None), decode_step("policy")])

    times = np.array(turns[1:])  # [rounds, 3, clocks], without the turn that compiled
    for index, clock in enumerate(("wall", "CPU")):
        load, plain, adapted = times[:, :, index].T
        print(
            f"{clock} time: a hand-over takes {np.median(load) * 1e3:.0f} ms, {np.median(load / plain):.2f}x a decode "
            f"step (the target is under 2x) and {np.median(load / adapted):.2f}x one with the adapter"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--hand-over", action="store_true", help="measure only the hand-over of an adapter")
    parser.add_argument("--gap", action="store_true", help="measure only the gap between tokens in a rebalance")
    parser.add_argument("--bytes-per-step", type=int, help="its budget; by default the automatic one")
    arguments = parser.parse_args()
    if arguments.hand_over:
        hand_over(arguments.model, arguments.rounds)
        return

    if arguments.gap:
        gaps(arguments.model, arguments.rounds, arguments.bytes_per_step)
        return

    ratios = []
    for _ in range(arguments.rounds):
        engine, loading = seconds(moemesh.load, arguments.model, **MESH)
        with engine:
            ratios.append(seconds(engine.update_weights, arguments.model)[1] / loading)
    print(f"a whole update from disk takes {ratios[0]:.2f}x the first load (the target is 1x)")
    print(f"and {statistics.median(ratios):.2f}x a load at the median, where later ones find the process warm")
    gaps(arguments.model, arguments.rounds, arguments.bytes_per_step)

    first, second = np.random.default_rng(0).lognormal(sigma=0.8, size=(2, 58, 256))
    current, fresh = seconds(plan_placement, first, 32, 32)
    _, limited = seconds(plan_placement, second, 32, current=current, max_moves=28)
    print(
        f"58 layers of 256 experts on 32 devices: planned in {fresh:.2f} s, and again with 28 moves in {limited:.2f} s"
    )


if __name__ == "__main__":
    main()
