"""The functions that a router calls."""

from jax import Array

from moemesh.kernels import usage
from moemesh.kernels.route import xla
from moemesh.kernels.route.base import Replicas, RouteRule
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA, KernelVersion


def route(
    logits: Array, rule: RouteRule, bias: Array | None = None, *, version: KernelVersion = XLA
) -> tuple[Array, Array]:
    """Chooses `rule.top_k` distinct experts for each token, best first; a tie goes to the lower id.

    Args:
        logits: float32 [tokens, experts].
        bias: float32 [experts], added to the scores to choose experts but not to weigh them.

    Returns:
        The experts, int32 [tokens, top_k], and their weights, float32 [tokens, top_k].
    """
    biases = None if bias is None else bias[None]
    return route_to_slots(logits, rule, biases, layer=0, replicas=None, version=version)


def route_to_slots(
    logits: Array,
    rule: RouteRule,
    biases: Array | None,
    layer: Array | int,
    replicas: Replicas | None,
    *,
    version: KernelVersion = XLA,
) -> tuple[Array, Array]:
    """As `route`, for one layer of `biases` [layers, experts].

    With `replicas`, it returns a slot of each expert in place of its id, and -1 for tokens that are padding.
    """
    usage.record("route", version)
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.route import gpu

        return gpu.route_to_slots(logits, rule, biases, layer, replicas, version)

    bias = None if biases is None else biases[layer]
    experts, weights = xla.choose_experts(logits, rule, bias)
    if replicas is None:
        return experts, weights
    return xla.choose_replicas(experts, layer, replicas), weights
