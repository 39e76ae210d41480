"""The counter, on programs whose costs are known."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from moemesh.engine.planning.step_counts import Counts, count_program, first_group
from moemesh.engine.planning.xla_dump import Instruction, compile_and_dump
from moemesh.engine.runtime.compile_cache import enable_compilation_cache
from moemesh.engine.runtime.gpus import GPUS, absent_gpus
from moemesh.sharding.mesh import ALL_DEVICES, DATA, TENSOR, MeshShape

BYTES = 32 * 256 * 4  # of the array that `count` gives each device


def count(function, devices=32):
    mesh = MeshShape(devices, min(devices, 8)).build(absent_gpus(devices))
    spec = P(ALL_DEVICES)
    sharded = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    x = jax.ShapeDtypeStruct((32 * devices, 256), jnp.float32, sharding=NamedSharding(mesh, spec))
    return count_program(compile_and_dump(jax.jit(sharded).lower(x))[1], devices)


@pytest.mark.gpu_compile
def test_bytes_are_counted_by_where_they_go_in_every_trip():
    def exchange(_, x):
        x = lax.all_to_all(x, ALL_DEVICES, 0, 0, tiled=True)  # 7 parts of 32 stay on the host, and 24 leave it
        x = lax.psum(x, TENSOR)  # 7 parts of 8 go out to be summed, and 7 come back
        return lax.all_gather(x, DATA).max(0)  # the whole goes to 3 other hosts

    counts = count(lambda x: lax.fori_loop(0, 5, exchange, x))
    assert counts.collectives == 5 * 3 and counts.collective_bytes == 5 * (1 + 1 + 4) * BYTES
    assert counts.bytes_within_host == 5 * (7 / 32 + 14 / 8) * BYTES
    assert counts.bytes_to_other_hosts == 5 * (24 / 32 + 3) * BYTES
    assert counts.host_syncs == counts.loops_of_unknown_length == 0
    assert counts.launches >= 5 * 4


@pytest.mark.gpu_compile
def test_the_host_tests_a_loop_only_if_a_graph_cannot_hold_it():
    def until_large(step):
        return lambda x: lax.while_loop(lambda x: x[0, 0] < 9, step, x)

    def step(x):
        for _ in range(6):  # XLA makes no graph of only a few launches
            x = lax.optimization_barrier(jnp.sin(x))
        return x

    captured = count(lambda x: until_large(step)(step(x)), devices=1)
    assert (captured.host_syncs, captured.loops_of_unknown_length) == (0, 1)
    assert count(until_large(lambda x: lax.psum(x, TENSOR))).host_syncs == 2  # before its one trip, and after


@pytest.mark.gpu_compile
def test_a_program_in_the_compilation_cache_is_still_counted():
    enable_compilation_cache()
    assert [count(lambda x: 2 * x, devices=1) for _ in range(2)] == [Counts(launches=1)] * 2
    assert jax.config.jax_enable_compilation_cache


@pytest.mark.parametrize(
    ("groups", "first"),
    [
        ("{{0,8},{1,9}}", [0, 8]),
        ("{}", list(range(16))),
        ("mesh['data'=2,'tensor'=8] {'data'}", [0, 8]),
        ("mesh['data'=2,'tensor'=8] {'data','tensor'}", list(range(16))),
        ("[4,4]<=[16]", [0, 1, 2, 3]),
        ("[8,2]<=[2,8]T(1,0)", [0, 8]),
    ],
)
def test_each_way_to_write_a_group_of_devices(groups, first):
    assert (
        first_group(Instruction("sum", False, "f32[]", "all-reduce", "%x", f", replica_groups={groups}"), 16) == first
    )


def test_the_estimate_charges_the_network_more_than_nvlink():
    gpu = GPUS["h100"]
    assert Counts(bytes_to_other_hosts=50 * 10**6).overhead_seconds(gpu) == pytest.approx(1e-3)
    assert Counts(bytes_within_host=450 * 10**6).overhead_seconds(gpu) == pytest.approx(1e-3)
