"""Trials of routing."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from moemesh.kernels.route import Replicas, RouteRule, route_to_slots
from moemesh.kernels.trials.trial import Trial

CASES = {
    "896 experts": (896, RouteRule(16, "sigmoid", scale=2.5)),
    "128 experts": (128, RouteRule(8)),
    "groups": (256, RouteRule(8, "sigmoid", groups=8, top_groups=4)),
}


def trials(scale: int) -> Iterator[Trial]:
    random = np.random.default_rng(0)
    for case, (experts, rule) in CASES.items():
        logits = random.standard_normal((4 * scale, experts), np.float32)
        biases = random.standard_normal((2, experts), np.float32) / 8 if rule.score == "sigmoid" else None
        count = random.integers(1, 3, (2, experts), np.int32)
        slots = random.integers(2 * experts, size=(2, 2 * experts), dtype=np.int32)
        first = count.cumsum(1, np.int32) - count
        replicas = Replicas(slots, first, count, np.int32(1), np.int32(len(logits) - 1))  # type: ignore[arg-type]
        arguments = logits, biases, np.int32(1), replicas
        yield Trial("route", case, partial(_route, rule), arguments, logits.nbytes)


def _route(rule: RouteRule, logits: Any, *arguments: Any, version: str) -> Any:
    return route_to_slots(logits, rule, *arguments, version=version)
