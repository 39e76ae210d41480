from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from moemesh import InputError, Placement
from moemesh.engine.loading import layout
from moemesh.kernels import usage
from moemesh.kernels.exchange import SumNorm
from moemesh.kernels.route import Replicas, RouteRule, route_to_slots
from moemesh.kernels.selection import MOSAIC_INTERPRETED
from moemesh.sharding.exchange import Exchange
from moemesh.sharding.mesh import ALL_DEVICES, MeshShape
from moemesh.sharding.placement import replica_lookup
from tests import k3_oracle
from tests.support import ADAPTERS, assert_close, assert_matches_reference, load_tiny, random_prompts

SLOTS_PER_DEVICE = 4
TOP_K = 3
SHAPES = [MeshShape(1), MeshShape(3), MeshShape(6, tp=3, hosts=3), MeshShape(8, tp=2, hosts=2), MeshShape(5, hosts=2)]


def on_mesh(function, shape):
    mesh = shape.build(jax.devices()[: shape.devices])
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=P(ALL_DEVICES), out_specs=P(ALL_DEVICES), check_vma=False)
    )


def emulated_ragged_all_to_all(
    operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name, axis_index_groups
):
    """As JAX documents it: sender i writes operand[input_offsets[j]:][:send_sizes[j]] to the output of device j of
    its group, from its own output_offsets[j] on. A receiver that expects another size gets nonsense."""
    own = jnp.argsort(np.ravel(axis_index_groups))[lax.axis_index(axis_name)] % len(send_sizes)
    row = jnp.arange(len(output))
    sent = operand, input_offsets, send_sizes, output_offsets
    everyone = lax.all_gather(sent, axis_name, axis_index_groups=axis_index_groups)
    for sender, (rows, starts, sizes, places) in enumerate(zip(*everyone, strict=True)):
        is_written = (row >= places[own]) & (row < places[own] + sizes[own])
        output = jnp.where(is_written[:, None], rows[row - places[own] + starts[own]], output)
        output = jnp.where(sizes[own] == recv_sizes[sender], output, ~output)
    return output


@pytest.fixture(autouse=True)
def ragged_collective(monkeypatch):
    monkeypatch.setattr(lax, "ragged_all_to_all", emulated_ragged_all_to_all)


def scale_by_slot(local, payloads):
    """Toy experts: slot s multiplies by s + 1."""
    x, weights = payloads
    factors = jnp.where(local >= 0, lax.axis_index(ALL_DEVICES) * SLOTS_PER_DEVICE + local + 1, 0)
    return x * (factors * weights).sum(1, keepdims=True)


def toy_layer(slots, x, weights, wire_dtype=jnp.float32, **settings):
    """An unused row gives NaN. Also returns how many tokens arrived on this device."""

    def run_experts(local, payloads):
        y = scale_by_slot(local, (payloads["x"], payloads["weights"]))
        arrivals.append((local >= 0).any(1))
        return y if lax.axis_size(ALL_DEVICES) == 1 else jnp.where(arrivals[0][:, None], y, jnp.nan)

    arrivals = []
    settings |= {"slots_per_device": SLOTS_PER_DEVICE, "wire_dtype": wire_dtype, "plan_version": "xla"}
    y, _ = Exchange(**settings)(slots, {"x": x, "weights": weights}, run_experts)
    return y, arrivals[0].sum()[None]


def toy_inputs(tokens, devices, routing="random", width=5):
    random = np.random.default_rng(0)
    among = SLOTS_PER_DEVICE if routing == "all to one device" else devices * SLOTS_PER_DEVICE
    slots = random.random((tokens, among)).argsort()[:, :TOP_K].astype(np.int32)
    if routing == "one token":
        slots[1:] = -1
    return slots, random.random((tokens, width), np.float32), random.random((tokens, TOP_K), np.float32)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", ["padded", "ragged"])
def test_each_token_goes_once_to_each_device_that_it_needs_and_none_is_lost(shape, kind):
    layer = on_mesh(partial(toy_layer, kind=kind, hosts=shape.hosts), shape)
    for routing in ("random", "all to one device", "one token"):
        slots, x, weights = toy_inputs(512 * shape.devices, shape.devices, routing)

        y, arrivals = layer(slots, x, weights)

        np.testing.assert_allclose(y, x * ((slots + 1) * weights).sum(1, keepdims=True), rtol=1e-5)
        needed = [(slots // SLOTS_PER_DEVICE == device).any(1).sum() for device in range(shape.devices)]
        assert arrivals.tolist() == needed


@pytest.mark.parametrize("kind", ["padded", "ragged"])
def test_a_token_is_addressed_once_to_each_other_host_that_it_needs(kind, monkeypatch):
    def record(groups, device, buffers):
        (group,) = (group for group in groups if device in group)
        for peer, buffer in zip(group, np.split(buffers, len(group)), strict=True):
            if peer // 2 != device // 2:
                crossings.append(int(buffer[:, :TOP_K].any(1).sum()))  # a row starts with its slots, counted from 1

    def recorded(buffers, *axes, axis_index_groups, **options):
        if buffers.shape[1] == 2 * TOP_K + 5:  # on the way out
            jax.debug.callback(partial(record, axis_index_groups), lax.axis_index(ALL_DEVICES), buffers)
        return all_to_all(buffers, *axes, axis_index_groups=axis_index_groups, **options)

    crossings = []
    all_to_all = lax.all_to_all
    monkeypatch.setattr(lax, "all_to_all", recorded)
    slots, x, weights = toy_inputs(4 * 40, devices=8)

    jax.block_until_ready(on_mesh(partial(toy_layer, kind=kind, hosts=4), MeshShape(8))(slots, x, weights))
    jax.effects_barrier()

    other_hosts = [set(own // (2 * SLOTS_PER_DEVICE)) - {token // 40} for token, own in enumerate(slots)]
    assert sum(crossings) == sum(map(len, other_hosts))


@pytest.mark.parametrize("kind", ["padded", "ragged"])
def test_results_travel_in_bfloat16_and_are_summed_in_float32_host_by_host(kind):
    def rounded(array):
        return array.astype(jnp.bfloat16).astype(np.float32)

    slots, x, weights = toy_inputs(8 * 20, devices=8)
    weights = np.ceil(8 * weights) / 8  # with these and a rounded x, each device's own result is exact
    layer = partial(toy_layer, wire_dtype=jnp.bfloat16, kind=kind, hosts=2)

    y, _ = on_mesh(layer, MeshShape(8, hosts=2))(slots, x.astype(jnp.bfloat16), weights)

    factors = [((slots // SLOTS_PER_DEVICE == device) * (slots + 1) * weights).sum(1) for device in range(8)]
    by_device = [rounded(rounded(x) * factor[:, None]) for factor in factors]
    np.testing.assert_array_equal(y, rounded(sum(by_device[:4])) + rounded(sum(by_device[4:])))


@pytest.mark.parametrize("kind", ["padded", "ragged"])
def test_gradients_pass_back_through_both_stages_and_what_runs_meanwhile(kind):
    def layer(slots, x, weights):
        two_stages = Exchange(SLOTS_PER_DEVICE, jnp.float32, "xla", kind, hosts=3)
        routed, shared = two_stages(slots, (x, weights), scale_by_slot, meanwhile=x**2)
        return routed + shared

    slots, x, weights = toy_inputs(6 * 7, devices=6)
    probe = np.random.default_rng(1).random(x.shape, np.float32)
    sharded = on_mesh(layer, MeshShape(6, hosts=3))

    of_x, of_weights = jax.jit(jax.grad(lambda *inputs: (probe * sharded(slots, *inputs)).sum(), (0, 1)))(x, weights)

    np.testing.assert_allclose(of_x, probe * (((slots + 1) * weights).sum(1, keepdims=True) + 2 * x), rtol=1e-5)
    np.testing.assert_allclose(of_weights, (slots + 1) * (probe * x).sum(1, keepdims=True), rtol=1e-5)


def test_both_stages_through_the_interpreted_kernels(no_races):
    def layer(slots, x, weights):
        two_stages = Exchange(SLOTS_PER_DEVICE, jnp.float32, MOSAIC_INTERPRETED, hosts=2)
        return two_stages(slots, (x, weights), scale_by_slot, norm=SumNorm(np.full((1, 128), 3, np.float32), 0, 1.0))[0]

    slots, x, weights = toy_inputs(4 * 2, devices=4, width=128)

    with usage.recording(used := {}):
        y = on_mesh(layer, MeshShape(4))(slots, x, weights)

    sums = x * ((slots + 1) * weights).sum(1, keepdims=True)
    np.testing.assert_allclose(y, 3 * sums / np.sqrt((sums**2).mean(1, keepdims=True) + 1), rtol=1e-5)
    assert used == {"plan": {MOSAIC_INTERPRETED}}
    no_races()


@pytest.mark.parametrize(("devices", "hosts", "stages"), [(1, 1, 0), (2, 1, 1), (2, 2, 1), (4, 2, 2)])
def test_each_stage_has_one_collective_each_way(devices, hosts, stages):
    program = on_mesh(partial(toy_layer, hosts=hosts), MeshShape(devices)).lower(*toy_inputs(4, devices))
    assert program.as_text().count("stablehlo.all_") == 2 * stages


def test_tokens_are_spread_over_replicas_and_avoid_empty_slots():
    def choose(logits):
        replicas = Replicas(*tables, device=lax.axis_index(ALL_DEVICES), tokens=len(logits))
        return route_to_slots(logits, RouteRule(top_k=2), None, 0, replicas)[0]

    tables = [jnp.asarray(table) for table in replica_lookup(Placement([[1, -1, 0, 1, -1, 1]]), 2)]
    slots = on_mesh(choose, MeshShape(2))(np.array([[1, 0]] * 12, np.float32))
    assert np.bincount(np.ravel(slots)).tolist() == [4, 0, 12, 4, 0, 4]


@pytest.fixture
def two_hosts(monkeypatch):
    monkeypatch.setattr(layout, "MeshShape", lambda devices, tp, hosts: MeshShape(devices, tp, hosts=2))


def test_a_model_through_the_ragged_exchange(two_hosts, monkeypatch):
    with pytest.raises(InputError, match="needs GPUs"):
        load_tiny(devices=4, exchange="ragged")
    monkeypatch.setattr(layout, "has_ragged_collective", lambda device: True)
    with load_tiny("deepseek_v3", devices=4, tp=2, exchange="ragged") as engine:
        assert_matches_reference(engine, "deepseek_v3")


@pytest.mark.slow
def test_adapters_keep_their_ranks_through_both_stages(two_hosts):
    with load_tiny("qwen3_moe", devices=4, tp=2, lora_rank=3) as engine:
        engine.load_adapter("one", ADAPTERS / "per_expert")
        reference = np.load(ADAPTERS / "per_expert" / "expected.npz")
        assert_close(engine.logits(reference["token_ids"], "one"), reference["logits"])


def test_a_bottleneck_and_a_shared_expert_on_two_hosts(two_hosts, tmp_path):
    k3_oracle.write_checkpoint(tmp_path, num_layers=2)
    (tokens,) = random_prompts([13], vocab=512)
    with load_tiny(tmp_path, devices=6, tp=2) as engine:  # so that one tensor group lies across both
        assert engine.model.target.mesh.hosts == 2
        assert_close(engine.logits(tokens), k3_oracle.logits(tmp_path, tokens))
