import gc
import importlib.util
import os
import re
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# Without kept bytecode, each of the many processes that tests start would spend seconds on compiling its imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Tiny models spend their time compiling, and LLVM's optimiser is half of that. Real ones run as users run them.
    if "not real_model" in config.option.markexpr:
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"


def pytest_collection_finish():
    gc.freeze()  # the collector would otherwise walk every imported module, again and again, while JAX traces


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    """Tests share compiled programs with each other, but not with the user or with earlier runs."""
    base = tmp_path_factory.getbasetemp()
    os.environ["MOEMESH_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu_compile") and not importlib.util.find_spec("jax_cuda12_plugin"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the gpu-compile extra")


@pytest.fixture
def no_races():
    """JAX 0.11 records a race in an interpreted kernel, where later versions raise."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    def check():
        assert not gpu_callbacks.get_races().races_found

    return check


@pytest.fixture
def spilled_bytes(tmp_path, monkeypatch):
    """A function that gives the register spills of each Mosaic kernel compiled so far in the test."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def read():
        logs = [path.read_text() for path in tmp_path.glob("*.ptxas")]
        assert all("sm_90a" in log for log in logs)
        return [sum(map(int, re.findall(r"(\d+) bytes spill", log))) for log in logs]

    def use_cache(enabled):
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()

    use_cache(False)
    yield read
    use_cache(True)
