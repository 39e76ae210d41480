"""Times moemesh and its peers in turn, round after round, and prints speeds and ratios.

docs/performance.md says how to set up the peers.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from engines import ENGINES

from moemesh.convert.finding import find_files
from moemesh.defaults import DEFAULT_MODEL
from moemesh.text.loading import load_tokenizer

TEXT = Path(__file__).parents[1] / "LICENSE"  # any English will do: real text routes unevenly, random ids do not
SETTLE_SECONDS = 0.3  # for the last engine's threads to stop spinning
EDITED = """def total_price(items, tax_rate):
    \"\"\"Return the price of all the items, with tax.\"\"\"
    subtotal = 0
    for item in items:
        if item.quantity < 0:
            raise ValueError("a quantity must not be negative")
        subtotal += item.unit_price * item.quantity
    if subtotal > FREE_SHIPPING_THRESHOLD:
        shipping = 0
    else:
        shipping = STANDARD_SHIPPING_COST
    return round(subtotal * (1 + tax_rate) + shipping, 2)
"""


class Target(NamedTuple):
    """The ratio that a phase should reach, to the fastest of the engines whose names start with one of `peers`."""

    phase: str  # "prefill", "decode" or "start"
    peers: tuple[str, ...]
    ratio: float


@dataclass(frozen=True)
class Work:
    batch: int
    prompt_tokens: int
    decode_steps: int
    targets: tuple[Target, ...] = ()
    ours: str = "moemesh"
    question: str | None = None  # in place of prompts cut from `TEXT`
    keeps_prompt: bool = False  # whether only the first round runs it


LLAMA = ("llama.cpp",)
EITHER = ("llama.cpp", "transformers")
PLAIN = ("moemesh/plain",)
FP8_CACHE = "moemesh/fp8 cache"
EDIT = f"Rename tax_rate to vat. Give only the code.\n\n{EDITED}"
ESSAY = "Write an essay on the history of bridges."
WORK = {
    "batch 1": Work(1, 32, 64, (Target("decode", LLAMA, 1.1), Target("decode", ("bandwidth",), 0.9))),
    "batch 16": Work(16, 32, 32, (Target("decode", LLAMA, 2.2),)),
    "512 tokens": Work(1, 512, 1, (Target("prefill", EITHER, 2.0),)),
    "4096 tokens": Work(1, 4096, 1, (Target("prefill", EITHER, 1.2),)),
    "fp8 cache": Work(
        1, 4096, 32, (Target("decode", LLAMA, 1.5), Target("decode", PLAIN, 1.0)), FP8_CACHE, keeps_prompt=True
    ),
    "int8": Work(1, 32, 64, (Target("decode", PLAIN, 1.3),), "moemesh/int8"),
    "int8_all": Work(1, 32, 64, (Target("decode", ("Q8_0",), 1.15),), "moemesh/int8_all"),
    "speculation, editing": Work(1, 0, 110, (Target("decode", PLAIN, 1.8),), "moemesh/speculate", EDIT),
    "speculation, prose": Work(1, 0, 160, (Target("decode", PLAIN, 0.97),), "moemesh/speculate", ESSAY),
    "draft head": Work(1, 0, 160, (Target("decode", PLAIN, 1.3),), "moemesh/mtp", ESSAY),
    "draft head, batch 16": Work(16, 32, 32, (Target("decode", PLAIN, 0.97),), "moemesh/mtp"),
    "2 devices": Work(16, 32, 32, (Target("decode", PLAIN, 0.8),), "moemesh/2 devices"),
    "start": Work(1, 8, 0, (Target("start", ("transformers",), 1.2),)),
}


def english_tokens(model: str, count: int) -> list[int]:
    tokens = load_tokenizer(find_files(model).folder).encode(" ".join(TEXT.read_text().split()))
    return (tokens * (count // len(tokens) + 1))[:count]


class EngineProcess:
    def __init__(self, name: str, python: str, model: str, work: Work) -> None:
        self.name = name
        self.work = work
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.command = [python, str(Path(__file__).with_name("engines.py")), name, model]
        self.process = None

    def run(self, prompts: list[list[int]]) -> dict:
        """The tokens, and each phase's speed. With no decode steps, every run is a new process."""
        work = self.work
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        sizes = {"SEQUENCES": str(work.batch), "CONTEXT": str(len(prompts[0]) + 256)}
        sizes["KEEPS_PROMPT"] = "1" if work.keeps_prompt else ""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log, "text": True}
        if self.process is None:
            self.process = subprocess.Popen(self.command, env=os.environ | sizes, **pipes)

        request = json.dumps({"prompts": prompts, "new_tokens": 1 + work.decode_steps})
        print(request, file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            self.log.seek(0)
            raise SystemExit(f"{self.name} failed:\n{self.log.read()[-2000:]}")

        reply = json.loads(line)
        speeds = {
            "prefill": work.batch * len(prompts[0]) / reply["prefill"],
            "decode": work.batch * work.decode_steps / reply["decode"],
            "start": 1 / (time.perf_counter() - start),
        }
        if not work.decode_steps:
            self.close()
        return reply | speeds

    def close(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None


def measure(title: str, work: Work, engines: list[EngineProcess], prompts: list[list[int]], rounds: int) -> None:
    # This warms every engine up, and shows that they all run the same model.
    first = {engine.name: [tokens[0] for tokens in engine.run(prompts)["tokens"]] for engine in engines}
    runs: dict[str, list[dict]] = {engine.name: [] for engine in engines}
    for turn in range(rounds):
        for engine in engines[:: -1 if turn % 2 else 1]:
            runs[engine.name].append(engine.run(prompts))
    print(f"\n{title}: {work.ours} ran on {runs[work.ours][-1]['kernels']}")

    for phase in dict.fromkeys(target.phase for target in work.targets):
        print(f"\n{title}, {phase}: median (slowest, fastest) {'starts' if phase == 'start' else 'tokens'}/s")
        speeds = {name: [run[phase] for run in own] for name, own in runs.items()}
        for name, own in speeds.items():
            same = sum(a == b for a, b in zip(first[name], first[work.ours], strict=False))
            figures = f"{statistics.median(own):8.2f} ({min(own):.2f}, {max(own):.2f})"
            agreement = f"first token agrees in {same} of {work.batch}" if first[name] else ""
            print(f"  {name:22}{figures:30}", agreement)
        for target in work.targets:
            if target.phase == phase:
                print_ratio(work.ours, speeds, target)


def print_ratio(ours: str, speeds: dict[str, list[float]], target: Target) -> None:
    peers = [name for name in speeds if name.startswith(target.peers)]
    if not peers:
        return
    best = max(peers, key=lambda name: statistics.median(speeds[name]))
    ratio = statistics.median(a / b for a, b in zip(speeds[ours], speeds[best], strict=True))
    print(f"  {ratio:.2f}x {best}; the target is {target.ratio}x", flush=True)


def prompts_for(work: Work, model: str) -> list[list[int]]:
    if work.question:
        tokenizer = load_tokenizer(find_files(model).folder)
        return [tokenizer.encode_chat([{"role": "user", "content": work.question}])]
    size = work.prompt_tokens
    text = english_tokens(model, work.batch * size)
    return [text[start : start + size] for start in range(0, len(text), size)]


def engines_for(work: Work, without: tuple[str, ...]) -> list[str]:
    """Ours, and then those that its targets name."""
    names = [work.ours]
    for target in work.targets:
        names += [name for name in ENGINES if name.startswith(target.peers) and "random" not in name]
    return [name for name in dict.fromkeys(names) if not name.startswith(without)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--peer-python", help="a Python with the reference group; without it there are no peers")
    parser.add_argument("--gguf", help="the model as a BF16 GGUF; without it llama.cpp is left out")
    parser.add_argument("--q8-gguf", help="the same as Q8_0")
    parser.add_argument("--head", default="", help="a draft head's folder, for a model that ships none")
    parser.add_argument("--kernels", default="auto", help="as for moemesh.load")
    parser.add_argument("--work", nargs="+", default=list(WORK), choices=list(WORK))
    parser.add_argument("--without", nargs="+", default=[], help="leave out the engines whose names start so")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    os.environ.update(HEAD=arguments.head, KERNELS=arguments.kernels)  # which engines.py reads
    peers = {"transformers": arguments.model, "llama.cpp": arguments.gguf, "Q8_0": arguments.q8_gguf}
    for title in arguments.work:
        work = WORK[title]
        with ExitStack() as stack:
            engines = []
            for name in engines_for(work, tuple(arguments.without)):
                kind = name.partition("/")[0]
                python = arguments.peer_python if kind in peers else sys.executable
                model = peers.get(kind, arguments.model)
                if python and model:
                    engines.append(stack.enter_context(closing(EngineProcess(name, python, model, work))))
            measure(title, work, engines, prompts_for(work, arguments.model), arguments.rounds)


if __name__ == "__main__":
    main()
