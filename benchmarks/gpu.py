"""Decode on one GPU, with random weights of Qwen3-30B-A3B's shape, beside transformers.

One card holds only one copy of the model, so in each round the engines load it in turn. `--small` scales the
model down, to run on a CPU.
"""

import argparse
import json
import statistics
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from compare import EngineProcess, Work

CONFIG = Path(__file__).with_name("qwen3-30b-a3b") / "config.json"
SMALL = {"num_hidden_layers": 2, "hidden_size": 256, "moe_intermediate_size": 128, "vocab_size": 4096, "head_dim": 16}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="a Python with torch and transformers; without it moemesh runs alone")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()

    config = json.loads(CONFIG.read_text()) | (SMALL if arguments.small else {})
    work = Work(arguments.batch, *((8, 32) if arguments.small else (128, 128)))
    prompts = np.random.default_rng(0).integers(config["vocab_size"], size=(work.batch, work.prompt_tokens)).tolist()
    pythons = {"moemesh/random": sys.executable, "transformers/random": arguments.peer_python}
    speeds: dict[str, list[float]] = {name: [] for name, python in pythons.items() if python}
    kernels = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        for name in [*speeds] * arguments.rounds:
            with closing(EngineProcess(name, pythons[name], folder, work)) as engine:
                kernels |= engine.run(prompts)["kernels"]  # this run compiles
                speeds[name].append(statistics.median(engine.run(prompts)["decode"] for _ in range(3)))

    ours, *peer = map(statistics.median, speeds.values())
    print(f"decode at batch {work.batch}: {ours:.0f} tokens/s")
    print("  kernels that ran:", ", ".join(f"{operation} {version}" for operation, version in kernels.items()))
    for theirs in peer:
        print(f"  {ours / theirs:.2f}x transformers ({theirs:.0f}); the target is 5x")


if __name__ == "__main__":
    main()
