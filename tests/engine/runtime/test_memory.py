from types import SimpleNamespace

import jax
import numpy as np
import pytest

from moemesh import InputError
from moemesh.engine.runtime import memory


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
