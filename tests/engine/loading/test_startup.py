"""Compilation, devices and kernels, mostly as a new process meets them."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moemesh import CapacityError, InputError
from moemesh.engine.planning.sizing import Limits, choose_sizes
from moemesh.engine.runtime import devices, memory
from moemesh.files import read_json_object
from moemesh.model.config import Config
from moemesh.model.families import build_model
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape
from tests.support import MODELS, assert_any_request_compiles_nothing, load_tiny, run_python, run_script

GRANITE = MODELS / "granitemoe"


def test_nothing_compiles_after_warm_up():
    with load_tiny(max_batch_tokens=64) as engine:
        engine.warm_up()
        assert_any_request_compiles_nothing(engine)


@pytest.mark.slow
def test_a_second_process_finds_every_program_in_the_cache(tmp_path):
    script = """
import collections, json, sys, jax, moemesh
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.split("/")[-1]]))
engine = moemesh.load(sys.argv[1], devices=2, max_batch_tokens=4)  # also makes the devices
engine.warm_up()
checks = sum(name.startswith("the check of") for name in engine._core._worker.runner.compiler.compiled)
counts = [engine.stats().compilations, events["cache_hits"]]
print(json.dumps([*counts, engine.generate([5], max_tokens=4).token_ids, checks]))
"""
    first, second = (run_script(script, GRANITE, MOEMESH_CACHE=str(tmp_path)) for _ in range(2))
    assert first[1] < 3 and first[0] == second[0] == second[1] and first[2] == second[2]
    checks = first[3]  # for NaN in updates: small programs, one for each shape of tensor
    assert first[0] - checks < 25 and checks < 10


def test_importing_starts_no_backend():
    script = "import moemesh, jax; moemesh.load; jax.config.update('jax_num_cpu_devices', 3); print(len(jax.devices()))"
    assert run_script(script) == 3


@pytest.mark.parametrize(
    "sabotage",
    [
        "native.LIBRARY = native.LIBRARY.with_name('absent.so')",
        "jax.ffi.register_ffi_target = Mock(side_effect=jax.errors.JaxRuntimeError('newer API'))",
    ],
    ids=["not built", "refused"],
)
def test_without_the_native_library_everything_runs_on_xla(sabotage):
    script = f"""
import sys, jax, moemesh
from unittest.mock import Mock
from moemesh.kernels import native
{sabotage}
engine = moemesh.load(sys.argv[1])
tokens = engine.generate([5], max_tokens=2).completion_tokens
print(engine.stats().kernels["grouped_matmul"], tokens)
"""
    result = run_python("-c", script, GRANITE)
    assert result.stdout == "xla 2\n" and "native CPU kernels are unavailable" in result.stderr


@pytest.mark.parametrize(("driver", "extra"), [("550.54.15", "cuda12"), ("580.65.06", "cuda13")])
def test_an_unusable_gpu_names_the_extra_to_install(tmp_path, monkeypatch, caplog, driver, extra):
    (tmp_path / "version").write_text(f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Tue Mar  5 2024\n")
    monkeypatch.setattr(devices, "NVIDIA_DRIVER", tmp_path / "version")
    devices.find_devices(1)
    assert not caplog.text  # CPU was asked for
    jax.config.update("jax_platforms", "")
    try:
        devices.find_devices(1)
    finally:
        jax.config.update("jax_platforms", "cpu")
    assert f"[{extra}]" in caplog.text


def test_a_gpus_cache_takes_what_the_weights_leave():
    config = read_json_object(GRANITE / "config.json") | {"max_position_embeddings": 10**6}
    model = build_model(Config(config), Target(jnp.bfloat16, MeshShape(4, tp=2)))
    sizes = choose_sizes(model, Limits(), 10**10, on_cpu=False)
    bytes_per_token = 2 * 2 * 10 * 2 + 4  # layers, a key and a value for one head, bfloat16; the token's id
    assert 0.90e10 < sizes.capacity.pages * 16 * bytes_per_token < 0.92e10
    with pytest.raises(CapacityError, match="each of the 4 devices"):
        choose_sizes(model, Limits(cache_tokens=10**9), 10**10, on_cpu=False)


def fake_gpu(stats, kind="NVIDIA H100 80GB HBM3", **attributes):
    return SimpleNamespace(platform="gpu", device_kind=kind, memory_stats=lambda: stats, **attributes)


@pytest.mark.parametrize(
    ("device", "free"),
    [
        (fake_gpu({"bytes_limit": 1000, "bytes_in_use": 100}), 900),
        (fake_gpu({"bytes_limit": 1000}), 1000),
        (fake_gpu({"bytes_limit": 0, "bytes_in_use": 100}, device_memory_bytes_limit=1000), 400),
        (fake_gpu({}, "NVIDIA L4", device_memory_bytes_limit=1000), 500),
        (fake_gpu(None), 84.9e9 / 2),
    ],
)
def test_a_gpus_free_memory_with_whatever_its_allocator_reports(device, free, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    assert memory.free_memory([device]) == free


def test_without_statistics_the_arrays_on_a_device_are_counted(monkeypatch):
    first, second = jax.devices()[:2]
    arrays = [jax.device_put(np.zeros(size, np.int32), device) for size, device in ((75, first), (10, second))]
    monkeypatch.setattr(jax, "live_arrays", lambda: arrays)
    monkeypatch.setattr(memory, "_card_memory", lambda _: 1000)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "1")
    assert first.memory_stats() is None
    assert memory._free_gpu_memory(first) == 700


def test_a_gpu_of_unknown_size_is_refused_with_the_remedy():
    with pytest.raises(InputError, match=r"NVIDIA L4 .* XLA_PYTHON_CLIENT_ALLOCATOR"):
        memory.free_memory([fake_gpu(None, "NVIDIA L4")])


def test_progress_bars(capsys):
    load_tiny(progress=True).close()
    shown = capsys.readouterr().err
    assert "Loading weights" in shown and "Compiling" in shown
    load_tiny().close()
    assert not capsys.readouterr().err
