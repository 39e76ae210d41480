"""Routing: from a router's logits to each token's experts and their weights."""

from moemesh.kernels.route.api import Replicas, RouteRule, route, route_to_slots

__all__ = ["Replicas", "RouteRule", "route", "route_to_slots"]
