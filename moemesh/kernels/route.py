"""Routing: from a router's logits to each token's experts and their weights."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA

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


def route(logits: Array, rule: RouteRule, bias: Array | None = None, *, version: str = XLA) -> tuple[Array, Array]:
    """Chooses `rule.top_k` distinct experts for each token, best first; a tie goes to the lower id.

    Args:
        logits: float32 [tokens, experts].
        bias: float32 [experts], added to the scores to choose experts but not to weigh them.

    Returns:
        The experts, int32 [tokens, top_k], and their weights, float32 [tokens, top_k].
    """
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.route_gpu import route_on_gpu

        return route_on_gpu(logits, rule, bias, version)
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
