"""Trials of the kernels around the exchange."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from moemesh.kernels.plan import plan_dispatch
from moemesh.kernels.trials.trial import Trial

SLOTS, TOP_K = 896, 16


def trials(scale: int) -> Iterator[Trial]:
    yield plan_trial("4 hosts, decode", 2 * scale, peers=4)
    yield plan_trial("8 devices, prefill", 128 + 56 * scale, peers=8)


def plan_trial(case: str, tokens: int, peers: int) -> Trial:
    random = np.random.default_rng(0)
    slots = random.random((tokens, SLOTS)).argsort()[:, :TOP_K].astype(np.int32)
    slots[2::5] = -1
    function = partial(plan_dispatch, peers=peers, slots_per_peer=SLOTS // peers)
    return Trial("plan", case, function, (slots,), slots.nbytes)
