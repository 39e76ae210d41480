"""Routing as a Mosaic GPU kernel: a block to a token, with its experts spread over the lanes."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import mosaic
from moemesh.kernels.route.api import TINY, Replicas, RouteRule, merit_of


def route_on_gpu(
    logits: Array, rule: RouteRule, biases: Array | None, layer: Array | int, replicas: Replicas | None, version: str
) -> tuple[Array, Array]:
    tokens, experts = logits.shape

    def route(token: Array, layer_ref: Any, logits_ref: Any, biases_ref: Any, replicas_ref: Any, *results: Any) -> None:
        chosen_ref, weights_ref = results
        layer = layer_ref[0]
        row = mosaic.load_vector(logits_ref.at[token])  # [experts, padded]
        ids = mosaic.lane_indices(row.shape[0])
        scores = _scores(row, rule)
        merit = merit_of(row, scores, rule, None if biases is None else mosaic.load_vector(biases_ref.at[layer]))
        # NaN would equal no maximum, and so yield an id out of range.
        merit = jnp.where((ids < experts) & (merit == merit), merit, -jnp.inf)
        if rule.top_groups < rule.groups:
            merit = _keep_best_groups(merit, ids, rule, experts // rule.groups)
        chosen = []
        weights = []
        for _ in range(rule.top_k):
            _, best, merit, remaining = _take_best(merit, ids)
            weights.append(jnp.sum(jnp.where(ids == best, scores, 0.0)))
            chosen.append(best)
            ids = remaining
        if replicas is not None:
            chosen = [_slot_of(expert, token, tokens, layer, replicas_ref) for expert in chosen]
        factor = rule.scale / (sum(weights) + TINY) if rule.renormalize else rule.scale
        for rank in range(rule.top_k):
            chosen_ref[token, rank] = chosen[rank]
            weights_ref[token, rank] = weights[rank] * factor

    results = [jax.ShapeDtypeStruct((tokens, rule.top_k), dtype) for dtype in (jnp.int32, jnp.float32)]
    chosen, weights = mosaic.launch(route, results, blocks=tokens, version=version)(
        mosaic.scalar(layer),
        mosaic.pad_to_lanes(logits, -jnp.inf),
        None if biases is None else mosaic.pad_to_lanes(biases, 0),
        replicas and replace(replicas, device=mosaic.scalar(replicas.device), tokens=mosaic.scalar(replicas.tokens)),
    )
    return chosen, weights


def _slot_of(expert: Array, token: Array, share: int, layer: Array, refs: Any) -> Array:
    turn = lax.rem(refs.device[0] + token, refs.count[layer, expert])
    slot = refs.slots[layer, refs.first[layer, expert] + turn]
    before = lax.rem(refs.device[0], refs.shares) * share
    return jnp.where(before + token < refs.tokens[0], slot, -1)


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
