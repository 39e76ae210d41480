"""Routing in plain JAX."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.route.base import TINY, Replicas, RouteRule, merit_of


def choose_experts(logits: Array, rule: RouteRule, bias: Array | None) -> tuple[Array, Array]:
    """From logits [tokens, experts] to the best experts and their weights, each [tokens, top_k]."""
    scores = jax.nn.softmax(logits) if rule.score == "softmax" else jax.nn.sigmoid(logits)
    merit = merit_of(logits, scores, rule, bias)
    if rule.limits_groups:
        merit = _keep_best_groups(merit, rule)

    _, experts = lax.top_k(merit, rule.top_k)
    weights = jnp.take_along_axis(scores, experts, axis=1)
    if rule.renormalize:
        weights /= weights.sum(1, keepdims=True) + TINY
    return experts, weights * rule.scale


def choose_replicas(experts: Array, layer: Array | int, replicas: Replicas) -> Array:
    """A slot for each of `experts` [tokens, top_k]; -1 for tokens that are padding."""
    token = jnp.arange(len(experts))[:, None]
    replica = (replicas.device + token) % replicas.count[layer][experts]
    slots_by_expert = replicas.slots[layer]
    slots = slots_by_expert[replicas.first[layer][experts] + replica]

    tokens_before = replicas.device % replicas.shares * len(experts)  # in other devices' shares
    return jnp.where(tokens_before + token < replicas.tokens, slots, -1)


def _keep_best_groups(merit: Array, rule: RouteRule) -> Array:
    """Sets the merit [tokens, experts] to -inf outside each token's best groups."""
    grouped = merit.reshape(len(merit), rule.groups, -1)  # [tokens, groups, experts per group]
    best_two, _ = lax.top_k(grouped, 2)
    _, best_groups = lax.top_k(best_two.sum(-1), rule.top_groups)  # [tokens, top_groups]
    is_kept = (best_groups[:, :, None] == jnp.arange(rule.groups)).any(1)  # [tokens, groups]
    return jnp.where(is_kept[:, :, None], grouped, -jnp.inf).reshape(merit.shape)
