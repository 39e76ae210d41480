"""Shows where a request's time goes on CPU, by XLA operation: `python benchmarks/profile_step.py --batch 16`."""

import argparse
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import jax
from compare import english_tokens

import moemesh
from moemesh.defaults import DEFAULT_MODEL

NOT_WORK = re.compile(r"while|cond|call|end: |.*::")  # these spans contain the others


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--random-weights", action="store_true")
    for name, default in {"devices": 1, "batch": 1, "prompt-tokens": 1, "new-tokens": 32, "top": 15}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()

    engine = moemesh.load(
        arguments.model, devices=arguments.devices, random_weights=arguments.random_weights, prefix_cache=False
    )
    text = english_tokens(DEFAULT_MODEL, arguments.batch * arguments.prompt_tokens)
    length = arguments.prompt_tokens
    prompts = [text[i * length : (i + 1) * length] for i in range(arguments.batch)]

    def run() -> float:
        start = time.perf_counter()
        engine.generate(prompts, max_tokens=arguments.new_tokens, ignore_eos=True)
        return 1e3 * (time.perf_counter() - start)

    print(f"{min(run() for _ in range(4)):9.1f} ms without the profiler")
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            print(f"{run():9.1f} ms with it")
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    milliseconds = Counter()
    calls = Counter()
    for plane in profile.planes:
        for line in plane.lines:
            for event in line.events:
                if "XLA" in line.name and not NOT_WORK.match(event.name):
                    milliseconds[event.name] += event.duration_ns / 1e6
                    calls[event.name] += 1
    print(f"{milliseconds.total():9.1f} ms in {calls.total()} operations")
    for name, spent in milliseconds.most_common(arguments.top):
        print(f"{spent:9.1f} ms {calls[name]:6} x {name}")


if __name__ == "__main__":
    main()
