"""The routed experts that one device holds."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from moemesh.model.batch import Site
from moemesh.model.feed_forward import Activation
from moemesh.model.matrix import Matrix, multiply
from moemesh.model.weights import Scope, Source
from moemesh.sharding.mesh import Axis

PASS_MARGIN = 2  # a pass holds this many times the pairs that even routing would bring to a device
SMALLEST_PASS = 64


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
        self.activation, self.width, self.devices = activation, outer, scope.target.mesh.devices

    def __call__(self, x: Array, slots: Array, weights: Array, rank_ranges: Array | None, site: Site) -> Array:
        """The weighted sum of this device's experts for each row of x [rows, width].

        Args:
            slots: int32 [rows, top_k], counted from this device's first; -1 for an expert elsewhere.
            weights: float32 [rows, top_k].
            rank_ranges: int32 [rows], of the rows' adapters.
        """
        (rows, top_k), adapters, layer = slots.shape, site.batch.adapters, site.layer
        keys = jnp.where(slots < 0, self.slots_per_device, slots).ravel()
        order = jnp.argsort(keys)  # of the pairs (row, rank), by slot, with those for other devices last
        places = jnp.zeros_like(order).at[order].set(lax.iota(jnp.int32, len(order)), unique_indices=True)
        places = jnp.where(slots < 0, -1, places.reshape(rows, top_k))
        ends = jnp.cumsum(jnp.zeros(self.slots_per_device, jnp.int32).at[keys].add(1, mode="drop"))

        # Every pair could be for this device, but few are. Sizing a pass for all would waste most of its work.
        most = rows * min(top_k, self.slots_per_device)
        size = (
            most
            if site.batch.is_training
            else min(max(PASS_MARGIN * rows * top_k // self.devices, SMALLEST_PASS), most)
        )

        def add_pass(number: Array | int, total: Array) -> Array:
            first = number * size
            sizes = jnp.diff(jnp.clip(ends - first, 0, size), prepend=0)
            own = lax.dynamic_slice_in_dim(jnp.pad(order, (0, -most % size)), first, size) // top_k
            own_adapters = adapters and adapters._replace(ranges=None if rank_ranges is None else rank_ranges[own])
            inner = self.activation(*multiply(x[own], [self.gate_proj, self.up_proj], layer, sizes, own_adapters))
            (y,) = multiply(inner, [self.down_proj], layer, sizes, own_adapters)
            # Gathering in the order of top-k fixes the order of the sum, which a scatter-add would not.
            for place, weight in zip((places - first).T, weights.T, strict=True):
                is_here = (place >= 0) & (place < size)
                total += jnp.where(is_here[:, None], weight[:, None] * y[jnp.where(is_here, place, 0)], 0)
            return total

        zeros = jnp.zeros(x.shape, jnp.float32)
        return add_pass(0, zeros) if size == most else lax.fori_loop(0, -(-ends[-1] // size), add_pass, zeros)
