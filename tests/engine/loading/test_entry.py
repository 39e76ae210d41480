import gc
import os
import sys
import threading

import jax
import numpy as np
import pytest

from moemesh.convert import reserve
from moemesh.convert.reserve import HUGE_PAGE_BYTES, current_reserve, reserving
from moemesh.convert.shard_memory import device_zeros
from moemesh.engine.loading import entry
from moemesh.engine.runtime import memory
from moemesh.engine.step.programs import weight_arrays
from moemesh.importing import import_lightly
from tests.support import MODELS, load_tiny, run_script, wait_until, weight_bits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a reserve")
GRANITE = MODELS / "granitemoe"


@pytest.fixture
def reserves_for_tiny_models(monkeypatch):
    monkeypatch.setattr(entry, "LEAST_RESERVE_BYTES", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


def test_each_array_of_a_reserve_is_zeros_of_its_own_and_is_freed_alone():
    with reserving(4 * HUGE_PAGE_BYTES):
        own = current_reserve.get()
        first = own.take(HUGE_PAGE_BYTES + 1)
        second = own.take(2 * HUGE_PAGE_BYTES)[:100]
        assert own.take(100) is None and own.take(6 * HUGE_PAGE_BYTES) is None
        assert not first.any() and first.ctypes.data % HUGE_PAGE_BYTES == 0
        first[:] = 1
        second[:] = 2
    assert (first == 1).all() and own.take(HUGE_PAGE_BYTES) is None

    del first
    assert np.unique(own._bytes).tolist() == [0, 2]
    del second
    assert not own._bytes.any()


def test_a_reserve_counts_as_free_until_it_is_taken(monkeypatch):
    monkeypatch.setattr(memory, "unused_host_memory", lambda: 5)
    with reserving(3 * HUGE_PAGE_BYTES):
        wait_until(lambda: memory.free_host_memory() == 5 + 3 * HUGE_PAGE_BYTES)
        current_reserve.get().take(HUGE_PAGE_BYTES)
        assert memory.free_host_memory() == 5 + 2 * HUGE_PAGE_BYTES
    assert memory.free_host_memory() == 5


def test_a_reserve_is_freed_once_the_weights_go_elsewhere():
    with reserving(3 * HUGE_PAGE_BYTES):
        own = current_reserve.get()
        wait_until(lambda: own.spare_bytes)
        device_zeros((1,), np.dtype(np.uint8), jax.devices()[0], "xla")
        assert own.spare_bytes == 0


def test_only_weights_that_stay_in_this_process_as_they_are_get_a_reserve(reserves_for_tiny_models, monkeypatch):
    size = sum(path.stat().st_size for path in GRANITE.glob("*.safetensors"))
    assert entry.reserve_bytes(GRANITE, {}) == entry.reserve_bytes(str(GRANITE), {"devices": 1}) == size > 0
    for arguments in ({"devices": 2}, {"devices": np.ones(2)}, {"quantize": "int8"}, {"random_weights": True}):
        assert entry.reserve_bytes(GRANITE, arguments) == 0
    for model in (None, 5, "a\0b", "~nobody-at-all/x", "not/downloaded", "s3://bucket/model", "x" * 5000):
        assert entry.reserve_bytes(model, {}) == 0
    with monkeypatch.context() as patch:
        patch.setattr(entry, "unused_host_memory", lambda: size)
        assert entry.reserve_bytes(GRANITE, {}) == 0
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    assert entry.reserve_bytes(GRANITE, {}) == 0


def test_the_devices_use_the_reserve_itself_and_get_the_same_weights(reserves_for_tiny_models, monkeypatch):
    with load_tiny() as engine:  # whose arrays are all too small for it
        want = weight_bits(engine)

    take = reserve.Reserve.take
    addresses = set()

    def noting(own, size):
        array = take(own, size)
        addresses.update([] if array is None else [array.ctypes.data])
        return array

    monkeypatch.setattr(reserve, "HUGE_PAGE_BYTES", os.sysconf("SC_PAGE_SIZE"))
    monkeypatch.setattr(reserve.Reserve, "take", noting)
    with load_tiny() as engine:
        gc.collect()
        assert weight_bits(engine) == want
        assert addresses and addresses <= {array.unsafe_buffer_pointer() for array in weight_arrays(engine.model)}


def test_no_other_thread_can_get_a_stand_in(tmp_path, monkeypatch):
    (tmp_path / "onlooker.py").write_text("import sys\nseen = {'optax', 'IPython'} & sys.modules.keys()")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("optax", "IPython"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread(), threading.Thread()])
    assert not import_lightly("onlooker").seen
    del sys.modules["onlooker"]


def test_a_start_leaves_out_optax_and_ipython_and_both_still_work():
    script = """
import gc, json, sys, moemesh
moemesh.load
early = "jax" in sys.modules
moemesh.Engine
imported = sorted({"optax", "IPython"} & sys.modules.keys())
import IPython, jax.numpy as jnp, optax
from flax import nnx
model = nnx.Dict(weight=nnx.Param(jnp.ones(())))
nnx.Optimizer(model, optax.sgd(0.25), wrt=nnx.Param).update(model, nnx.state(model))
print(json.dumps([early, imported, gc.isenabled(), gc.get_freeze_count() < 1000, float(model.weight[...])]))
"""
    assert run_script(script) == [False, [], True, True, 0.75]
