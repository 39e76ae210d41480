import jax
import pytest

from moemesh.engine.runtime import devices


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
