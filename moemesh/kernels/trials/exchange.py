"""Trials of the kernels around the exchange, in Kimi-K3's shapes on 4 hosts of 8 GPUs."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from moemesh.kernels.exchange import SumNorm, combine, pack, plan_dispatch, unpack_own
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.trials.trial import LAYER, LAYERS, ROUNDING_TOLERANCE, Trial, noise

SLOTS = 896
TOP_K = 16
WIDTH = 3584
HOSTS = 4
DEVICES_PER_HOST = 8


def trials(scale: int) -> Iterator[Trial]:
    yield plan_trial("4 hosts, decode", 2 * scale, peers=HOSTS)
    yield plan_trial("8 devices, prefill", 128 + 56 * scale, peers=DEVICES_PER_HOST)
    yield unpack_trial(32 * scale**2)
    yield combine_trial(16 * scale)


def plan_trial(case: str, tokens: int, peers: int) -> Trial:
    slots = _slots(tokens)
    function = partial(plan_dispatch, peers=peers, slots_per_peer=SLOTS // peers)
    return Trial("plan", case, function, (slots,), slots.nbytes)


def unpack_trial(rows: int) -> Trial:
    def run(slots: Array, x: Array, weights: Array, device: Array, version: KernelVersion) -> list[Array]:
        slots_from_one = jnp.where(slots < SLOTS // HOSTS, slots + 1, 0)  # those of the first host
        packed = [slots_from_one, x, weights]
        slots_per_device = SLOTS // HOSTS // DEVICES_PER_HOST
        own, *payloads = unpack_own(pack(packed), packed, device, DEVICES_PER_HOST, slots_per_device, version=version)
        is_used = (own >= 0).any(1, keepdims=True)  # the other rows may hold anything
        used_payloads = [jnp.where(is_used, payload, 0).astype(jnp.float32) for payload in payloads]
        return [own, *used_payloads]

    x = noise((rows, WIDTH), jnp.bfloat16)
    weights = noise((rows, TOP_K), np.float32)
    device = np.int32(11)
    arguments = (_slots(rows), x, weights, device)
    return Trial("plan", "unpacking", run, arguments, 2 * x.nbytes, tolerance=0)


def combine_trial(tokens: int) -> Trial:
    def run(returned: Array, rows: Array, weights: Array, layer: Array, version: KernelVersion) -> Array:
        norm = SumNorm(weights, layer, epsilon=1e-5)
        return combine(returned, rows, norm, version=version).astype(jnp.float32)

    returned = noise((HOSTS * tokens, WIDTH), jnp.bfloat16)
    rows = np.random.default_rng(0).integers(-1, tokens, (HOSTS, tokens), np.int32)
    weights = noise((LAYERS, WIDTH), np.float32)
    arguments = (returned, rows, weights, LAYER)
    return Trial("plan", "combining with a norm", run, arguments, returned.nbytes, tolerance=ROUNDING_TOLERANCE)


def _slots(tokens: int) -> np.ndarray:
    """Distinct slots for each token, [tokens, TOP_K]. Every fifth token is padding."""
    shuffled = np.random.default_rng(0).random((tokens, SLOTS)).argsort()
    slots = shuffled[:, :TOP_K].astype(np.int32)
    slots[2::5] = -1
    return slots
