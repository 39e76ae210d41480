"""The router, which chooses each token's experts and a physical slot for each of them."""

from dataclasses import replace
from typing import NamedTuple, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from moemesh.kernels.route import Replicas, RouteRule, route_to_slots
from moemesh.model.batch import LayerContext
from moemesh.model.config import Config
from moemesh.model.layers import Linear
from moemesh.model.weights import PlacementTable, Scope
from moemesh.sharding.exchange import own_share
from moemesh.sharding.mesh import ALL_DEVICES, TENSOR, Axis

MAX_EXPERTS = 16384


class Routing(NamedTuple):
    """Where this device's share of the tokens goes."""

    slots: Array  # int32 [share, top_k]; -1 for padding
    weights: Array  # float32 [share, top_k]


class Router(nnx.Module):
    """With `selection_bias`, a learned bias shifts which experts are chosen, but not their weights."""

    def __init__(self, scope: Scope, config: Config, rule: RouteRule, *, selection_bias: bool = False) -> None:
        num_experts = config.integer("num_experts", "num_local_experts", "n_routed_experts", high=MAX_EXPERTS)
        _check_rule(rule, num_experts, config)
        experts = Axis("experts", num_experts)
        hidden = Axis("hidden", config.integer("hidden_size"))

        dtype = jnp.float32 if config.fields.get("moe_router_dtype") == "float32" else None
        self.gate = Linear(scope, experts, hidden, dtype=dtype, quantize=False)
        bias = None
        if selection_bias:
            bias = scope.weight("e_score_correction_bias", experts, dtype=jnp.float32, published=jnp.float32)
        self.bias = nnx.data(bias)
        self.replicas = nnx.List(_placement_tables(scope, experts))

        self.rule = rule
        self.experts = num_experts
        self.version = scope.target.kernels.route

    @classmethod
    def sigmoid(cls, scope: Scope, config: Config) -> Self:
        """DeepSeek-V3's router, in its own spelling or in Kimi's."""
        config.require(scoring_func="sigmoid", moe_router_activation_func="sigmoid", topk_method="noaux_tc")
        rule = RouteRule(
            config.integer("num_experts_per_token", "num_experts_per_tok"),
            "sigmoid",
            renormalize=config.flag("moe_renormalize", "norm_topk_prob", default=True),
            scale=config.number("routed_scaling_factor"),
            groups=config.integer("num_expert_group", "n_group", default=1),
            top_groups=config.integer("topk_group", default=1),
        )
        if not config.flag("use_grouped_topk", default=True):
            rule = replace(rule, groups=1, top_groups=1)
        return cls(scope, config, rule, selection_bias=True)

    def __call__(self, x: Array, context: LayerContext) -> Routing:
        """Routes this device's share of x [tokens, hidden]."""
        logits = self.gate(x, context)  # [tokens, experts]
        return self.choose(logits, context)

    def choose(self, logits: Array, context: LayerContext) -> Routing:
        """Routes from the gate's logits [tokens, experts], for a caller that has computed them itself."""
        slots_by_expert, first_replica, replica_count = (table[...] for table in self.replicas)
        device = lax.axis_index(ALL_DEVICES)
        tp = lax.axis_size(TENSOR)
        replicas = Replicas(slots_by_expert, first_replica, replica_count, device, context.batch.size, tp)
        biases = None if self.bias is None else self.bias[...]  # [layers, experts]

        own_logits = own_share(logits)  # [share, experts]
        version = context.batch.kernel_version(self.version)
        slots, weights = route_to_slots(own_logits, self.rule, biases, context.layer, replicas, version=version)
        return Routing(slots, weights)


def _check_rule(rule: RouteRule, num_experts: int, config: Config) -> None:
    # A group is scored by its best two experts.
    are_groups_too_small = rule.groups > 1 and num_experts < 2 * rule.groups
    if rule.top_groups > rule.groups or num_experts % rule.groups or are_groups_too_small:
        raise config.error(f"cannot choose {rule.top_groups} of {rule.groups} equal groups of {num_experts} experts")

    candidates = num_experts // rule.groups * rule.top_groups
    if rule.top_k > candidates:
        raise config.error(f"cannot choose {rule.top_k} experts per token from {candidates}")


def _placement_tables(scope: Scope, experts: Axis) -> list[PlacementTable]:
    """Declares the three arrays of `replica_lookup`: the slots by expert, and each expert's first and its count."""
    all_slots = Axis("all_slots", scope.target.slots(experts.size))
    tables = []
    for index, axis in enumerate([all_slots, experts, experts]):
        buffer = scope.buffer(axis, dtype=jnp.int32)
        tables.append(PlacementTable(buffer.abstract(scope.target.mesh), buffer=buffer, index=index))
    return tables
