"""Times moemesh and its peers in turn, round after round, and prints speeds and ratios.

docs/performance.md says how to set up the peers.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from engines import ENGINES

from moemesh.convert.hub import ModelFiles
from moemesh.defaults import DEFAULT_MODEL
from moemesh.text.loading import load_tokenizer

TEXT = Path(__file__).parents[1] / "LICENSE"  # any English will do: real text routes unevenly, random ids do not
SETTLE_SECONDS = 0.3  # for the last engine's threads to stop spinning


@dataclass(frozen=True)
class Work:
    batch: int
    prompt_tokens: int
    decode_steps: int  # 0 measures the prefill
    peer: str
    target: float


WORK = {
    "decode, batch 1": Work(1, 32, 32, "llama.cpp", 1.0),
    "decode, batch 16": Work(16, 32, 32, "llama.cpp", 1.3),
    "prefill, 512 tokens": Work(1, 512, 0, "transformers", 1.2),
}


def english_tokens(model: str, count: int) -> list[int]:
    tokens = load_tokenizer(ModelFiles.find(model).folder).encode(" ".join(TEXT.read_text().split()))
    return (tokens * (count // len(tokens) + 1))[:count]


class EngineProcess:
    def __init__(self, name: str, python: str, model: str, log: object) -> None:
        command = [python, str(Path(__file__).with_name("engines.py")), name, model]
        self.name, self.log = name, log
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> dict:
        time.sleep(SETTLE_SECONDS)
        print(json.dumps({"prompts": prompts, "new_tokens": new_tokens}), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            self.log.seek(0)
            raise SystemExit(f"{self.name} failed:\n{self.log.read()[-2000:]}")
        return json.loads(reply)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def speed(self, work: Work, prompts: list[list[int]]) -> float:
        """Tokens a second. Decode time is what the further tokens add to a request for one."""
        prefill = self.generate(prompts, 1)["seconds"]
        if not work.decode_steps:
            return work.batch * work.prompt_tokens / prefill
        return work.batch * work.decode_steps / (self.generate(prompts, 1 + work.decode_steps)["seconds"] - prefill)


def measure(title: str, work: Work, engines: list[EngineProcess], text: list[int], rounds: int) -> None:
    prompts = [text[i * work.prompt_tokens : (i + 1) * work.prompt_tokens] for i in range(work.batch)]
    # This warms every engine up, and shows that they all run the same model.
    first = {e.name: [tokens[0] for tokens in e.generate(prompts, 3)["tokens"]] for e in engines}
    speeds: dict[str, list[float]] = {engine.name: [] for engine in engines}
    for turn in range(rounds):
        for engine in engines[:: -1 if turn % 2 else 1]:
            speeds[engine.name].append(engine.speed(work, prompts))

    print(f"\n{title}: median (slowest, fastest) tokens/s")
    for name, runs in speeds.items():
        same = sum(a == b for a, b in zip(first[name], first[engines[0].name], strict=True))
        figures = f"{statistics.median(runs):7.1f} ({min(runs):.1f}, {max(runs):.1f})"
        print(f"  {name:22}{figures:28}first token agrees in {same} of {work.batch}")
    if settings := [runs for name, runs in speeds.items() if name.startswith(work.peer)]:
        best = max(settings, key=statistics.median)
        ratio = statistics.median(ours / theirs for ours, theirs in zip(speeds[engines[0].name], best, strict=True))
        print(f"  {ratio:.2f}x {work.peer} at its best setting; the target is {work.target}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--peer-python", help="a Python with the reference group; without it moemesh runs alone")
    parser.add_argument("--gguf", help="the model as a BF16 GGUF; without it llama.cpp is left out")
    parser.add_argument("--ours", nargs="+", default=["moemesh"], choices=[n for n in ENGINES if "moemesh" in n])
    parser.add_argument("--work", nargs="+", default=list(WORK), choices=list(WORK))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    models = {"transformers": arguments.model, "llama.cpp": arguments.gguf} if arguments.peer_python else {}
    for title in arguments.work:
        work = WORK[title]
        text = english_tokens(arguments.model, work.batch * work.prompt_tokens)
        peers = [name for name in ENGINES if name.startswith(work.peer) and models.get(work.peer)]
        with tempfile.TemporaryFile("w+") as log:
            engines = [EngineProcess(name, sys.executable, arguments.model, log) for name in arguments.ours]
            engines += [EngineProcess(name, arguments.peer_python, models[work.peer], log) for name in peers]
            try:
                measure(title, work, engines, text, arguments.rounds)
            finally:
                for engine in engines:
                    engine.close()


if __name__ == "__main__":
    main()
