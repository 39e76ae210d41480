"""Routing: from a router's logits to each token's experts and their weights."""

from dataclasses import dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA
from moemesh.kernels.usage import record

TINY = 1e-20  # keeps renormalisation finite when every chosen sigmoid underflows


@dataclass(frozen=True)
class RouteRule:
    top_k: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True  # the chosen weights sum to one, before `scale`
    scale: float = 1.0
    # Experts come in equal groups, rated by their two best experts; only the best groups are chosen from.
    groups: int = 1
    top_groups: int = 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Replicas:
    """Where the experts are. Tokens take an expert's replicas in turn."""

    slots: Array  # int32 [layers, slots], sorted by their experts
    first: Array  # int32 [layers, experts]: where each one's slots start there
    count: Array  # int32 [layers, experts]
    device: Array  # int32 []: its number is the first token's turn, so that devices start with different replicas
    tokens: Array  # int32 []: those of the whole batch that are not padding
    shares: int = field(default=1, metadata={"static": True})  # consecutive devices that each route part of it


def route(logits: Array, rule: RouteRule, bias: Array | None = None, *, version: str = XLA) -> tuple[Array, Array]:
    """Chooses `rule.top_k` distinct experts for each token, best first; a tie goes to the lower id.

    Args:
        logits: float32 [tokens, experts].
        bias: float32 [experts], added to the scores to choose experts but not to weigh them.

    Returns:
        The experts, int32 [tokens, top_k], and their weights, float32 [tokens, top_k].
    """
    return route_to_slots(logits, rule, None if bias is None else bias[None], 0, None, version=version)


def route_to_slots(
    logits: Array,
    rule: RouteRule,
    biases: Array | None,
    layer: Array | int,
    replicas: Replicas | None,
    *,
    version: str = XLA,
) -> tuple[Array, Array]:
    """`route` for one layer of `biases` [layers, experts], giving a slot for each expert and -1 for padding."""
    record("route", version)
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.route.gpu import route_on_gpu

        return route_on_gpu(logits, rule, biases, layer, replicas, version)
    experts, weights = _route_in_xla(logits, rule, None if biases is None else biases[layer])
    if replicas is None:
        return experts, weights
    token = jnp.arange(len(experts))[:, None]
    turn = (replicas.device + token) % replicas.count[layer][experts]
    slots = replicas.slots[layer][replicas.first[layer][experts] + turn]
    before = replicas.device % replicas.shares * len(logits)  # the tokens in other devices' shares
    return jnp.where(before + token < replicas.tokens, slots, -1), weights


def _route_in_xla(logits: Array, rule: RouteRule, bias: Array | None) -> tuple[Array, Array]:
    scores = jax.nn.softmax(logits) if rule.score == "softmax" else jax.nn.sigmoid(logits)
    merit = merit_of(logits, scores, rule, bias)
    if rule.top_groups < rule.groups:
        grouped = merit.reshape(len(merit), rule.groups, -1)  # [tokens, groups, experts per group]
        _, best = lax.top_k(lax.top_k(grouped, 2)[0].sum(-1), rule.top_groups)
        allowed = (best[:, :, None] == jnp.arange(rule.groups)).any(1)  # [tokens, groups]
        merit = jnp.where(allowed[:, :, None], grouped, -jnp.inf).reshape(merit.shape)
    _, experts = lax.top_k(merit, rule.top_k)
    weights = jnp.take_along_axis(scores, experts, axis=1)
    if rule.renormalize:
        weights /= weights.sum(1, keepdims=True) + TINY
    return experts, weights * rule.scale


def merit_of(logits: Array, scores: Array, rule: RouteRule, bias: Array | None) -> Array:
    """What experts are ranked by. Logits rank as scores do, without the ties that rounding makes."""
    if bias is not None:
        return scores + bias
    return scores if rule.top_groups < rule.groups else logits
