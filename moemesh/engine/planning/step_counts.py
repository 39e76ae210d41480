"""Counts what one run of a compiled GPU program costs a device, by walking through XLA's dump of it.

A loop whose bounds follow from constants gets its true trips, and any other gets one. A conditional takes its branch
with the most launches.
"""

import itertools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from moemesh.engine.planning.xla_dump import Dump, Instruction, integers
from moemesh.engine.runtime.gpus import GPUS_PER_HOST, Gpu
from moemesh.errors import MoemeshError

# What an estimate assumes, beyond the published rates.
LAUNCH_SECONDS = 2.5e-6
SYNC_SECONDS = 20e-6
COLLECTIVE_SECONDS = 10e-6

_COLLECTIVE = re.compile(r"(all-reduce|all-gather|reduce-scatter|(?:ragged-)?all-to-all|collective-permute)(-done)?")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": max,
    "minimum": min,
    "select": lambda test, yes, no: yes if test else no,
    **{name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
}

type Value = list[int] | tuple[Value, ...] | None  # a flat array of integers, a tuple, or not known


@dataclass(frozen=True)
class Counts:
    launches: int = 0  # those inside CUDA graphs too
    host_syncs: int = 0  # predicates that the host must read before it can go on
    collectives: int = 0
    collective_bytes: int = 0  # of their results
    bytes_within_host: int = 0  # that the device sends, at the least
    bytes_to_other_hosts: int = 0
    loops_of_unknown_length: int = 0  # each time that one is entered

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(operator.add, vars(self).values(), vars(other).values()))

    def __mul__(self, times: int) -> "Counts":
        return Counts(*(times * count for count in vars(self).values()))

    def overhead_seconds(self, gpu: Gpu) -> float:
        """An estimate of what comes on top of the hardware's limit, if nothing overlaps."""
        fixed = self.launches * LAUNCH_SECONDS + self.host_syncs * SYNC_SECONDS + self.collectives * COLLECTIVE_SECONDS
        return fixed + self.bytes_within_host / gpu.nvlink + self.bytes_to_other_hosts / gpu.network


def count_program(dump: Dump, devices: int) -> Counts:
    return _Walk(dump, devices).run(dump.entry, [])[1]


class _Walk:
    def __init__(self, dump: Dump, devices: int) -> None:
        self._dump = dump
        self._devices = devices

    def run(self, computation: str, arguments: list[Value]) -> tuple[Value, Counts]:
        """Its result, as far as constants decide it, and its costs."""
        instructions = self._dump.computations[computation]
        values: dict[str, Value] = {}
        result = None
        costs = []
        launches = 0
        for name, instruction in instructions.items():
            opcode = instruction.opcode
            inputs = [_element(values[operand], path) for operand, path in instruction.operands]
            value: Value = None
            if opcode == "parameter":
                value = arguments[int(instruction.operand_text)] if arguments else None
            elif opcode == "tuple":
                value = tuple(inputs)
            elif opcode == "get-tuple-element":
                value = _element(inputs[0], [int(instruction.find(r"index=(\d+)"))])
            elif opcode == "while":
                value, cost = self._loop(instruction, inputs[0])
                costs.append(cost)
            elif opcode == "conditional":
                costs.append(self._branch(instruction))
            elif instruction.callee:
                value, cost = self.run(instruction.callee, inputs)
                costs.append(cost)
            elif match := _COLLECTIVE.fullmatch(opcode):
                start = instructions[instruction.operands[0][0]] if match[2] else instruction
                costs.append(collective_counts(match[1], instruction.result_bytes, first_group(start, self._devices)))
            elif None not in inputs:
                value = _evaluate(instruction, inputs, instructions)
            launches += self._dump.launches.get(name, 0)
            values[name] = value
            if instruction.is_root:
                result = value
        return result, sum(costs, Counts(launches))

    def _loop(self, loop: Instruction, state: Value) -> tuple[Value, Counts]:
        condition = loop.find(r"condition=%([^\s,]+)")
        body = loop.find(r"body=%([^\s,]+)")
        static_trips = loop.find(r'"known_trip_count":\{"n":"(\d+)"')
        total = Counts()
        trips = 0
        verdict, test = self.run(condition, [state])
        while verdict == [1]:
            state, cost = self.run(body, [state])
            total += cost
            trips += 1
            verdict, test = self.run(condition, [state])
        if verdict is None:
            further = int(static_trips) - trips if static_trips else 1
            total += self.run(body, [])[1] * further + Counts(loops_of_unknown_length=int(not static_trips))
            trips += further
            state = None
        if loop.name in self._dump.captured:  # the GPU tests the condition itself
            return state, total + test * (trips + 1)
        if static_trips:  # the host counts the trips, and tests nothing
            return state, total
        return state, total + (test + Counts(host_syncs=1)) * (trips + 1)

    def _branch(self, conditional: Instruction) -> Counts:
        listed = " ".join(re.findall(r"_computations?=(\{.*?\}|[^\s,]+)", conditional.attributes))
        branches = [self.run(name, [])[1] for name in re.findall(r"%([^\s,}]+)", listed)]
        longest = max(branches, key=lambda counts: counts.launches)
        return longest + Counts(host_syncs=int(conditional.name not in self._dump.captured))


def collective_counts(kind: str, result_bytes: int, group: list[int]) -> Counts:
    """Sums and gathers are taken to cross between hosts as few times as they can. A ragged buffer is taken as full."""
    size = len(group)
    hosts = len({device // GPUS_PER_HOST for device in group})
    near = size // hosts  # the group's devices on one host
    if kind == "collective-permute":
        sent = float(result_bytes)
        far = sent if hosts > 1 else 0
    elif kind.endswith("all-to-all"):
        sent = result_bytes * (size - 1) / size
        far = result_bytes * (size - near) / size
    else:
        share = {"all-gather": 1 / size, "reduce-scatter": 1, "all-reduce": 2 / size}[kind] * result_bytes
        sent = share * (size - 1)
        far = share * (hosts - 1)
    return Counts(
        collectives=1,
        collective_bytes=result_bytes,
        bytes_within_host=round(sent - far),
        bytes_to_other_hosts=round(far),
    )


def first_group(collective: Instruction, devices: int) -> list[int]:
    """The first set of devices that a collective joins, from any of XLA's ways to write them."""
    if listed := collective.find(r"(?:replica_groups|source_target_pairs)=\{(\{[\d,]+\}|\})"):
        return integers(listed) or list(range(devices))
    if mesh := re.search(r"replica_groups=mesh\[([^\]]*)\] \{([^}:]*)\}", collective.attributes):
        sizes = dict(re.findall(r"('\w+')=(\d+)", mesh[1]))
        ids = np.arange(devices).reshape([int(size) for size in sizes.values()])
        return ids[tuple(slice(None) if axis in mesh[2] else 0 for axis in sizes)].ravel().tolist()
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", collective.attributes):
        ids = np.arange(devices).reshape(integers(iota[2]))
        return (ids.transpose(integers(iota[3])) if iota[3] else ids).ravel()[: int(iota[1])].tolist()
    raise MoemeshError(f"cannot read which devices {collective.name} joins")


def _element(value: Value, path: list[int]) -> Value:
    for index in path:
        value = value[index] if isinstance(value, tuple) else None
    return value


def _evaluate(instruction: Instruction, inputs: list[Any], others: dict[str, Instruction]) -> Value:
    """Knows as much of integer arithmetic as loops' bounds need."""
    opcode = instruction.opcode
    array = re.match(r"(?:[su]\d+|pred)\[[\d,]*\](?:\{([\d,]*))?", instruction.shape)
    if array is None:
        return None
    layout = integers(array[1] or "")
    if layout != sorted(layout, reverse=True):  # a bitcast of it would not keep the order of its elements
        return None
    if opcode == "constant":
        return integers(instruction.operand_text.replace("true", "1").replace("false", "0")) or None
    if opcode in ("bitcast", "copy", "reshape"):
        return inputs[0]
    if function := _ARITHMETIC.get(instruction.find(r"direction=(\w+)") if opcode == "compare" else opcode):
        return [int(value) for value in map(function, *inputs)]
    if opcode not in ("slice", "dynamic-slice") or instruction.operands[0][1]:
        return None

    whole = others[instruction.operands[0][0]].dimensions
    if opcode == "slice":
        ranges = [range(*integers(text)) for text in re.findall(r"\[(\d+:[\d:]+)\]", instruction.attributes)]
    else:
        axes = zip(inputs[1:], whole, instruction.dimensions, strict=True)
        ranges = [range(length)[min(max(start, 0), length - part) :][:part] for (start,), length, part in axes]
    strides = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    return [inputs[0][sum(map(operator.mul, index, strides))] for index in itertools.product(*ranges)]
