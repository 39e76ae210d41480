"""Counts the bytes that a decode step moves in the program compiled for H100s, against those that it must read.

    python benchmarks/traffic.py kimi-k3/config.json

It needs the extra `gpu-compile`, and no GPU. Every operand and result counts as a trip to memory, though small ones
would stay in the L2 cache. A kernel counts as reading the weights and cache that it needs once. Some kernels have
buffers with room for the worst batch, and touch only a part, so the figure is given without those and with them whole.
"""

import argparse
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp

from moemesh.engine.planning.compiled_steps import compile_steps
from moemesh.engine.planning.fit import Plan
from moemesh.engine.planning.roofline import Traffic, decode_bytes
from moemesh.engine.planning.sizing import cache_bytes
from moemesh.engine.planning.xla_dump import Instruction, parse_program
from moemesh.engine.runtime.gpus import GPUS
from moemesh.files import read_json_object
from moemesh.model.config import Config
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape

FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id", "replica-id", "after-all"}
READS_PART = {"dynamic-slice", "slice", "gather"}
WRITES_PART = {"dynamic-update-slice": 1, "scatter": 2}  # which operand holds the update
HAS_SPARE_ROOM = re.compile(r"/(sort_by_expert|expert_matmul|paged_attention|merge_spans)/")

type Computation = dict[str, Instruction]


def operands_of(instruction: Instruction, computation: Computation) -> list[Instruction]:
    return [computation[name] for name, _ in instruction.operands]


def bytes_of_fusion(fusion: Computation) -> int:
    """It reads only the slices that it takes of an operand, and writes only the slices that it updates."""

    def read(value: Instruction) -> int:
        total = 0
        for user in fusion.values():
            operands = operands_of(user, fusion)
            if value not in operands:
                continue
            if user.opcode == "bitcast":
                total += read(user)
            elif operands[0] != value or user.opcode not in (*READS_PART, *WRITES_PART):
                return value.result_bytes
            elif user.opcode in READS_PART:
                total += user.result_bytes
        return min(total, value.result_bytes)

    def written(value: Instruction) -> int:
        operands = operands_of(value, fusion)
        if value.opcode in ("tuple", "bitcast"):
            return sum(map(written, operands))
        return (operands[WRITES_PART[value.opcode]] if value.opcode in WRITES_PART else value).result_bytes

    parameters = [value for value in fusion.values() if value.opcode == "parameter"]
    root = next(value for value in fusion.values() if value.is_root)
    return sum(map(read, parameters)) + written(root)


def moved_bytes(text: str) -> Counter[str]:
    """By operation. Weights and caches are told by their sizes, which are those of the program's own parameters."""
    computations, entry = parse_program(text)
    stored = {value.array_bytes for value in computations[entry].values() if value.opcode == "parameter"}
    moved: Counter[str] = Counter()

    def count(computation: Computation, times: int) -> None:
        for step in computation.values():
            operands = operands_of(step, computation)
            place = step.find(r'op_name="([^"]*)"')
            label = f"{step.opcode} {step.array_bytes[:2]} {place[-70:]}"
            if step.opcode == "while":
                trips = int(step.find(r'"known_trip_count":\{"n":"(\d+)"'))
                count(computations[step.find(r"body=%([^\s,]+)")], times * trips)
            elif step.opcode == "fusion":
                moved[label] += times * bytes_of_fusion(computations[step.callee])
            elif step.opcode in ("call", "async-start"):
                count(computations[step.callee], times)
            elif "mosaic_gpu" in step.attributes:
                views = {
                    value.result_bytes for value in operands if value.opcode in FREE and value.array_bytes in stored
                }
                arrays = [value.result_bytes for value in operands] + list(step.array_bytes)
                moved[label] += times * sum(size for size in arrays if size not in views)
            elif step.opcode not in FREE and not step.opcode.endswith("-done"):
                moved[label] += times * sum(value.result_bytes for value in (step, *operands))

    count(computations[entry], 1)
    return moved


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
    config = Config(fields | {"text_config": None, "model_type": "kimi_k3"})
    traffic = Traffic()
    plan = Plan.of(config, Target(jnp.bfloat16, MeshShape(32, 8, hosts=4)), GPUS["h100"], traffic)
    step = next(compile_steps(plan, config))
    needed = decode_bytes(plan.model, traffic)
    moved = moved_bytes(step.forward.as_text())
    moved["recurrent states, written back"] = cache_bytes(plan.model, replace(plan.needed, pages=0))
    with_spare_room = sum(size for label, size in moved.items() if HAS_SPARE_ROOM.search(label))
    most = 1 + moved.total() / needed
    least = most - with_spare_room / needed
    print(f"must read {needed / 1e6:,.0f} MB; moves {least:.3f}x to {most:.3f}x that (the target is 1.15x):")
    for label, size in moved.most_common(arguments.top):
        print(f"{size / 1e6:9.1f} MB  {label}")


if __name__ == "__main__":
    main()
