"""The Mixture-of-Experts layer: route, send tokens to their experts, and sum the results."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moemesh.model.batch import Site
from moemesh.model.config import Config
from moemesh.model.experts import ExpertNames, Experts
from moemesh.model.feed_forward import FeedForward, read_activation
from moemesh.model.layers import Linear, RMSNorm
from moemesh.model.router import Router
from moemesh.model.weights import Scope
from moemesh.sharding.exchange import exchange, join_shares, own_share
from moemesh.sharding.mesh import Axis


class Bottleneck(nnx.Module):
    """Kimi-K3's latent MoE: the routed experts work on a narrower vector, and that is what travels."""

    def __init__(self, scope: Scope, config: Config) -> None:
        hidden, self.width = config.integer("hidden_size"), config.integer("routed_expert_hidden_size")

        def projection(name: str, out: int, in_: int) -> Linear:
            return Linear(scope / name, Axis("gathered", out), Axis("whole", in_), quantize=False)

        self.down_proj = projection("routed_expert_down_proj", self.width, hidden)
        self.up_proj = projection("routed_expert_up_proj", hidden, self.width)
        has_norm, epsilon = config.flag("latent_moe_use_norm", default=False), config.positive("rms_norm_eps")
        self.norm = RMSNorm(scope / "routed_expert_norm", self.width, epsilon) if has_norm else nnx.data(None)

    def widen(self, y: Array, site: Site) -> Array:
        return self.up_proj(y if self.norm is None else self.norm(y, site), site)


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
        self.router, self.bottleneck = router, nnx.data(bottleneck)
        self.experts = Experts(scope, names or ExpertNames(), router.experts, outer, width, read_activation(config))
        self.shared = nnx.data(
            FeedForward(scope / "shared_experts", config, width * shared_experts) if shared_experts else None
        )
        self.scope = scope

    def __call__(self, x: Array, site: Site) -> tuple[Array, Array]:
        """The output, and the slots that this device's share of the tokens went to."""
        with jax.named_scope("route"):
            slots, weights = self.router(x, site)
        if self.bottleneck is None:
            y = self._routed(x, slots, weights, site)
        else:
            y = self.bottleneck.widen(self._routed(self.bottleneck.down_proj(x, site), slots, weights, site), site)
        return y if self.shared is None else y + self.shared(x, site), slots

    def _routed(self, x: Array, slots: Array, weights: Array, site: Site) -> Array:
        """The weighted sum over all devices' experts, the same on every device of the tensor group."""
        target, ranges = self.scope.target, site.batch.adapters.ranges if site.batch.adapters else None

        def run_experts(local_slots: Array, payloads: tuple[Array, Array, Array | None]) -> Array:
            return self.experts(payloads[0], local_slots, *payloads[1:], site)

        share = exchange(
            slots,
            (own_share(x).astype(target.dtype), weights, None if ranges is None else own_share(ranges)),
            run_experts,
            slots_per_device=self.experts.slots_per_device,
            wire_dtype=jnp.dtype(target.dtype),
            plan_version=target.kernels.plan,
            kind=target.exchange,
        )
        return join_shares(share, len(x))
