"""Trials of routing."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from moemesh.kernels.route import RouteRule, route
from moemesh.kernels.trials.trial import Trial


def trials(scale: int) -> Iterator[Trial]:
    random = np.random.default_rng(0)
    logits, rule = random.standard_normal((4 * scale, 896), np.float32), RouteRule(16, "sigmoid", scale=2.5)
    yield Trial("route", "896 experts", partial(route, rule=rule), (logits,), logits.nbytes)
