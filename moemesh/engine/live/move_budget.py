"""Cuts a rebalance into the chunks that move between two steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from flax import nnx

from moemesh.engine.planning.roofline import Traffic, decode_bytes
from moemesh.engine.step.adapter_buffers import adapter_buffers
from moemesh.model.decoder import Decoder
from moemesh.model.weights import Buffer, Weight
from moemesh.sharding.mesh import MeshShape
from moemesh.sharding.moves import split_move

SHARE_OF_STEP = 0.25  # of a decode step's time, that the automatic budget gives to moves
# What moving a byte costs, in bytes that a step reads in that time. It is copied a few times and crosses two links,
# and an H100 reads 7 times as fast as its NVLink and 67 times as fast as its network.
COST_ON_ONE_HOST = 25
COST_ACROSS_HOSTS = 150


class Chunk(NamedTuple):
    """The fields of `MoveExperts`. A layer is listed once for each part of its move."""

    layers: list[int]
    rows: np.ndarray  # [len(layers), slots]


@dataclass(frozen=True)
class MoveBudget:
    """What may move between two steps. One part always may, since nothing smaller leaves a valid placement."""

    layers: int
    # That each device takes in, as of now. A round costs every device one expert, even one that keeps none.
    bytes: Callable[[], float]
    expert_bytes: list[int]  # of one expert, in each MoE layer

    def chunks(self, old: np.ndarray, new: np.ndarray, devices: int) -> Iterator[Chunk]:
        """Leads from one table of [moe_layers, slots] to another. Each chunk is planned only when it is asked for."""
        layers: list[int] = []
        rows: list[np.ndarray] = []
        spent = 0
        for layer, expert_bytes in enumerate(self.expert_bytes):
            for part in split_move(old[layer], new[layer], devices):
                cost = len(part.rounds) * expert_bytes
                is_over = spent + cost > self.bytes() or len({*layers, layer}) > self.layers
                if layers and is_over:
                    yield Chunk(layers, np.stack(rows))
                    layers = []
                    rows = []
                    spent = 0
                layers.append(layer)
                rows.append(part.row)
                spent += cost
        if layers:
            yield Chunk(layers, np.stack(rows))


def automatic_bytes(model: Decoder) -> float:
    """The budget that lengthens even the shortest step, one token's, by only `SHARE_OF_STEP`."""
    cost = COST_ON_ONE_HOST if model.target.mesh.hosts == 1 else COST_ACROSS_HOSTS
    return SHARE_OF_STEP * decode_bytes(model, Traffic(sequences=1, context=1)) / cost


def bytes_of_one_expert(model: Decoder, lora_rank: int) -> list[int]:
    """For each MoE layer, all that moves with an expert: its codes, its scales, and its adapters' factors."""
    assert model.moe is not None
    mesh = model.target.mesh
    factor_bytes = 0
    pool = adapter_buffers(model, lora_rank) if lora_rank else {}
    for factors in pool.values():
        if _is_of_experts(factors.a):
            factor_bytes += _slot_bytes(factors.a, mesh) + _slot_bytes(factors.b, mesh)

    by_layer = dict.fromkeys(model.moe_layers, factor_bytes)
    for _, node in nnx.iter_graph(model.moe.experts):
        if isinstance(node, Weight) and _is_of_experts(node.buffer):
            for layer in node.origin.layers:
                by_layer[layer] += _slot_bytes(node.buffer, mesh)
    return list(by_layer.values())


def _is_of_experts(stack: Buffer) -> bool:
    return stack.axes[1].name == "slots"


def _slot_bytes(stack: Buffer, mesh: MeshShape) -> int:
    _, _, *matrix = stack.axes
    return Buffer(tuple(matrix), stack.dtype).shard_bytes(mesh)
