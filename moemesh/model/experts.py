"""The routed experts that one device holds."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from moemesh.kernels.matmul import grouped_matmul
from moemesh.model.feed_forward import Activation
from moemesh.model.matrix import Matrix
from moemesh.model.weights import Scope, Source
from moemesh.sharding.mesh import Axis


@dataclass(frozen=True)
class ExpertNames:
    """How checkpoints spell a family's experts: one by one, and fused with the gate's rows first."""

    separate: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    fused: tuple[tuple[str, str], ...] = (("experts.gate_up_proj", "experts.down_proj"),)

    def sources(self, scope: Scope) -> tuple[list[Source], list[Source], list[Source]]:
        gate, up, down = (scope.sources(f"experts.{{expert}}.{name}.weight") for name in self.separate)
        for gate_up_name, down_name in self.fused:
            gate += scope.sources(gate_up_name, part=0, parts=2)
            up += scope.sources(gate_up_name, part=1, parts=2)
            down += scope.sources(down_name)
        return gate, up, down


NUMBERED = ExpertNames(separate=("w1", "w3", "w2"))


class Experts(nnx.Module):
    def __init__(
        self, scope: Scope, names: ExpertNames, count: int, outer: int, inner: int, activation: Activation
    ) -> None:
        slots = Axis("slots", scope.target.slots(count))
        outer_axis, inner_axis = Axis("hidden", outer), Axis("expert_ffn", inner)
        gate, up, down = names.sources(scope)
        self.gate_proj = Matrix(scope, gate, slots, inner_axis, outer_axis)
        self.up_proj = Matrix(scope, up, slots, inner_axis, outer_axis)
        self.down_proj = Matrix(scope, down, slots, outer_axis, inner_axis)
        self.slots_per_device = slots.shard_size(scope.target.mesh)
        self.activation = activation
        self.version = scope.target.kernels.grouped_matmul

    def __call__(self, x: Array, slots: Array, weights: Array, layer: Array | int) -> Array:
        """The weighted sum of this device's experts for each row of x [rows, width].

        Args:
            slots: int32 [rows, top_k], counted from this device's first; -1 for an expert elsewhere.
            weights: float32 [rows, top_k].
        """
        rows, top_k = slots.shape
        keys = jnp.where(slots < 0, self.slots_per_device, slots).ravel()
        order = jnp.argsort(keys)  # of the pairs (row, rank), by slot, with those for other devices last
        sizes = jnp.zeros(self.slots_per_device, jnp.int32).at[keys].add(1, mode="drop")
        sorted_x = x[order[: rows * min(top_k, self.slots_per_device)] // top_k]

        stacks = [self.gate_proj.stack, self.up_proj.stack]
        inner = self.activation(*grouped_matmul(sorted_x, stacks, layer, sizes, version=self.version))
        (y,) = grouped_matmul(inner, [self.down_proj.stack], layer, sizes, version=self.version)

        # Gathering in the order of top-k fixes the order of the sum, which a scatter-add would not.
        place = jnp.zeros_like(order).at[order].set(lax.iota(jnp.int32, len(order)), unique_indices=True)
        place = place.reshape(rows, top_k)
        total = jnp.zeros((rows, y.shape[1]), jnp.float32)
        for rank in range(top_k):
            total += jnp.where(slots[:, rank, None] >= 0, weights[:, rank, None] * y[place[:, rank]], 0)
        return total
