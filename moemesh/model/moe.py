"""The Mixture-of-Experts layer: route, send tokens to their experts, and sum the results."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.exchange import SumNorm
from moemesh.model.activations import read_activation
from moemesh.model.batch import LayerContext
from moemesh.model.blocks import FeedForward, FeedForwardOutput
from moemesh.model.config import Config
from moemesh.model.experts import STANDARD, ExpertNames, Experts
from moemesh.model.layers import Linear, RMSNorm, project
from moemesh.model.mlp import MLP
from moemesh.model.router import Router, Routing
from moemesh.model.weights import Scope
from moemesh.sharding.exchange import Exchange, own_share
from moemesh.sharding.mesh import Axis
from moemesh.sharding.tensor_group import columns_to_share, join_shares, sum_parts_and_shares


class _Payload(NamedTuple):
    """What travels with each token to its experts."""

    x: Array  # [rows, width]
    weights: Array  # float32 [rows, top_k]
    rank_ranges: Array | None  # int32 [rows], in a step with adapters


class Bottleneck(nnx.Module):
    """Kimi-K3's latent MoE: the routed experts work on a narrower vector, and that is what travels.

    Each device of a tensor group computes some columns of both projections.
    """

    def __init__(self, scope: Scope, config: Config) -> None:
        hidden = config.integer("hidden_size")
        self.width = config.integer("routed_expert_hidden_size")

        def projection(name: str, out: int, in_: int) -> Linear:
            return Linear(scope / name, Axis("gathered", out), Axis("whole", in_), quantize=False)

        self.down_proj = projection("routed_expert_down_proj", self.width, hidden)
        self.up_proj = projection("routed_expert_up_proj", hidden, self.width)
        has_norm = config.flag("latent_moe_use_norm", default=False)
        epsilon = config.positive("rms_norm_eps")
        self.norm = RMSNorm(scope / "routed_expert_norm", self.width, epsilon) if has_norm else nnx.data(None)
        self.wire_dtype = jnp.dtype(scope.target.dtype)

    def norm_of_sums(self, context: LayerContext) -> SumNorm | None:
        """The norm, if there is one, for the exchange to apply as it sums the experts' results."""
        if self.norm is None:
            return None
        return SumNorm(self.norm.weight[...], context.layer, self.norm.epsilon)

    def widen(self, share: Array, tokens: int, context: LayerContext) -> Array:
        """From this device's share of the tokens [share, width] to its columns of them all [tokens, columns]."""
        latent = join_shares(share, tokens, self.wire_dtype)  # [tokens, width]
        return self.up_proj(latent, context)


class SparseMoE(FeedForward):
    """Routed experts, with any shared experts beside them.

    The devices of a tensor group have the same tokens, so each routes and sends only its own share of them.

    Args:
        intermediate_size: of each expert.
        names: how checkpoints spell the routed experts.
        shared_experts: how many there are. They are stored and run as one wider MLP.
    """

    def __init__(
        self,
        scope: Scope,
        config: Config,
        router: Router,
        *,
        intermediate_size: int,
        names: ExpertNames = STANDARD,
        shared_experts: int = 0,
        bottleneck: Bottleneck | None = None,
    ) -> None:
        width = config.integer("hidden_size") if bottleneck is None else bottleneck.width
        self.router = router
        self.bottleneck = nnx.data(bottleneck)
        self.experts = Experts(scope, names, router.experts, width, intermediate_size, read_activation(config))

        shared = None
        if shared_experts:
            shared = MLP(scope / "shared_experts", config, intermediate_size * shared_experts)
            shared.down_proj.sums_parts = False  # one all-reduce sums it and joins the routed experts' shares
        self.shared = nnx.data(shared)
        self.scope = scope

    def __call__(self, x: Array, context: LayerContext) -> FeedForwardOutput:
        with jax.named_scope("route"):
            inputs, routing = self._route(x, context)  # inputs is [share, width]

        shared = None
        if self.shared is not None:
            with jax.named_scope("shared_expert"):
                shared = self.shared(x, context).hidden  # [tokens, hidden], this device's part of a sum

        routed, shared = self._run_experts(inputs, routing, shared, context)  # routed is [share, width]
        split_axis = 0  # the axis of the output that the tensor group's devices divide among them
        if self.bottleneck is not None:
            routed = self.bottleneck.widen(routed, len(x), context)  # [tokens, this device's columns]
            split_axis = 1

        dtype = self.scope.target.dtype
        if shared is None:
            hidden = join_shares(routed, x.shape[split_axis], dtype, split_axis)  # [tokens, hidden]
        else:
            hidden = sum_parts_and_shares(shared, routed, dtype, split_axis)  # [tokens, hidden]
        return FeedForwardOutput(hidden, routing.slots)

    def _route(self, x: Array, context: LayerContext) -> tuple[Array, Routing]:
        """Returns the experts' inputs and the routing, for this device's share of the tokens."""
        if self.bottleneck is None:
            inputs = own_share(x)  # [share, hidden]
            return inputs, self.router(x, context)

        logits, columns = project(x, context, self.router.gate, self.bottleneck.down_proj)
        inputs = columns_to_share(columns, self.bottleneck.width, self.scope.target.dtype)  # [share, width]
        return inputs, self.router.choose(logits, context)

    def _run_experts(
        self, x: Array, routing: Routing, shared: Array | None, context: LayerContext
    ) -> tuple[Array, Array | None]:
        """Returns the weighted sum over all devices' experts, and `shared`, which is computed while tokens travel."""
        target = self.scope.target
        adapters = context.batch.adapters

        def run_own_experts(local_slots: Array, arrived: _Payload) -> Array:
            return self.experts(arrived.x, local_slots, arrived.weights, arrived.rank_ranges, context)

        x = x.astype(target.dtype)
        rank_ranges = None
        if adapters is not None and adapters.ranges is not None:
            rank_ranges = own_share(adapters.ranges)  # [share]
        payload = _Payload(x, routing.weights, rank_ranges)

        version = context.batch.kernel_version(target.kernels.plan)
        exchange = Exchange(self.experts.slots_per_device, target.dtype, version, target.exchange, target.mesh.hosts)
        norm = None if self.bottleneck is None else self.bottleneck.norm_of_sums(context)
        return exchange(routing.slots, payload, run_own_experts, shared, norm)
