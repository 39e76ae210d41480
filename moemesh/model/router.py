"""The router, which chooses each token's experts and a physical slot for each of them."""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from moemesh.kernels.route import Replicas, RouteRule, route_to_slots
from moemesh.model.batch import Site
from moemesh.model.config import Config
from moemesh.model.layers import Linear
from moemesh.model.weights import PlacementTable, Scope
from moemesh.sharding.exchange import own_share
from moemesh.sharding.mesh import ALL_DEVICES, TENSOR, Axis

MAX_EXPERTS = 16384


class Router(nnx.Module):
    def __init__(self, scope: Scope, config: Config, rule: RouteRule, *, selection_bias: bool = False) -> None:
        count = config.integer("num_experts", "num_local_experts", "n_routed_experts", high=MAX_EXPERTS)
        if rule.top_groups > rule.groups or count % rule.groups or (rule.groups > 1 and count < 2 * rule.groups):
            raise config.error(f"cannot choose {rule.top_groups} of {rule.groups} equal groups of {count} experts")
        if rule.top_k > (open_to := count // rule.groups * rule.top_groups):
            raise config.error(f"cannot choose {rule.top_k} experts per token from {open_to}")
        experts = Axis("experts", count)
        hidden = Axis("hidden", config.integer("hidden_size"))
        dtype = jnp.float32 if config.fields.get("moe_router_dtype") == "float32" else None
        self.gate = Linear(scope, experts, hidden, dtype=dtype, quantize=False)
        self.bias = nnx.data(
            scope.weight("e_score_correction_bias", experts, dtype=jnp.float32, published=jnp.float32)
            if selection_bias
            else None
        )
        axes = Axis("all_slots", scope.target.slots(count)), experts, experts
        buffers = [scope.buffer(axis, dtype=jnp.int32) for axis in axes]
        self.replicas = nnx.List(
            [PlacementTable(b.abstract(scope.target.mesh), buffer=b, index=i) for i, b in enumerate(buffers)]
        )
        self.rule = rule
        self.experts = count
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

    def __call__(self, x: Array, site: Site) -> tuple[Array, Array]:
        """Slots and weights [this device's share of the tokens, top_k]. Padding gets the slot -1."""
        return self.choose(self.gate(x, site), site)

    def choose(self, logits: Array, site: Site) -> tuple[Array, Array]:
        """The same from the gate's logits [tokens, experts]."""
        slots, first, count = (table[...] for table in self.replicas)
        replicas = Replicas(slots, first, count, lax.axis_index(ALL_DEVICES), site.batch.size, lax.axis_size(TENSOR))
        biases = None if self.bias is None else self.bias[...]
        return route_to_slots(
            own_share(logits), self.rule, biases, site.layer, replicas, version=site.version(self.version)
        )
