"""The trials of kernels at start-up, and `moemesh selftest`."""

import json
from functools import partial

import jax
import numpy as np
import pytest

from moemesh.engine.loading import blueprint
from moemesh.engine.trials import startup
from moemesh.engine.trials.pool import TrialPool
from moemesh.kernels.selection import MOSAIC, OPERATIONS, XLA, Kernels
from moemesh.kernels.trials.trial import difference
from tests.support import assert_matches_reference, load_tiny, run_python

unruly_pool = partial(TrialPool, modules=["tests.engine.trials.unruly_trials"], kernel_seconds=3)


def test_each_kernel_that_goes_wrong_is_named_and_the_rest_are_still_tried():
    results = list(unruly_pool(dict.fromkeys(OPERATIONS, MOSAIC), is_timed=True).results())
    assert {result.name: result.problem for result in results} == {
        "route: crashes": "crashed (Killed)",
        "route: works": None,
        "plan: hangs": "hung for 3 s",
        "attention: is wrong": "differs from its XLA version by 0.5",
        "delta_rule: does not lower": "failed (no such layout)",
        "sampler: works": None,
    }
    assert results[-1].error == 0 and results[-1].seconds > 0 and results[-1].xla_seconds > 0


def test_only_kernels_that_passed_are_remembered(monkeypatch, tmp_path, caplog):
    tried = []

    def pool(versions, **settings):
        tried.append(sorted(versions))
        return unruly_pool(versions, **settings | {"children": 1})

    monkeypatch.setattr(startup, "TrialPool", pool)
    monkeypatch.setattr(startup, "_cache_folder", lambda: tmp_path)
    check = partial(startup.failing_kernels, device=jax.devices()[0])
    assert check({"attention": MOSAIC, "sampler": MOSAIC}) == ["attention"]
    assert "The attention kernel differs from its XLA version" in caplog.text
    assert check({"sampler": MOSAIC}) == [] and tried == [["attention", "sampler"]]
    assert not startup.Passes(startup.fingerprint(jax.devices()[0])).has("attention", MOSAIC)
    assert not startup.Passes("another driver").has("sampler", MOSAIC)


def test_a_kernel_that_cannot_run_is_replaced_at_start_up(monkeypatch, caplog):
    on_a_cpu = Kernels(route=MOSAIC, plan=MOSAIC, delta_rule=MOSAIC)
    monkeypatch.setattr(blueprint, "select_kernels", lambda *_: on_a_cpu)
    monkeypatch.setattr(startup, "MOST_CHILDREN", 1)
    with load_tiny(devices=2) as engine:
        assert engine.stats().kernels["plan"] == "unused"
        assert_matches_reference(engine, "granitemoe")
        ran = engine.stats().kernels
    assert ran["route"] == ran["plan"] == XLA and ran["delta_rule"] == "unused"
    assert "route kernel failed" in caplog.text and "plan kernel failed" in caplog.text
    assert "delta_rule" not in caplog.text  # this model has no recurrent layers


@pytest.mark.parametrize(
    ("got", "want", "share"),
    [([1, -np.inf, 4.5], [1, -np.inf, 4], 0.125), ([1, -np.inf], [1, 2], np.inf), ([1, np.nan], [1, 2], np.nan)],
)
def test_the_difference_of_two_results(got, want, share):
    np.testing.assert_equal(difference([np.ones(1), np.array(got)], [np.ones(1), np.array(want, float)]), share)


@pytest.mark.slow
def test_the_self_test_needs_only_jax_flax_and_numpy(tmp_path):
    absent = "tokenizers tiktoken jinja2 huggingface_hub orbax fsspec aiohttp grpc llguidance psutil tqdm filelock"
    # Child processes run this too.
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))")
    result = run_python("-m", "moemesh", "selftest", "--devices=2", "--scale=1", "--json", PYTHONPATH=str(tmp_path))
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    operations = {entry["operation"] for entry in report["results"]}
    assert operations == {*OPERATIONS, "exchange"}
    assert report["ceiling"]["bytes_per_second"] > 0 and all(entry["seconds"] > 0 for entry in report["results"])
