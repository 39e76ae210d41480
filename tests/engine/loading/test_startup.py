"""Compilation and kernels, mostly as a new process meets them."""

import importlib

import pytest

from tests.support import MODELS, assert_any_request_compiles_nothing, load_tiny, run_python, run_script

GRANITE = MODELS / "granitemoe"


@pytest.mark.slow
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
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **details: events.update([event.split("/")[-1]]))
engine = moemesh.load(sys.argv[1], devices=2, max_batch_tokens=4)  # also makes the devices
engine.warm_up()
checks = sum(name.startswith("the check of") for name in engine._core._worker.runner.compiler.compiled)
counts = [engine.stats().compilations, events["cache_hits"]]
tokens = engine.generate([5], max_tokens=4).token_ids
print(json.dumps([*counts, tokens, checks, events["jaxpr_to_mlir_module_duration"]]))
"""
    first, second = (run_script(script, GRANITE, MOEMESH_CACHE=str(tmp_path)) for _ in range(2))
    assert first[1] <= 5  # weights of one shape, such as K's and V's, have equal programs under other names
    assert first[0] == second[0] == second[1] and first[2] == second[2]
    assert first[4] >= first[0] and second[4] == 0  # the programs that were traced
    checks = first[3]  # for NaN in updates: small programs, one for each shape of tensor and for each of 12 weights
    assert first[0] - checks <= 13 + 12 and checks < 10 + 12  # besides the steps and the like, a write for each weight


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
@pytest.mark.slow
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


def test_progress_bars(capsys):
    load_tiny(progress=True).close()
    shown = capsys.readouterr().err
    assert "Loading weights" in shown and "Compiling" in shown
    importlib.import_module("ipykernel")  # which does not make this a notebook
    load_tiny().close()
    assert not capsys.readouterr().err
