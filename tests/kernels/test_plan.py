from functools import partial

import jax
import numpy as np
import pytest

from moemesh.kernels.plan import plan_dispatch
from moemesh.kernels.selection import MOSAIC_INTERPRETED, XLA


def reference(slots, devices, slots_per_device):
    device, row, counts = np.full_like(slots, -1), np.full_like(slots, -1), np.zeros(devices, int)
    for (token, rank), slot in np.ndenumerate(slots):
        if slot >= 0:
            target = device[token, rank] = slot // slots_per_device
            if target not in device[token, :rank]:
                row[token, rank] = counts[target]
                counts[target] += 1
    return device, row, counts


@pytest.mark.parametrize("version", [XLA, MOSAIC_INTERPRETED])
@pytest.mark.parametrize(
    ("tokens", "top_k", "devices", "slots_per_device"),
    [(1, 1, 2, 1), (7, 3, 3, 4), (5, 16, 64, 14), (131, 2, 4, 3)],
)
def test_matches_a_plain_loop(no_races, version, tokens, top_k, devices, slots_per_device):
    random = np.random.default_rng(0)
    slots = random.random((tokens, devices * slots_per_device)).argsort()[:, :top_k].astype(np.int32)
    slots[2::5] = -1

    plan = jax.jit(partial(plan_dispatch, devices=devices, slots_per_device=slots_per_device, version=version))(slots)

    for got, want in zip(plan, reference(slots, devices, slots_per_device), strict=True):
        np.testing.assert_array_equal(got, want)
    if version != XLA:
        no_races()
