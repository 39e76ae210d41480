"""Routing as a Mosaic GPU kernel: a block to a token, with its experts spread over the lanes."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import mosaic
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.route.base import TINY, Replicas, RouteRule, merit_of
from moemesh.kernels.selection import KernelVersion


def route_to_slots(
    logits: Array,
    rule: RouteRule,
    biases: Array | None,
    layer: Array | int,
    replicas: Replicas | None,
    version: KernelVersion,
) -> tuple[Array, Array]:
    """See `api.route_to_slots`."""
    tokens, experts = logits.shape

    def route(
        token: Array,
        layer_ref: Ref,
        logits_ref: Ref,  # [tokens, experts in whole lanes]
        biases_ref: Ref | None,  # [layers, experts in whole lanes]
        replica_refs: Replicas | None,
        chosen_ref: Ref,  # out: [tokens, top_k]
        weights_ref: Ref,  # out: [tokens, top_k]
    ) -> None:
        layer = layer_ref[0]
        own_logits = mosaic.load_vector(logits_ref.at[token])
        ids = mosaic.lane_indices(own_logits.shape[0])
        scores = _scores(own_logits, rule)
        bias = None if biases_ref is None else mosaic.load_vector(biases_ref.at[layer])
        merit = merit_of(own_logits, scores, rule, bias)
        # NaN would equal no maximum, and so yield an id out of range.
        merit = jnp.where((ids < experts) & (merit == merit), merit, -jnp.inf)
        if rule.limits_groups:
            merit = _keep_best_groups(merit, ids, rule, experts // rule.groups)

        chosen, weights = _top_k(merit, ids, scores, rule.top_k)
        if replica_refs is not None:
            chosen = [_slot_of(expert, token, tokens, layer, replica_refs) for expert in chosen]

        factor = rule.scale / (sum(weights) + TINY) if rule.renormalize else rule.scale
        for rank in range(rule.top_k):
            chosen_ref[token, rank] = chosen[rank]
            weights_ref[token, rank] = weights[rank] * factor

    layer = mosaic.scalar(layer)
    logits = mosaic.pad_to_lanes(logits, -jnp.inf)
    if biases is not None:
        biases = mosaic.pad_to_lanes(biases, 0)
    if replicas is not None:
        replicas = replace(replicas, device=mosaic.scalar(replicas.device), tokens=mosaic.scalar(replicas.tokens))

    shape = (tokens, rule.top_k)
    results = [jax.ShapeDtypeStruct(shape, jnp.int32), jax.ShapeDtypeStruct(shape, jnp.float32)]
    kernel = mosaic.launch(route, results, blocks=tokens, version=version)
    chosen, weights = kernel(layer, logits, biases, replicas)
    return chosen, weights


def _scores(logits: Array, rule: RouteRule) -> Array:
    if rule.score == "sigmoid":
        return 1 / (1 + jnp.exp(-logits))
    exponentials = jnp.exp(logits - jnp.max(logits))
    return exponentials / jnp.sum(exponentials)


def _top_k(merit: Array, ids: Array, scores: Array, top_k: int) -> tuple[list[Array], list[Array]]:
    """The ids of the best experts, and their scores, as scalars."""
    chosen = []
    weights = []
    for _ in range(top_k):
        best = _take_best(merit, ids)
        weights.append(jnp.sum(jnp.where(ids == best.expert, scores, 0.0)))
        chosen.append(best.expert)
        merit = best.remaining_merit
        ids = best.remaining_ids
    return chosen, weights


class _Best(NamedTuple):
    """The best entry of a vector, and what remains when that entry is struck out."""

    merit: Array
    expert: Array  # the lowest id that has this merit
    remaining_merit: Array
    remaining_ids: Array


def _take_best(merit: Array, ids: Array) -> _Best:
    """Mosaic GPU has no argmax or sort. A struck entry gets an id above all others, so it loses every tie."""
    struck_id = ids.shape[0]
    top = jnp.max(merit)
    expert = jnp.min(jnp.where(merit == top, ids, struck_id))
    remaining_merit = jnp.where(ids == expert, -jnp.inf, merit)
    remaining_ids = jnp.where(ids == expert, struck_id, ids)
    return _Best(top, expert, remaining_merit, remaining_ids)


def _keep_best_groups(merit: Array, ids: Array, rule: RouteRule, group_size: int) -> Array:
    """Sets the merit to -inf outside the best groups. A tie goes to the lower group."""
    masks = [(ids >= group * group_size) & (ids < (group + 1) * group_size) for group in range(rule.groups)]
    ratings = []
    for is_member in masks:
        best = _take_best(jnp.where(is_member, merit, -jnp.inf), ids)
        ratings.append(best.merit + jnp.max(best.remaining_merit))

    for group, is_member in enumerate(masks):
        ahead = [other >= ratings[group] for other in ratings[:group]]
        ahead += [other > ratings[group] for other in ratings[group + 1 :]]
        groups_ahead = sum(is_ahead.astype(jnp.int32) for is_ahead in ahead)
        penalty = jnp.where(groups_ahead < rule.top_groups, 0.0, -jnp.inf)
        merit = jnp.where(is_member, merit + penalty, merit)
    return merit


def _slot_of(expert: Array, token: Array, tokens_per_device: int, layer: Array, refs: Replicas) -> Array:
    """The slot of the replica whose turn it is; -1 if the token is padding."""
    replica = lax.rem(refs.device[0] + token, refs.count[layer, expert])
    slot = refs.slots[layer, refs.first[layer, expert] + replica]
    tokens_before = lax.rem(refs.device[0], refs.shares) * tokens_per_device
    return jnp.where(tokens_before + token < refs.tokens[0], slot, -1)
