"""The programs that move entries for the host cache must not copy the cache itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moemesh.engine.cache.moved_arrays import moved_arrays
from moemesh.engine.planning.host_cache import plan_host_cache
from moemesh.engine.runtime.gpus import absent_gpus
from moemesh.engine.step import host_programs
from moemesh.engine.step.programs import Programs
from moemesh.kernels.selection import select_kernels
from moemesh.model.cache import Capacity
from moemesh.model.config import Config
from moemesh.model.families import build_model
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape
from tests.kernels.test_gpu_programs import WIDE_MODEL


def assert_copies_only_a_batch(devices, cache_dtype):
    shape = MeshShape(len(devices), tp=min(len(devices), 2))
    target = Target(jnp.bfloat16, shape, select_kernels(devices[0], jnp.bfloat16), cache_dtype=cache_dtype)
    model = build_model(Config(WIDE_MODEL), target)
    programs = Programs(model, shape.build(devices), Capacity(16384, 16, 16, 8192), model.vocab_size)
    plan = plan_host_cache(10**6, programs.state_buffers, shape, window=None, step_tokens=2048, sequences=16)
    pool = plan.sizes.pools["page"]
    arrays = moved_arrays(programs.state_buffers)["page"]

    for lower in (host_programs.lower_read, host_programs.lower_write):
        compiled = programs.compile(lower(programs, arrays, pool.batch))
        memory = compiled.memory_analysis()
        made = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        assert made < 1.1 * pool.batch_bytes
        assert not any(name in compiled.as_text() for name in ("all-gather", "all-reduce", "collective-permute"))


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_a_cpu_copies_only_a_batch(cache_dtype):
    assert_copies_only_a_batch(jax.devices()[:1], cache_dtype)


@pytest.mark.slow
@pytest.mark.gpu_compile
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_an_h100_copies_only_a_batch(cache_dtype):
    assert_copies_only_a_batch(absent_gpus(4), cache_dtype)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("read", "write"),
    [(host_programs._gather, host_programs._scatter), (host_programs._read_in_loop, host_programs._write_in_loop)],
)
def test_the_versions_for_gpus_and_cpus_move_the_entries_that_are_named(read, write, axis):
    cache = np.arange(5 * 5 * 2, dtype=np.float32).reshape(5, 5, 2)
    entries = jax.jit(read, static_argnums=1)(cache, axis, np.array([3, 0, 1]))
    np.testing.assert_array_equal(entries, cache.swapaxes(0, axis)[[3, 0, 1]])

    written = jax.jit(write, static_argnums=1)(cache, axis, np.array([2, -1, 0]), entries)
    np.testing.assert_array_equal(written, cache.take([1, 1, 3, 3, 4], axis))
