"""Moves experts between slots during a rebalance, with all their arrays and their adapters' factors."""

import itertools
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from moemesh.convert.matching import Binding
from moemesh.engine.live.move_program import lower_move, padded_rounds, scratch_for
from moemesh.engine.step.adapter_buffers import adapter_buffers
from moemesh.engine.step.compiler import Compiler
from moemesh.model.adapters import Factors
from moemesh.model.decoder import Decoder
from moemesh.model.matrix import matrices_of
from moemesh.model.weights import Buffer
from moemesh.sharding.mesh import owned, put
from moemesh.sharding.moves import split_move
from moemesh.sharding.placement import Placement


class StagedMoves(NamedTuple):
    """The arrays that a rebalance needs before its first move."""

    stacks: list[jax.Array]  # the experts' weights, in memory that the devices own
    expert_scratch: list[jax.Array]
    adapter_scratch: list[jax.Array]


class ExpertMover:
    """A rebalance calls `stage` on any thread, then `begin` and each `move_layer` between steps, and then `end`."""

    def __init__(self, model: Decoder, bindings: list[Binding], compiler: Compiler) -> None:
        self._compiler = compiler
        self._programs = compiler.programs
        self.weights = [binding.weight for binding in bindings if binding.experts is not None]
        # Layers of different formats are in different stacks. The weights that have the same layers move together.
        self._groups: dict[tuple[int, ...], list[int]] = {}
        for index, weight in enumerate(self.weights):
            self._groups.setdefault(weight.origin.layers, []).append(index)
        self._moe_layers = model.moe_layers
        self._routed_names = [matrix.name for matrix in matrices_of(model) if matrix.is_routed]
        self._expert_scratch: list[jax.Array] = []
        self._adapter_scratch: list[jax.Array] = []

        self._adapter_buffers: list[Buffer] = []
        all_buffers = adapter_buffers(model, self._programs.lora_rank)
        for name in self._routed_names:
            self._adapter_buffers += [all_buffers[name].a, all_buffers[name].b]

    def warm_up(self) -> None:
        """Compiles the moves."""
        if not self.weights:
            return
        self._compile_expert_moves()
        if self._programs.lora_rank:
            self._adapter_program()

    def stage(self, *, has_adapters: bool, is_owned: bool) -> StagedMoves:
        """Compiles and allocates what the moves need, so that no step waits for that.

        A CPU device that has adopted NumPy's memory would have to copy all of it at the first move. So such weights
        are copied here, unless `is_owned` says that the devices own them already.
        """
        self._compile_expert_moves()
        if has_adapters:
            self._adapter_program()

        expert_scratch = [self._blank_scratch(weight.buffer) for weight in self.weights]
        adapter_scratch = []
        if has_adapters:
            adapter_scratch = [self._blank_scratch(buffer) for buffer in self._adapter_buffers]

        stacks = [weight.get_value() for weight in self.weights]
        if not is_owned:
            stacks = [owned(stack) for stack in stacks]
        return StagedMoves(stacks, expert_scratch, adapter_scratch)

    def begin(self, staged: StagedMoves) -> None:
        """Gives the model the staged copies of its experts, and keeps the scratch for the moves."""
        for weight, stack in zip(self.weights, staged.stacks, strict=True):
            weight.set_value(stack)
        self._expert_scratch = staged.expert_scratch
        self._adapter_scratch = staged.adapter_scratch

    def move_layer(self, layer: int, old: np.ndarray, new: np.ndarray, factors: dict[str, Factors]) -> jax.Array:
        """Takes one layer from its `old` row of the placement to another, and updates `factors` in place.

        Returns a scalar that is ready once the devices have done so.
        """
        model_layer = self._moe_layers[layer]
        for part in split_move(old, new, self._programs.shape.devices):
            rounds = put(padded_rounds(part), self._programs.replicated)
            for layers, indices in self._groups.items():
                if model_layer in layers:
                    done = self._move_group(indices, layers.index(model_layer), rounds)
            if factors:
                done = self._move_factors(factors, layer, rounds)
        return done

    def move_all(self, old: Placement, new: Placement) -> None:
        """Takes every layer from one placement to another. The adapters' factors stay where they are."""
        for layer, (old_row, new_row) in enumerate(zip(old.physical_to_logical, new.physical_to_logical, strict=True)):
            if not np.array_equal(old_row, new_row):
                self.move_layer(layer, old_row, new_row, factors={})

    def end(self) -> None:
        """Frees the scratch."""
        self._expert_scratch = []
        self._adapter_scratch = []

    def close(self) -> None:
        """Lets go of the model's weights."""
        self.weights = []

    def _move_group(self, indices: list[int], entry: int, rounds: jax.Array) -> jax.Array:
        """Moves the experts in one entry of these weights' stacks."""
        stacks = [self.weights[index].get_value() for index in indices]
        scratch = [self._expert_scratch[index] for index in indices]
        device_entry = put(np.array(entry, np.int32), self._programs.replicated)
        stacks, scratch, done = self._expert_program(indices)(stacks, scratch, device_entry, rounds)
        for index, stack, room in zip(indices, stacks, scratch, strict=True):
            self.weights[index].set_value(stack)
            self._expert_scratch[index] = room
        return done

    def _move_factors(self, factors: dict[str, Factors], layer: int, rounds: jax.Array) -> jax.Array:
        stacks = []
        for name in self._routed_names:
            stacks += [factors[name].a, factors[name].b]
        move = self._adapter_program()
        device_layer = put(np.array(layer, np.int32), self._programs.replicated)
        stacks, self._adapter_scratch, done = move(stacks, self._adapter_scratch, device_layer, rounds)
        for name, (a, b) in zip(self._routed_names, itertools.batched(stacks, 2), strict=True):
            factors[name] = factors[name]._replace(a=a, b=b)
        return done

    def _blank_scratch(self, stack: Buffer) -> jax.Array:
        mesh_shape = self._programs.shape
        scratch = scratch_for(stack, mesh_shape)
        sharding = NamedSharding(self._programs.mesh, scratch.spec)
        shard = np.zeros(scratch.shard_shape(mesh_shape), scratch.dtype)
        whole_shape = scratch.abstract(mesh_shape).shape
        return owned(jax.make_array_from_callback(whole_shape, sharding, lambda _: shard))

    def _compile_expert_moves(self) -> None:
        for indices in self._groups.values():
            self._expert_program(indices)

    def _expert_program(self, indices: list[int]) -> jax.stages.Compiled:
        buffers = [self.weights[index].buffer for index in indices]
        name = "the move of experts" if len(self._groups) == 1 else f"the move of the experts' arrays {indices}"
        return self._compiler.get(name, lower_move, self._programs, buffers)

    def _adapter_program(self) -> jax.stages.Compiled:
        return self._compiler.get("the move of adapters", lower_move, self._programs, self._adapter_buffers)
