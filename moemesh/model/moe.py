"""The Mixture-of-Experts layer: route, send tokens to their experts, and sum the results."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.route import RouteRule, route
from moemesh.model.batch import Site
from moemesh.model.config import Config
from moemesh.model.experts import ExpertNames, Experts
from moemesh.model.feed_forward import read_activation
from moemesh.model.layers import Linear
from moemesh.model.weights import PlacementTable, Scope, Source
from moemesh.sharding.exchange import choose_replicas, exchange, join_shares, own_share
from moemesh.sharding.mesh import Axis

MAX_EXPERTS = 16384


class Router(nnx.Module):
    """Chooses each token's experts, and a physical slot for each of them."""

    def __init__(self, scope: Scope, config: Config, rule: RouteRule, names: tuple[str, ...] = ("gate",)) -> None:
        count = config.integer("num_experts", "num_local_experts", high=MAX_EXPERTS)
        if rule.top_k > count:
            raise config.error(f"cannot choose {rule.top_k} experts per token from {count}")
        experts, hidden = Axis("experts", count), Axis("hidden", config.integer("hidden_size"))
        other_names = [Source(scope.name(f"{name}.weight")) for name in names[1:]]
        self.gate = Linear(scope / names[0], experts, hidden, also=other_names)
        axes = Axis("all_slots", scope.target.slots(count)), experts, experts
        buffers = [scope.buffer(axis, dtype=jnp.int32) for axis in axes]
        self.replicas = nnx.List(
            [PlacementTable(b.abstract(scope.target.mesh), buffer=b, index=i) for i, b in enumerate(buffers)]
        )
        self.rule, self.experts, self.version = rule, count, scope.target.kernels.route

    def __call__(self, x: Array, site: Site) -> tuple[Array, Array]:
        """Slots and weights [this device's share of the tokens, top_k]. Padding gets the slot -1."""
        experts, weights = route(own_share(self.gate(x, site)), self.rule, version=self.version)
        slots = choose_replicas(experts, *(table[site.layer] for table in self.replicas))
        is_token = own_share(jnp.arange(len(x)) < site.batch.size)
        return jnp.where(is_token[:, None], slots, -1), weights


class SparseMoE(nnx.Module):
    def __init__(
        self, scope: Scope, config: Config, router: Router, *, width: int, names: ExpertNames | None = None
    ) -> None:
        hidden = config.integer("hidden_size")
        self.router = router
        self.experts = Experts(scope, names or ExpertNames(), router.experts, hidden, width, read_activation(config))
        self.scope = scope

    def __call__(self, x: Array, site: Site) -> Array:
        target = self.scope.target
        with jax.named_scope("route"):
            slots, weights = self.router(x, site)

        def run_experts(local_slots: Array, payloads: tuple[Array, Array]) -> Array:
            arrived, arrived_weights = payloads
            return self.experts(arrived, local_slots, arrived_weights, site.layer)

        share = exchange(
            slots,
            (own_share(x).astype(target.dtype), weights),
            run_experts,
            slots_per_device=self.experts.slots_per_device,
            wire_dtype=jnp.dtype(target.dtype),
            plan_version=target.kernels.plan,
        )
        return join_shares(share, len(x))
