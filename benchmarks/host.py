"""What the host spends on a step of 256 sequences, and how costs grow at ten times each size. On a tiny model."""

import json
import shutil
import statistics
import tempfile
import time
import tracemalloc
from collections import Counter, deque
from collections.abc import Callable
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


def host_time(engine: moemesh.Engine, text: str, spent: Counter[str]) -> None:
    """Prints the host's time for a step, part by part, in the cheapest kind of request and in the dearest."""
    options = {"max_tokens": STEPS, "ignore_eos": True, "temperature": 1, "n": SEQUENCES}
    messages = [{"role": "user", "content": "Hi"}]
    workloads = {
        "whole completions": lambda: engine.generate("The", **options),
        "streamed chats with a stop string": lambda: deque(engine.stream(messages, stop="\n\nUser:", **options), 0),
    }
    for title, run in workloads.items():
        run()  # compiles
        spent.clear()
        before = engine.stats()
        for _ in range(RUNS):
            run()
        after = engine.stats()

        steps = after.steps - before.steps
        share = spent.total() / (after.busy_seconds - before.busy_seconds)
        parts = ", ".join(f"{part} {1e3 * seconds / steps:.2f}" for part, seconds in spent.items())
        print(f"{title}, in {text}: {1e3 * spent.total() / steps:.2f} ms a step ({parts}), {share:.0%} of it")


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
