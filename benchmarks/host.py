"""What the host spends on a step of 256 sequences, and how costs grow at ten times each size. On a tiny model.

With --count it counts Python's instructions and calls in place of timing, which gives the same on any machine.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import threading
import time
import tracemalloc
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

from compare import TEXT
from tokenizers import Tokenizer
from tokenizers.trainers import BpeTrainer

import moemesh
from moemesh.engine.loop import model_runner, step_loop
from moemesh.engine.scheduling import scheduler

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
SEQUENCES = 256
STEPS = 200
RUNS = 5
PARTS = {
    "scheduling": [(scheduler.Scheduler, "schedule")],
    "input building": [(model_runner, name) for name in ("in_batch_order", "pack_step", "pack_biases", "pack_banned")],
    "stop checks and text": [(step_loop.StepLoop, "_process")],
}


def tiny_engine(experts: int = 10, *, writes_english: bool = True) -> moemesh.Engine:
    """Its tokens are pieces of English words, or else single bytes, half of which are only parts of characters."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(FIXTURES / "tokenizers/byte_level", folder, dirs_exist_ok=True)
        if writes_english:
            file = Path(folder, "tokenizer.json")
            tokenizer = Tokenizer.from_file(str(file))
            special = list(tokenizer.get_added_tokens_decoder().values())
            tokenizer.train([str(TEXT)], BpeTrainer(vocab_size=300, special_tokens=special, show_progress=False))
            tokenizer.save(str(file))
        config = json.loads((FIXTURES / "models/granitemoe/config.json").read_text())
        changes = {"num_local_experts": experts, "max_position_embeddings": 2**17}
        Path(folder, "config.json").write_text(json.dumps(config | changes))
        sizes = {"max_sequences": SEQUENCES, "cache_tokens": 2**17, "prefix_cache": False}
        return moemesh.load(folder, devices=1, random_weights=True, **sizes)


def time_parts() -> Counter[str]:
    """From now on, adds up the CPU time of the engine's thread in `PARTS`, which leaves out its wait for the device."""
    spent: Counter[str] = Counter()

    def timed[**P, T](part: str, function: Callable[P, T]) -> Callable[P, T]:
        def run(*arguments: P.args, **keywords: P.kwargs) -> T:
            start = time.thread_time()
            result = function(*arguments, **keywords)
            spent[part] += time.thread_time() - start
            return result

        return run

    for part, functions in PARTS.items():
        for owner, name in functions:
            setattr(owner, name, timed(part, getattr(owner, name)))
    return spent


def engine_seconds() -> float:
    """The CPU time of the engines' threads."""
    threads = [thread.ident for thread in threading.enumerate() if thread.name == "moemesh-engine"]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in threads if thread)


def workloads(engine: moemesh.Engine) -> dict[str, Callable[[], object]]:
    """The cheapest kind of request, and the dearest."""
    options = {"max_tokens": STEPS, "ignore_eos": True, "temperature": 1, "n": SEQUENCES}
    messages = [{"role": "user", "content": "Hi"}]
    return {
        "whole completions": lambda: engine.generate("The", **options),
        "streamed chats with a stop string": lambda: deque(engine.stream(messages, stop="\n\nUser:", **options), 0),
    }


def host_time(engine: moemesh.Engine, text: str, spent: Counter[str]) -> None:
    """Prints the host's time for a step, part by part. Then that of both threads, which share the interpreter."""
    for title, run in workloads(engine).items():
        run()  # compiles
        spent.clear()
        before = engine.stats()
        engine_start = engine_seconds()
        caller_start = time.thread_time()
        for _ in range(RUNS):
            run()
        of_caller = time.thread_time() - caller_start
        of_engine = engine_seconds() - engine_start
        after = engine.stats()

        scale = 1e3 / (after.steps - before.steps)
        share = spent.total() / (after.busy_seconds - before.busy_seconds)
        parts = ", ".join(f"{part} {scale * seconds:.2f}" for part, seconds in spent.items())
        print(f"{title}, in {text}: {scale * spent.total():.2f} ms a step ({parts}), {share:.0%} of it")
        print(
            f"  all of Python's threads: {scale * (of_engine + of_caller):.2f} ms (the engine's, with its launches, "
            f"{scale * of_engine:.2f}; the caller's, with admission, {scale * of_caller:.2f})"
        )


def count_python(engine: moemesh.Engine, text: str) -> None:
    """Prints the instructions and calls that each thread runs for a token."""
    monitoring = sys.monitoring
    caller = threading.get_ident()
    instructions: Counter[str] = Counter()  # by thread
    calls: Counter[str] = Counter()

    def count(counter: Counter[str], *_: object) -> None:
        counter["caller" if threading.get_ident() == caller else "engine"] += 1

    monitoring.use_tool_id(monitoring.PROFILER_ID, "host")
    monitoring.register_callback(monitoring.PROFILER_ID, monitoring.events.INSTRUCTION, partial(count, instructions))
    monitoring.register_callback(monitoring.PROFILER_ID, monitoring.events.PY_START, partial(count, calls))
    for title, run in workloads(engine).items():
        run()  # compiles
        instructions.clear()
        calls.clear()
        before = engine.stats().generated_tokens
        monitoring.set_events(monitoring.PROFILER_ID, monitoring.events.INSTRUCTION | monitoring.events.PY_START)
        run()
        monitoring.set_events(monitoring.PROFILER_ID, 0)
        tokens = engine.stats().generated_tokens - before
        for thread in "engine", "caller":
            counts = f"{instructions[thread] / tokens:.0f} instructions and {calls[thread] / tokens:.2f} calls"
            print(f"{title}, in {text}: {counts} a token on the {thread}'s thread")
    monitoring.free_tool_id(monitoring.PROFILER_ID)


def growth(title: str, run: Callable[[int], object]) -> None:
    """Prints how much more time and memory `run(10)` takes than `run(1)`."""

    def seconds(scale: int) -> float:
        """The same work at each scale, so that both pay their share of the garbage collector's rare long passes."""
        start = time.perf_counter()
        for _ in range(10 // scale):
            run(scale)
        return (time.perf_counter() - start) / (10 // scale)

    def peak_bytes(scale: int) -> int:
        tracemalloc.start()
        run(scale)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    run(1)  # both compile first
    run(10)
    slower = statistics.median(seconds(10) / seconds(1) for _ in range(RUNS))
    larger = peak_bytes(10) / peak_bytes(1)
    print(f"ten times {title}: {slower:.1f}x the time, {larger:.1f}x the host's memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", action="store_true")
    if parser.parse_args().count:
        count_python(tiny_engine(), "English")
        count_python(tiny_engine(writes_english=False), "random bytes")
        return

    engines = {1: tiny_engine(experts=90), 10: tiny_engine(experts=900)}
    engine = tiny_engine()
    options = {"ignore_eos": True, "stop": "never"}
    growth("a prompt of 1,000 tokens", lambda scale: engine.generate([5] * 1000 * scale, max_tokens=1))
    growth("a queue of 500", lambda scale: engine.generate([[5]] * 500 * scale, max_tokens=4, **options))
    growth("an output of 200 tokens", lambda scale: engine.generate([5], max_tokens=200 * scale, **options))
    prompts = [[token] for token in range(SEQUENCES)]
    growth("90 experts", lambda scale: engines[scale].generate(prompts, max_tokens=20, **options))

    spent = time_parts()
    print("The host's target is 1 ms a step.")
    host_time(engine, "English", spent)
    host_time(tiny_engine(writes_english=False), "random bytes", spent)


if __name__ == "__main__":
    main()
