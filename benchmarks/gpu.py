"""Decode on one GPU, with random weights of Qwen3-30B-A3B's shape, beside transformers and the bandwidth limit.

One card holds only one copy of the model, so in each round the engines load it in turn. `--small` scales the
model down, to run on a CPU.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from compare import EngineProcess, Work

from moemesh.engine.forecast import Traffic, decode_bytes
from moemesh.model.config import Config
from moemesh.model.families import build_model
from moemesh.model.weights import Target

CONFIG = Path(__file__).with_name("qwen3-30b-a3b") / "config.json"
SMALL = {"num_hidden_layers": 2, "hidden_size": 256, "moe_intermediate_size": 128, "vocab_size": 4096, "head_dim": 16}
BANDWIDTH = """
from moemesh.engine import runtime, selftest
devices = runtime.find_devices(1)
test = selftest.SelfTest(devices, None, scale=2 if devices[0].platform == "cpu" else 16)
print(devices[0].device_kind, test.ceilings().bytes_per_second)
"""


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
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        for name in [*speeds] * arguments.rounds:
            with closing(EngineProcess(name, pythons[name], folder, work)) as engine:
                engine.run(prompts)  # compiles
                speeds[name].append(statistics.median(engine.run(prompts)["decode"] for _ in range(3)))

    # In a process of its own, since JAX keeps a GPU's memory until it exits.
    device, bandwidth = subprocess.check_output([sys.executable, "-c", BANDWIDTH], text=True).strip().rsplit(" ", 1)
    traffic = Traffic(work.batch, work.prompt_tokens + work.decode_steps // 2)
    limit = work.batch * float(bandwidth) / decode_bytes(build_model(Config(config), Target()), traffic)
    ours, *peer = map(statistics.median, speeds.values())
    print(f"{device}, {float(bandwidth) / 1e9:.0f} GB/s measured; decode at batch {work.batch}: {ours:.0f} tokens/s")
    print(f"  {ours / limit:.0%} of the bandwidth limit under even routing ({limit:.0f}); the target is 70%")
    for theirs in peer:
        print(f"  {ours / theirs:.2f}x transformers ({theirs:.0f}); the target is 5x")


if __name__ == "__main__":
    main()
