"""The program that moves experts between slots, in place."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moemesh.engine.step.programs import Programs, shardings_of
from moemesh.model.weights import Buffer
from moemesh.sharding.mesh import Axis, MeshShape
from moemesh.sharding.moves import MOST_ROUNDS, Part, move_experts


def scratch_for(buffer: Buffer, mesh: MeshShape) -> Buffer:
    """Room for what arrives of a stack of experts in one part. It is kept through a rebalance, as making it is slow."""
    _, _, *matrix = buffer.axes
    return Buffer((Axis("slots", MOST_ROUNDS * mesh.devices), *matrix), buffer.dtype)


def padded_rounds(part: Part) -> np.ndarray:
    """A part's rounds as the program takes them: [MOST_ROUNDS, 3, devices]."""
    rounds = np.full((MOST_ROUNDS, *part.rounds.shape[1:]), -1, np.int32)
    rounds[: len(part.rounds)] = part.rounds
    return rounds


def lower_move(programs: Programs, buffers: list[Buffer]) -> jax.stages.Lowered:
    """Carries out one part of a layer's move, in each of these stacks.

    The program consumes the stacks and their scratch. It returns both again, and a scalar to wait for.
    """

    def move(
        stacks: list[Array], scratch: list[Array], layer: Array, rounds: Array
    ) -> tuple[list[Array], list[Array], Array]:
        new_stacks = []
        new_scratch = []
        for stack, room in zip(stacks, scratch, strict=True):
            new_stack, new_room = move_experts(stack, room, layer, rounds)
            new_stacks.append(new_stack)
            new_scratch.append(new_room)
        return new_stacks, new_scratch, layer + 1

    mesh = programs.shape
    stacks = [programs.abstract(buffer) for buffer in buffers]
    scratch = [programs.abstract(scratch_for(buffer, mesh)) for buffer in buffers]
    layer = jax.ShapeDtypeStruct((), jnp.int32, sharding=programs.replicated)
    rounds = jax.ShapeDtypeStruct((MOST_ROUNDS, 3, mesh.devices), jnp.int32, sharding=programs.replicated)
    results = (shardings_of(stacks), shardings_of(scratch), programs.replicated)
    return programs.lower(move, (stacks, scratch, layer, rounds), results, donate=(0, 1))
