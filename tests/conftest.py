import gc
import importlib.util
import os
import random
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

LONGEST_KINDS = ("install", "full_size", "real_model")
OPTIMISED_KINDS = ("full_size", "real_model", "optimised")
MATRIX_SHARE = 16  # --sample-matrix runs one in this many of a pool's cases, and at least one
VERSION_PARAMETERS = ("version", "version_and_dtype", "run", "code", "wire", "static_loops")  # these choose a kernel


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run one case of each test for each version of a kernel")
    parser.addoption("--sample-matrix", metavar="SEED", help="run only a sample of the cases that are marked matrix")


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    if config.option.one_case:
        kept = last_cases(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = kept
    if config.option.sample_matrix is not None:
        for item in unsampled_cases(items, config.option.sample_matrix):
            item.add_marker(pytest.mark.skip("not in this sample of the matrix; `-m matrix` runs all of it"))
    # The longest tests go first, so that no worker is left with one of them while the others idle.
    items.sort(key=lambda item: [not item.get_closest_marker(kind) for kind in LONGEST_KINDS])


def unsampled_cases(items, seed):
    """Each test is sampled alone, unless its mark names a pool. Tests with the same cases keep the same ones."""
    pools = {}
    for item in items:
        if mark := item.get_closest_marker("matrix"):
            pools.setdefault(mark.args or (item.path, item.originalname), []).append(item)

    unsampled = []
    for cases in pools.values():
        random.Random(seed).shuffle(cases)
        unsampled += cases[max(1, len(cases) // MATRIX_SHARE) :]
    return unsampled


def last_cases(items):
    """Cases are mostly listed from the trivial to the hard."""
    chosen = {}
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        versions = [str(parameters.get(name)) for name in VERSION_PARAMETERS]
        chosen[item.path, item.originalname, *versions] = item
    return list(chosen.values())


def pytest_collection_finish():
    gc.freeze()  # the collector would otherwise walk every imported module, again and again, while JAX traces


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    """Tests share compiled programs with each other, but not with the user or, unless asked, with earlier runs."""
    base = tmp_path_factory.getbasetemp()
    own = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ["MOEMESH_CACHE"] = os.environ.get("MOEMESH_TEST_CACHE", str(own))


@pytest.fixture(scope="session", autouse=True)
def guesses_whatever_they_cost():
    """The depth of speculation would otherwise follow the steps' times, on which no test may depend."""
    from moemesh.engine.loop.depths import Depths

    Depths.forced = 63


@pytest.hookimpl(tryfirst=True)  # before fixtures compile
def pytest_runtest_setup(item):
    import jax

    if item.get_closest_marker("gpu_compile") and not importlib.util.find_spec("jax_cuda12_plugin"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the gpu-compile extra")
    # Tiny models spend their time compiling, and LLVM's optimiser is half of that. Real ones run as users run them.
    is_tiny = not any(map(item.get_closest_marker, OPTIMISED_KINDS))
    jax.config.update("jax_disable_most_optimizations", is_tiny)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_tiny)  # for the processes that the test starts


@pytest.fixture
def no_races():
    """JAX 0.11 records a race in an interpreted kernel, where later versions raise."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    def check():
        assert not gpu_callbacks.get_races().races_found

    return check


@pytest.fixture
def spilled_bytes(tmp_path, monkeypatch):
    """A function that gives the register spills of each Mosaic kernel compiled so far in the test.

    A process compiles each kernel once, so one that an earlier test shared is not among them.
    """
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
