"""The Mixture-of-Experts layer: route, send tokens to their experts, and sum the results."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.kernels.exchange import SumNorm
from moemesh.model.batch import Site
from moemesh.model.config import Config
from moemesh.model.experts import ExpertNames, Experts
from moemesh.model.layers import Linear, RMSNorm, project
from moemesh.model.mlp import FeedForward, read_activation
from moemesh.model.router import Router
from moemesh.model.weights import Scope
from moemesh.sharding.exchange import Exchange, own_share
from moemesh.sharding.mesh import Axis
from moemesh.sharding.tensor_group import columns_to_share, join_shares, sum_parts_and_shares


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

    def norm_of_sums(self, site: Site) -> SumNorm | None:
        """The exchange applies it as it sums the experts' results."""
        return None if self.norm is None else SumNorm(self.norm.weight[...], site.layer, self.norm.epsilon)

    def widen(self, share: Array, tokens: int, site: Site) -> Array:
        """From this device's share of the tokens [share, width] to its columns of them all [tokens, columns]."""
        return self.up_proj(join_shares(share, tokens, self.wire_dtype), site)


class SparseMoE(nnx.Module):
    def __init__(
        self,
        scope: Scope,
        config: Config,
        router: Router,
        *,
        width: int,
        names: ExpertNames | None = None,
        shared_experts: int = 0,
        bottleneck: Bottleneck | None = None,
    ) -> None:
        outer = bottleneck.width if bottleneck else config.integer("hidden_size")
        self.router = router
        self.bottleneck = nnx.data(bottleneck)
        self.experts = Experts(scope, names or ExpertNames(), router.experts, outer, width, read_activation(config))
        self.shared = nnx.data(
            FeedForward(scope / "shared_experts", config, width * shared_experts) if shared_experts else None
        )
        if self.shared is not None:
            self.shared.down_proj.sums_parts = False  # one all-reduce sums it and joins the routed experts' shares
        self.scope = scope

    def __call__(self, x: Array, site: Site) -> tuple[Array, Array]:
        """The output, and the slots that this device's share of the tokens went to."""
        dtype = self.scope.target.dtype
        with jax.named_scope("route"):
            inputs, slots, weights = self._route(x, site)
        with jax.named_scope("shared_expert"):
            shared = None if self.shared is None else self.shared(x, site)
        share, shared = self._run_experts(inputs, slots, weights, shared, site)
        axis = 0  # of the output, that the tensor group's shares divide
        if self.bottleneck is not None:
            share = self.bottleneck.widen(share, len(x), site)
            axis = 1
        if shared is None:
            return join_shares(share, x.shape[axis], dtype, axis), slots
        return sum_parts_and_shares(shared, share, dtype, axis), slots

    def _route(self, x: Array, site: Site) -> tuple[Array, Array, Array]:
        """For this device's share of the tokens: the experts' inputs, their slots and their weights."""
        if self.bottleneck is None:
            return own_share(x), *self.router(x, site)
        logits, columns = project(x, site, self.router.gate, self.bottleneck.down_proj)
        inputs = columns_to_share(columns, self.bottleneck.width, self.scope.target.dtype)
        return inputs, *self.router.choose(logits, site)

    def _run_experts(
        self, x: Array, slots: Array, weights: Array, shared: Array | None, site: Site
    ) -> tuple[Array, Array | None]:
        """The weighted sum over all devices' experts; and `shared`, which is computed while the tokens travel."""
        target = self.scope.target
        ranges = site.batch.adapters.ranges if site.batch.adapters else None

        def run_own_experts(local_slots: Array, payloads: tuple[Array, Array, Array | None]) -> Array:
            return self.experts(payloads[0], local_slots, *payloads[1:], site)

        version = site.version(target.kernels.plan)
        exchange = Exchange(self.experts.slots_per_device, target.dtype, version, target.exchange, target.mesh.hosts)
        payloads = x.astype(target.dtype), weights, None if ranges is None else own_share(ranges)
        norm = None if self.bottleneck is None else self.bottleneck.norm_of_sums(site)
        return exchange(slots, payloads, run_own_experts, shared, norm)
