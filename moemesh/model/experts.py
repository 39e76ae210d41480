"""The routed experts that one device holds."""

from dataclasses import dataclass

from flax import nnx
from jax import Array

from moemesh.kernels.experts import Choices, ExpertStacks, expert_sum
from moemesh.model.batch import Site
from moemesh.model.matrix import Matrix, multiply
from moemesh.model.mlp import Activation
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
        outer_axis = Axis("hidden", outer)
        inner_axis = Axis("expert_ffn", inner)
        gate, up, down = names.sources(scope)
        self.gate_proj = Matrix(scope, gate, slots, inner_axis, outer_axis)
        self.up_proj = Matrix(scope, up, slots, inner_axis, outer_axis)
        self.down_proj = Matrix(scope, down, slots, outer_axis, inner_axis)
        self.slots_per_device = slots.shard_size(scope.target.mesh)
        self.activation = activation
        self.width = outer
        self.devices = scope.target.mesh.devices

    def __call__(self, x: Array, slots: Array, weights: Array, rank_ranges: Array | None, site: Site) -> Array:
        """The weighted sum of this device's experts for each row of x [rows, width].

        Args:
            slots: int32 [rows, top_k], counted from this device's first; -1 for an expert elsewhere.
            weights: float32 [rows, top_k].
            rank_ranges: int32 [rows], of the rows' adapters.
        """
        adapters = site.batch.adapters
        matrices = self.gate_proj, self.up_proj, self.down_proj

        def run_sorted(rows: Array, sizes: Array) -> Array:
            own_adapters = adapters and adapters._replace(ranges=None if rank_ranges is None else rank_ranges[rows])
            inner = self.activation(*multiply(x[rows], matrices[:2], site.layer, sizes, own_adapters))
            return multiply(inner, matrices[2:], site.layer, sizes, own_adapters)[0]

        # Adapters add to each product, so the three matmuls then stay apart.
        is_adapted = adapters is not None and any(matrix.name in adapters.factors for matrix in matrices)
        stacks = ExpertStacks(self.gate_proj.stack, self.up_proj.stack, self.down_proj.stack, self.activation)
        return expert_sum(
            x,
            Choices(slots, weights),
            stacks,
            site.layer,
            devices=self.devices,
            run_sorted=run_sorted if is_adapted or len({matrix.version for matrix in matrices}) > 1 else None,
            version=self.gate_proj.version,
            is_training=site.batch.is_training,
        )
