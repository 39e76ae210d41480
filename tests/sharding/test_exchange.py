from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from moemesh import InputError, Placement
from moemesh.engine import loading
from moemesh.sharding.exchange import choose_replicas, exchange
from moemesh.sharding.mesh import ALL_DEVICES, MeshShape
from moemesh.sharding.placement import replica_lookup
from tests.support import assert_matches_reference, load_tiny

SLOTS_PER_DEVICE, TOP_K = 4, 3


def on_mesh(function, shape):
    mesh = shape.build(jax.devices()[: shape.devices])
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=P(ALL_DEVICES), out_specs=P(ALL_DEVICES), check_vma=False)
    )


def emulated_ragged_all_to_all(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name):
    """As JAX documents it: sender i writes operand[input_offsets[j]:][:send_sizes[j]] to device j's output, from
    its own output_offsets[j] on. A receiver that expects another size gets nonsense."""
    own, row = lax.axis_index(axis_name), jnp.arange(len(output))
    everyone = lax.all_gather((operand, input_offsets, send_sizes, output_offsets), axis_name)
    for sender, (rows, starts, sizes, places) in enumerate(zip(*everyone, strict=True)):
        is_written = (row >= places[own]) & (row < places[own] + sizes[own])
        output = jnp.where(is_written[:, None], rows[row - places[own] + starts[own]], output)
        output = jnp.where(sizes[own] == recv_sizes[sender], output, ~output)
    return output


def toy_layer(slots, x, weights, kind="padded"):
    """Slot s multiplies by s + 1. Also returns how many tokens arrived on this device."""

    def run_experts(local, payloads):
        factors = jnp.where(local >= 0, lax.axis_index(ALL_DEVICES) * SLOTS_PER_DEVICE + local + 1, 0)
        y = payloads["x"] * (factors * payloads["weights"]).sum(1, keepdims=True)
        arrivals.append((local >= 0).any(1))
        return y

    arrivals = []
    settings = {"slots_per_device": SLOTS_PER_DEVICE, "wire_dtype": jnp.float32, "plan_version": "xla", "kind": kind}
    return exchange(slots, {"x": x, "weights": weights}, run_experts, **settings), arrivals[0].sum()[None]


def routing(kind, tokens, devices):
    among = SLOTS_PER_DEVICE if kind == "all to one device" else devices * SLOTS_PER_DEVICE
    slots = np.random.default_rng(0).random((tokens, among)).argsort()[:, :TOP_K].astype(np.int32)
    if kind == "one token":
        slots[1:] = -1
    return slots


@pytest.mark.parametrize("shape", [MeshShape(1), MeshShape(3), MeshShape(8, tp=2)], ids=str)
@pytest.mark.parametrize("kind", ["random", "all to one device", "one token"])
@pytest.mark.parametrize("wire", ["padded", "ragged"])
def test_each_token_goes_once_to_each_device_that_it_needs_and_none_is_lost(shape, kind, wire, monkeypatch):
    monkeypatch.setattr(lax, "ragged_all_to_all", emulated_ragged_all_to_all)
    tokens, random = 512 * shape.devices, np.random.default_rng(0)
    slots = routing(kind, tokens, shape.devices)
    x, weights = random.random((tokens, 5), np.float32), random.random((tokens, TOP_K), np.float32)

    y, arrivals = on_mesh(partial(toy_layer, kind=wire), shape)(slots, x, weights)

    np.testing.assert_allclose(y, x * ((slots + 1) * weights).sum(1, keepdims=True), rtol=1e-5)
    needed = [(slots // SLOTS_PER_DEVICE == device).any(1).sum() for device in range(shape.devices)]
    assert arrivals.tolist() == needed


@pytest.mark.parametrize("devices", [1, 2])
def test_there_is_one_all_to_all_each_way_and_only_between_devices(devices):
    arguments = np.zeros((4, TOP_K), np.int32), np.zeros((4, 5)), np.zeros((4, TOP_K))
    assert on_mesh(toy_layer, MeshShape(devices)).lower(*arguments).as_text().count("all_to_all") == 2 * (devices > 1)


def test_tokens_are_spread_over_replicas_and_avoid_empty_slots():
    lookup = [jnp.asarray(table[0]) for table in replica_lookup(Placement([[1, -1, 0, 1, -1, 1]]), 2)]
    slots = on_mesh(lambda experts: choose_replicas(experts, *lookup), MeshShape(2))(np.array([[0, 1]] * 12))
    assert np.bincount(np.ravel(slots)).tolist() == [4, 0, 12, 4, 0, 4]


def test_a_model_through_the_ragged_exchange(monkeypatch):
    with pytest.raises(InputError, match="needs GPUs"):
        load_tiny(devices=4, exchange="ragged")
    monkeypatch.setattr(lax, "ragged_all_to_all", emulated_ragged_all_to_all)
    monkeypatch.setattr(loading, "has_ragged_collective", lambda device: True)
    with load_tiny("deepseek_v3", devices=4, tp=2, exchange="ragged") as engine:
        assert_matches_reference(engine, "deepseek_v3")
