"""Routing as a Mosaic GPU kernel: a block to a token, with its experts spread over the lanes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moemesh.kernels import mosaic
from moemesh.kernels.route import TINY, RouteRule, merit_of


def route_on_gpu(logits: Array, rule: RouteRule, bias: Array | None, version: str) -> tuple[Array, Array]:
    tokens, experts = logits.shape

    def kernel(token: Array, logits_ref: Any, bias_ref: Any, experts_ref: Any, weights_ref: Any) -> None:
        row = mosaic.across_lanes(logits_ref[token])  # [experts, padded]
        ids = mosaic.lane_indices(row.shape[0])
        scores = _scores(row, rule)
        merit = merit_of(row, scores, rule, None if bias is None else mosaic.across_lanes(bias_ref[...]))
        # NaN would equal no maximum, and so yield an id out of range.
        merit = jnp.where((ids < experts) & (merit == merit), merit, -jnp.inf)
        if rule.top_groups < rule.groups:
            merit = _keep_best_groups(merit, ids, rule, experts // rule.groups)
        weights = []
        for rank in range(rule.top_k):
            _, best, merit, remaining = _take_best(merit, ids)
            weights.append(jnp.sum(jnp.where(ids == best, scores, 0.0)))
            experts_ref[token, rank], ids = best, remaining
        factor = rule.scale / (sum(weights) + TINY) if rule.renormalize else rule.scale
        for rank, weight in enumerate(weights):
            weights_ref[token, rank] = weight * factor

    results = [jax.ShapeDtypeStruct((tokens, rule.top_k), dtype) for dtype in (jnp.int32, jnp.float32)]
    chosen, weights = mosaic.launch(kernel, results, blocks=tokens, version=version)(
        mosaic.pad_to_lanes(logits, -jnp.inf),
        mosaic.pad_to_lanes(jnp.zeros(experts) if bias is None else bias, 0),
    )
    return chosen, weights


def _scores(logits: Array, rule: RouteRule) -> Array:
    if rule.score == "sigmoid":
        return 1 / (1 + jnp.exp(-logits))
    exponentials = jnp.exp(logits - jnp.max(logits))
    return exponentials / jnp.sum(exponentials)


def _take_best(merit: Array, ids: Array) -> tuple[Array, Array, Array, Array]:
    """The best merit and its lowest id, then both vectors with that entry struck out.

    Mosaic GPU has no argmax or sort. A struck entry gets an id above all others, so it loses every tie.
    """
    struck = ids.shape[0]
    top = jnp.max(merit)
    best = jnp.min(jnp.where(merit == top, ids, struck))
    return top, best, jnp.where(ids == best, -jnp.inf, merit), jnp.where(ids == best, struck, ids)


def _keep_best_groups(merit: Array, ids: Array, rule: RouteRule, group_size: int) -> Array:
    members = [(ids >= group * group_size) & (ids < (group + 1) * group_size) for group in range(rule.groups)]
    ratings = []
    for member in members:
        top, _, rest, _ = _take_best(jnp.where(member, merit, -jnp.inf), ids)
        ratings.append(top + jnp.max(rest))
    for group, (member, rating) in enumerate(zip(members, ratings, strict=True)):
        ahead = [other >= rating for other in ratings[:group]]
        ahead += [other > rating for other in ratings[group + 1 :]]
        is_kept = sum(is_ahead.astype(jnp.int32) for is_ahead in ahead) < rule.top_groups
        merit = jnp.where(member, merit + jnp.where(is_kept, 0.0, -jnp.inf), merit)
    return merit
