"""Checks and times the exchange of tokens among the devices at hand."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from moemesh.engine.trials.pool import TrialResult
from moemesh.engine.trials.runner import time_calls
from moemesh.errors import one_line
from moemesh.kernels.selection import Kernels
from moemesh.kernels.trials.trial import TOLERANCE
from moemesh.sharding.exchange import Exchange
from moemesh.sharding.mesh import ALL_DEVICES, MeshShape

SLOTS_PER_DEVICE = 8
TOP_K = 8
WIDTH = 2048
TOKENS_PER_DEVICE = 16  # at a scale of 1


class _Measurement(NamedTuple):
    error: float  # as a share of the largest result
    seconds: float
    bytes_moved: int  # by each device, out and back


def try_exchange(kind: str, devices: list[jax.Device], kernels: Kernels, scale: int) -> TrialResult:
    """Runs one kind of exchange in this process. A failure is given in the result, and not raised."""
    result = TrialResult("exchange", f"{len(devices)} devices", kind)
    try:
        error, seconds, bytes_moved = _measure(kind, devices, kernels, scale)
    except Exception as failure:  # one kind that fails must not hide the other
        return replace(result, problem=f"failed ({one_line(failure)})")
    problem = None if error <= TOLERANCE else f"is wrong by {error:.2g}"
    return replace(result, problem=problem, error=error, seconds=seconds, bytes_per_second=bytes_moved / seconds)


def _measure(kind: str, devices: list[jax.Device], kernels: Kernels, scale: int) -> _Measurement:
    """Slot s multiplies its tokens by s + 1, so the right answer is known."""
    tokens = TOKENS_PER_DEVICE * scale * len(devices)
    random = np.random.default_rng(0)
    scores = random.random((tokens, SLOTS_PER_DEVICE * len(devices)))
    slots = scores.argsort()[:, :TOP_K].astype(np.int32)  # [tokens, top_k]
    x = random.standard_normal((tokens, WIDTH), np.float32)
    exchange = Exchange(SLOTS_PER_DEVICE, x.dtype, kernels.plan, kind)

    def layer(own_slots: Array, own_x: Array) -> Array:
        sums, _ = exchange(own_slots, own_x, _run_experts)
        return sums

    mesh = MeshShape(len(devices)).build(devices)
    spec = P(ALL_DEVICES)
    program = jax.jit(jax.shard_map(layer, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
    inputs = jax.device_put((slots, x), NamedSharding(mesh, spec))
    run = partial(program, *inputs)

    got = np.asarray(run())
    want = x * (slots + 1).sum(1)[:, None]
    error = np.abs(got - want).max() / np.abs(want).max()

    # A token goes once to each device that has any of its slots.
    destinations = slots // SLOTS_PER_DEVICE  # [tokens, top_k]
    rows = sum(len(set(of_one_token)) for of_one_token in destinations.tolist())
    rows_per_device = rows // len(devices)
    return _Measurement(float(error), time_calls(run), 2 * rows_per_device * x[0].nbytes)


def _run_experts(local_slots: Array, x: Array) -> Array:
    """`local_slots` [rows, top_k] count from this device's first, with -1 for a slot elsewhere. x is [rows, width]."""
    first_slot = SLOTS_PER_DEVICE * lax.axis_index(ALL_DEVICES)
    factors = jnp.where(local_slots < 0, 0, first_slot + local_slots + 1)
    return x * factors.sum(1)[:, None]
