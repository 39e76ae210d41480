"""Trials of the kernels around the exchange."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from moemesh.kernels.plan import plan_dispatch
from moemesh.kernels.trials.trial import Trial


def trials(scale: int) -> Iterator[Trial]:
    logits = np.random.default_rng(0).standard_normal((4 * scale, 896), np.float32)
    slots = np.argsort(logits)[:, :16].astype(np.int32)
    yield Trial("plan", "32 devices", partial(plan_dispatch, devices=32, slots_per_device=28), (slots,), slots.nbytes)
