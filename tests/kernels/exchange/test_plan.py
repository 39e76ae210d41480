from functools import partial

import jax
import numpy as np
import pytest

from moemesh.kernels.exchange import plan_dispatch
from moemesh.kernels.selection import MOSAIC_INTERPRETED, XLA


def reference(slots, peers, slots_per_peer):
    rows = []
    orders = []
    counts = []
    for peer in range(peers):
        needing = [token for token, own in enumerate(slots) if peer in own // slots_per_peer]
        others = [token for token in range(len(slots)) if token not in needing]
        rows.append([needing.index(token) if token in needing else -1 for token in range(len(slots))])
        orders.append(needing + others[::-1])
        counts.append(len(needing))
    return rows, orders, counts


@pytest.mark.parametrize("version", [XLA, MOSAIC_INTERPRETED])
@pytest.mark.parametrize(
    ("tokens", "top_k", "peers", "slots_per_peer"),
    [(1, 1, 2, 1), (7, 3, 3, 4), (4, 16, 8, 112), (2, 16, 64, 14), (131, 2, 2, 3)],
)
def test_matches_a_plain_loop(no_races, version, tokens, top_k, peers, slots_per_peer):
    random = np.random.default_rng(0)
    slots = random.random((tokens, peers * slots_per_peer)).argsort()[:, :top_k].astype(np.int32)
    slots[2::5] = -1
    slots[1::3, 0] = -1  # in the second stage, a slot on another host

    plan = jax.jit(partial(plan_dispatch, peers=peers, slots_per_peer=slots_per_peer, version=version))(slots)

    for got, want in zip(plan, reference(slots, peers, slots_per_peer), strict=True):
        np.testing.assert_array_equal(got, want)
    if version != XLA:
        no_races()
