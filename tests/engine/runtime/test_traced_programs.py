import json
from contextlib import contextmanager
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moemesh.engine.engine import core_of
from moemesh.engine.runtime import surroundings
from moemesh.engine.runtime.compile_cache import ProgramCache
from moemesh.engine.runtime.traced_programs import TracedPrograms
from moemesh.engine.step.compiler import Compiler
from moemesh.kernels.usage import record
from moemesh.model.decoder import Decoder
from moemesh.model.families import FAMILIES
from tests.support import MODELS, assert_close, assert_matches_reference, load_tiny, run_python

SMALL = {"one_bucket": True, "max_batch_tokens": 16}


@contextmanager
def lowerings():
    names = []

    def listen(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def lower_scaling(gain):
    def scale(x):
        record("route", f"times {gain}")
        return {"scaled": gain * x + np.arange(4096)}

    return jax.jit(scale, donate_argnums=0).lower(jax.ShapeDtypeStruct((4096,), jnp.int32))


@pytest.fixture(scope="module")
def programs():
    with load_tiny(**SMALL) as engine:
        return core_of(engine)._worker.runner.compiler.programs


@pytest.fixture
def is_traced(programs, tmp_path, monkeypatch):
    """Gets a small program as a new start would, with the entries in `tmp_path`, and checks what it does."""
    monkeypatch.setattr(TracedPrograms, "_store", lambda _: ProgramCache(tmp_path))

    def get(gain=2):
        monkeypatch.setattr(programs, "usage", {})
        compiler = Compiler(programs, progress=False)
        with lowerings() as lowered:
            program = compiler.get("a program", lower_scaling, gain)
        given = jax.device_put(np.ones(4096, np.int32), may_alias=False)
        assert (program(given)["scaled"] == gain + np.arange(4096)).all() and given.is_deleted()
        assert compiler.kernels_run()["route"] == f"times {gain}"
        return bool(lowered)

    return get


def test_a_program_is_traced_once_for_each_argument(is_traced):
    assert [is_traced(2), is_traced(2), is_traced(3), is_traced(3), is_traced(2)] == [True, False, True, False, False]


@pytest.mark.parametrize("content", [b"", b"other", "another key's"])
def test_a_damaged_or_foreign_entry_is_replaced(is_traced, tmp_path, content):
    is_traced(2)
    (entry,) = tmp_path.iterdir()
    is_traced(3)
    (other,) = set(tmp_path.iterdir()) - {entry}
    ProgramCache(tmp_path).put(
        entry.name, ProgramCache(tmp_path).get(other.name) if content == "another key's" else content
    )
    assert [is_traced(2), is_traced(2)] == [True, False]


def test_an_entry_whose_executable_is_gone_is_a_miss(is_traced, monkeypatch):
    is_traced()
    monkeypatch.setattr("moemesh.engine.runtime.traced_programs._look_up", lambda *_: (None, None))
    assert is_traced()


def test_other_settings_software_or_hardware_are_a_miss(is_traced, monkeypatch):
    is_traced()
    with jax.default_matmul_precision("highest"):
        assert is_traced()
    with monkeypatch.context() as patch:
        patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
        assert is_traced()
    with monkeypatch.context() as patch:
        patch.setattr(surroundings, "_installation", lambda: "another")
        assert is_traced()
    assert not is_traced()


def test_the_source_the_native_library_and_the_versions_are_in_the_key(tmp_path, monkeypatch):
    monkeypatch.setattr(surroundings, "PACKAGE", tmp_path)
    monkeypatch.setattr(surroundings, "CPU_INFO", tmp_path / "cpuinfo")
    read = surroundings._installation.__wrapped__
    seen = [read()]
    for name, text in [("a.py", "1"), ("a.py", "2"), ("lib.so", "1"), ("cpuinfo", "flags : avx2")]:
        (tmp_path / name).write_text(text)
        seen.append(read())
    monkeypatch.setattr(jax, "__version__", "0.1")
    assert len({*seen, read()}) == 6


def test_nothing_is_kept_with_the_cache_off(is_traced, tmp_path):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        assert [is_traced(), is_traced()] == [True, True] and not list(tmp_path.iterdir())
    finally:
        jax.config.update("jax_enable_compilation_cache", True)


def test_a_program_that_calls_back_into_python_is_not_kept(programs, is_traced, tmp_path):
    def lower():
        return jax.jit(lambda x: jax.pure_callback(np.negative, x, x)).lower(1.0)

    assert Compiler(programs, progress=False).get("a callback", lower)(1.0) == -1
    assert not list(tmp_path.iterdir())


def test_a_program_that_calls_lapack_is_not_kept_since_only_lowering_loads_that(programs, is_traced, tmp_path):
    def lower():
        return jax.jit(jnp.linalg.cholesky).lower(jax.ShapeDtypeStruct((1, 1), jnp.float32))

    assert Compiler(programs, progress=False).get("a root", lower)(np.float32([[9]])) == 3
    assert not list(tmp_path.iterdir())


def test_a_jax_without_a_private_name_only_keeps_nothing(is_traced, monkeypatch):
    monkeypatch.setattr("moemesh.engine.runtime.traced_programs.compilation_cache", SimpleNamespace())
    assert [is_traced(), is_traced()] == [True, True]


def test_a_program_whose_tracing_has_an_effect_is_not_kept(programs, is_traced):
    def lower(notes):
        notes.append("traced")
        return lower_scaling(2)

    for notes in ([], []):
        Compiler(programs, progress=False).get("a program", lower, notes)
        assert notes == ["traced"]


def test_a_second_engine_traces_nothing_unless_its_model_is_another(monkeypatch):
    with load_tiny(**SMALL) as engine:
        assert_matches_reference(engine, "granitemoe")
        kernels = engine.stats().kernels
    with lowerings() as lowered, load_tiny(**SMALL) as engine:
        assert_matches_reference(engine, "granitemoe")
        assert engine.stats().kernels == kernels and not lowered

    class Doubling(Decoder):
        def logits(self, *arguments, **options):
            return 2 * super().logits(*arguments, **options)

    def build(root, config, original=FAMILIES["granitemoe"]):
        model = original(root, config)
        object.__setattr__(model, "__class__", Doubling)
        return model

    monkeypatch.setitem(FAMILIES, "granitemoe", build)
    with load_tiny(**SMALL) as engine:
        head = core_of(engine)._worker.runner.logits(np.eye(engine.model.hidden_size, dtype=np.float32))
    monkeypatch.undo()
    with load_tiny(**SMALL) as engine:
        assert_close(head, 2 * core_of(engine)._worker.runner.logits(np.eye(len(head), dtype=np.float32)))
    assert head.any()


@pytest.mark.matrix
@pytest.mark.parametrize("model", sorted(path.name for path in MODELS.iterdir()))
def test_a_second_process_traces_nothing_and_gives_the_same_bits(model):
    script = """
import json, sys
from tests.engine.runtime.test_traced_programs import SMALL, load_tiny, lowerings
with lowerings() as lowered, load_tiny(sys.argv[1], dtype="bfloat16", **SMALL) as engine:
    steps = engine.generate([5, 6, 7], max_tokens=3, ignore_eos=True, logprobs=1, seed=0).logprobs
    print(json.dumps([lowered, [step.logprob for step in steps], engine.stats().kernels]))
"""
    first, second = [run_python("-c", script, model) for _ in range(2)]
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr
    assert json.loads(second.stdout) == [[], *json.loads(first.stdout)[1:]]
