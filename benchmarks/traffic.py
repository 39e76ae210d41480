"""Counts the bytes that a decode step moves in the program compiled for H100s, against those that it must read.

    python benchmarks/traffic.py kimi-k3/config.json

It needs the extra `gpu-compile`, and no GPU. Every operand and result counts as a trip to memory, though small ones
would stay in the L2 cache. A kernel counts as reading the weights and cache that it needs once.
"""

import argparse
import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import jax.numpy as jnp

from moemesh.engine.forecast import Forecast, Traffic, decode_bytes
from moemesh.engine.gpus import GPUS
from moemesh.engine.sizing import cache_bytes
from moemesh.files import read_json_object
from moemesh.model.config import Config
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape

FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id", "replica-id", "after-all"}
READS_PART, WRITES_PART = {"dynamic-slice", "slice", "gather"}, {"dynamic-update-slice": 1, "scatter": 2}
INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, (.*))?$")


@dataclass
class Instruction:
    name: str
    sizes: list[int]  # of its results, in bytes
    operation: str
    operands: list["Instruction"]
    details: str
    is_stored: bool  # a weight or the cache, or a view of one

    def called(self, role: str) -> str:
        return re.search(rf"{role}=(%[\w.-]+)", self.details)[1]


def parse(text: str) -> dict[str, list[Instruction]]:
    """Each computation's instructions. What is stored has the shape of one of the program's own parameters."""
    computations, entry = {}, text[text.index("\nENTRY") :]
    stored = {
        tuple(sizes_of(m[2])) for line in entry.splitlines() if (m := INSTRUCTION.match(line)) and m[3] == "parameter"
    }
    for block in re.findall(r"^((?:ENTRY )?%\S+) .*?{\n(.*?)^}", text, re.MULTILINE | re.DOTALL):
        known: dict[str, Instruction] = {}
        for name, shape, operation, operands, details in (
            m.groups("") for m in map(INSTRUCTION.match, block[1].splitlines()) if m
        ):
            inputs, sizes = [known[o] for o in re.findall(r"%[\w.-]+", operands) if o in known], sizes_of(shape)
            is_view = operation in FREE and tuple(sizes) in stored
            known[name] = Instruction(name, sizes, operation, inputs, details + operands * (not inputs), is_view)
        computations[block[0].split()[0]] = list(known.values())
    return computations


def sizes_of(shape: str) -> list[int]:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    return [int(bits or 8) // 8 * math.prod(int(size) for size in sizes.split(",") if size) for bits, sizes in arrays]


def bytes_of_fusion(inner: list[Instruction]) -> int:
    """It reads only the slices that it takes of an operand, and writes only the slices that it updates."""

    def read(value: Instruction) -> int:
        total = 0
        for user in (user for user in inner if any(operand is value for operand in user.operands)):
            if user.operation == "bitcast":
                total += read(user)
            elif user.operands[0] is not value or user.operation not in (*READS_PART, *WRITES_PART):
                return sum(value.sizes)
            elif user.operation in READS_PART:
                total += sum(user.sizes)
        return min(total, sum(value.sizes))

    def written(value: Instruction) -> int:
        if value.operation in ("tuple", "bitcast"):
            return sum(map(written, value.operands))
        return sum((value.operands[WRITES_PART[value.operation]] if value.operation in WRITES_PART else value).sizes)

    return sum(read(value) for value in inner if value.operation == "parameter") + written(inner[-1])


def count(computations: dict[str, list[Instruction]], name: str, times: int, moved: Counter) -> None:
    for step in computations[name]:
        place = re.search(r'op_name="([^"]*)"', step.details)
        label = f"{step.operation} {step.sizes[:2]} {(place[1] if place else '')[-70:]}"
        if step.operation == "while":
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', step.details)
            # Of loops whose length depends on the batch, a decode step runs only the experts', and that once.
            count(computations, step.called("body"), times * (int(trips[1]) if trips else "experts" in label), moved)
        elif step.operation in ("call", "async-start"):
            count(computations, step.called("(?:to_apply|calls)"), times, moved)
        elif step.operation == "fusion":
            moved[label] += times * bytes_of_fusion(computations[step.called("calls")])
        elif "mosaic_gpu" in step.details:
            stored = [sum(operand.sizes) for operand in step.operands if operand.is_stored]
            arrays = [sum(operand.sizes) for operand in step.operands] + step.sizes
            moved[label] += times * sum(size for size in arrays if size not in stored)
        elif step.operation not in FREE and not step.operation.endswith("-done"):
            moved[label] += times * sum(sum(value.sizes) for value in (step, *step.operands))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="Kimi-K3's")
    parser.add_argument("--top", type=int, default=12)
    arguments = parser.parse_args()
    fields = dict(Config(read_json_object(arguments.config)).text_model().fields)
    # One round of its layers at full width, and as many experts on each device as it has on 32.
    kinds = {"kda_layers": [1, 2, 3], "full_attn_layers": [4]}
    fields |= {
        "num_hidden_layers": 4,
        "first_k_dense_replace": 0,
        "linear_attn_config": fields["linear_attn_config"] | kinds,
    }
    config, traffic = Config(fields | {"text_config": None, "model_type": "kimi_k3"}), Traffic()
    forecast = Forecast.of(config, Target(jnp.bfloat16, MeshShape(32, 8, hosts=4)), GPUS["h100"], traffic)
    _, step = next(forecast.compile(config))
    moved, needed = Counter(), decode_bytes(forecast.model, traffic)
    moved["recurrent states, written back"] = cache_bytes(forecast.model, replace(forecast.needed, pages=0))
    count(parse(step.forward.as_text()), "ENTRY", 1, moved)
    print(f"must read {needed / 1e6:,.0f} MB; moves {1 + moved.total() / needed:.3f}x that (the target is 1.15x):")
    for label, size in moved.most_common(arguments.top):
        print(f"{size / 1e6:9.1f} MB  {label}")


if __name__ == "__main__":
    main()
