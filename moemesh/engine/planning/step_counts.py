"""Counts what one run of a compiled GPU program costs a device, by walking through XLA's dump of it.

A loop whose bounds follow from constants gets its true trips, and any other gets one. A conditional takes its branch
with the most launches.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moemesh.engine.planning.constant_folding import Value, evaluate, tuple_element
from moemesh.engine.planning.xla_dump import Dump, Instruction, integers
from moemesh.engine.runtime.gpus import GPUS_PER_HOST, Gpu
from moemesh.errors import MoemeshError

# What an estimate assumes, beyond the published rates.
LAUNCH_SECONDS = 2.5e-6
SYNC_SECONDS = 20e-6
COLLECTIVE_SECONDS = 10e-6

_COLLECTIVE = re.compile(r"(all-reduce|all-gather|reduce-scatter|(?:ragged-)?all-to-all|collective-permute)(-done)?")


@dataclass(frozen=True)
class Counts:
    """What a program, or a part of one, costs one device."""

    launches: int = 0  # those inside CUDA graphs too
    host_syncs: int = 0  # predicates that the host must read before it can go on
    collectives: int = 0
    collective_bytes: int = 0  # of their results
    bytes_within_host: int = 0  # that the device sends, at the least
    bytes_to_other_hosts: int = 0
    loops_of_unknown_length: int = 0  # each time that one is entered

    def __add__(self, other: "Counts") -> "Counts":
        sums = {name: count + vars(other)[name] for name, count in vars(self).items()}
        return Counts(**sums)

    def __mul__(self, times: int) -> "Counts":
        products = {name: count * times for name, count in vars(self).items()}
        return Counts(**products)

    def overhead_seconds(self, gpu: Gpu) -> float:
        """An estimate of what comes on top of the hardware's limit, if nothing overlaps."""
        fixed = self.launches * LAUNCH_SECONDS + self.host_syncs * SYNC_SECONDS + self.collectives * COLLECTIVE_SECONDS
        return fixed + self.bytes_within_host / gpu.nvlink + self.bytes_to_other_hosts / gpu.network


def count_program(dump: Dump, devices: int) -> Counts:
    """Counts one run of a program that was compiled for so many devices."""
    return _Walk(dump, devices).run(dump.entry, []).counts


class _Outcome(NamedTuple):
    """What running a loop or a computation gives, and what it costs."""

    value: Value  # the result, as far as constants decide it
    counts: Counts


class _Walk:
    """Walks through a program as a device would run it, but computes only the integers that its constants decide."""

    def __init__(self, dump: Dump, devices: int) -> None:
        self._dump = dump
        self._devices = devices

    def run(self, computation: str, arguments: list[Value]) -> _Outcome:
        """Runs a computation. An empty `arguments` means that none of them is known."""
        instructions = self._dump.computations[computation]
        values: dict[str, Value] = {}
        result = None
        costs = []
        launches = 0
        for name, instruction in instructions.items():
            opcode = instruction.opcode
            inputs = [tuple_element(values[operand.name], operand.path) for operand in instruction.operands]
            value: Value = None
            if opcode == "parameter":
                value = arguments[int(instruction.operand_text)] if arguments else None
            elif opcode == "tuple":
                value = tuple(inputs)
            elif opcode == "get-tuple-element":
                index = int(instruction.find(r"index=(\d+)"))
                value = tuple_element(inputs[0], [index])
            elif opcode == "while":
                value, cost = self._loop(instruction, inputs[0])
                costs.append(cost)
            elif opcode == "conditional":
                costs.append(self._branch(instruction))
            elif instruction.callee:
                value, cost = self.run(instruction.callee, inputs)
                costs.append(cost)
            elif match := _COLLECTIVE.fullmatch(opcode):
                kind, is_done = match.groups()
                start = instructions[instruction.operands[0].name] if is_done else instruction
                group = first_group(start, self._devices)
                costs.append(collective_counts(kind, instruction.result_bytes, group))
            else:
                value = evaluate(instruction, inputs, instructions)

            launches += self._dump.launches.get(name, 0)
            values[name] = value
            if instruction.is_root:
                result = value
        return _Outcome(result, sum(costs, Counts(launches)))

    def _loop(self, loop: Instruction, state: Value) -> _Outcome:
        condition = loop.find(r"condition=%([^\s,]+)")
        body = loop.find(r"body=%([^\s,]+)")
        static_trips = loop.find(r'"known_trip_count":\{"n":"(\d+)"')

        total = Counts()
        trips = 0
        test = self.run(condition, [state])
        while test.value == [1]:
            state, cost = self.run(body, [state])
            total += cost
            trips += 1
            test = self.run(condition, [state])

        if test.value is None:  # the condition depends on the input
            if static_trips:
                further_trips = int(static_trips) - trips
            else:
                further_trips = 1
                total += Counts(loops_of_unknown_length=1)
            total += self.run(body, []).counts * further_trips
            trips += further_trips
            state = None

        if loop.name in self._dump.captured:  # the GPU tests the condition itself
            each_test = test.counts
        elif static_trips:  # the host counts the trips, and tests nothing
            each_test = Counts()
        else:
            each_test = test.counts + Counts(host_syncs=1)
        return _Outcome(state, total + each_test * (trips + 1))

    def _branch(self, conditional: Instruction) -> Counts:
        listed = " ".join(re.findall(r"_computations?=(\{.*?\}|[^\s,]+)", conditional.attributes))
        names = re.findall(r"%([^\s,}]+)", listed)
        branches = [self.run(name, []).counts for name in names]
        longest = max(branches, key=lambda counts: counts.launches)
        if conditional.name in self._dump.captured:  # the GPU chooses the branch itself
            return longest
        return longest + Counts(host_syncs=1)


def collective_counts(kind: str, result_bytes: int, group: list[int]) -> Counts:
    """The cost of one collective among the devices of `group`.

    Sums and gathers are taken to cross between hosts as few times as they can. A ragged buffer is taken as full.
    """
    size = len(group)
    hosts = len({device // GPUS_PER_HOST for device in group})
    on_each_host = size // hosts
    if kind == "collective-permute":
        sent = float(result_bytes)
        to_other_hosts = sent if hosts > 1 else 0
    elif kind.endswith("all-to-all"):
        sent = result_bytes * (size - 1) / size
        to_other_hosts = result_bytes * (size - on_each_host) / size
    else:
        share_for_each_peer = {"all-gather": 1 / size, "reduce-scatter": 1, "all-reduce": 2 / size}
        to_each_peer = share_for_each_peer[kind] * result_bytes
        sent = to_each_peer * (size - 1)
        to_other_hosts = to_each_peer * (hosts - 1)
    return Counts(
        collectives=1,
        collective_bytes=result_bytes,
        bytes_within_host=round(sent - to_other_hosts),
        bytes_to_other_hosts=round(to_other_hosts),
    )


def first_group(collective: Instruction, devices: int) -> list[int]:
    """The first set of devices that a collective joins, from any of XLA's ways to write them."""
    # As a list: {{0,8},{1,9}}. An empty one means all devices.
    if listed := collective.find(r"(?:replica_groups|source_target_pairs)=\{(\{[\d,]+\}|\})"):
        group = integers(listed)
        return group if group else list(range(devices))

    # As some axes of a mesh: mesh['data'=2,'tensor'=8] {'data'}
    if match := re.search(r"replica_groups=mesh\[([^\]]*)\] \{([^}:]*)\}", collective.attributes):
        mesh, joined_axes = match.groups()
        sizes = {axis: int(size) for axis, size in re.findall(r"('\w+')=(\d+)", mesh)}
        ids = np.arange(devices).reshape(list(sizes.values()))
        index = tuple(slice(None) if axis in joined_axes else 0 for axis in sizes)
        return ids[index].ravel().tolist()

    # As a range that is reshaped, perhaps transposed, and cut into groups: [8,2]<=[2,8]T(1,0)
    if match := re.search(r"replica_groups=\[\d+,(\d+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", collective.attributes):
        group_size, shape, order = match.groups()
        ids = np.arange(devices).reshape(integers(shape))
        if order:
            ids = ids.transpose(integers(order))
        return ids.ravel()[: int(group_size)].tolist()

    raise MoemeshError(f"cannot read which devices {collective.name} joins")
