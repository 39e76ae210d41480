"""The comparison of kernels at start-up, and `moemesh selftest`."""

import json
from dataclasses import replace

import jax

from moemesh.engine import loading
from moemesh.engine.selftest import SelfTest
from moemesh.kernels import route_gpu, trials
from moemesh.kernels.selection import MOSAIC, MOSAIC_INTERPRETED, XLA, Kernels
from tests.support import assert_matches_reference, load_tiny, run_python


def spoil_the_route_kernel(monkeypatch):
    monkeypatch.setattr(route_gpu, "_scores", lambda logits, rule: logits * logits)


def test_a_kernel_that_cannot_run_is_replaced_at_start_up(monkeypatch, caplog):
    monkeypatch.setattr(loading, "select_kernels", lambda *_: Kernels(route=MOSAIC, plan=MOSAIC))  # on a CPU
    with load_tiny(devices=2) as engine:
        assert set(engine.stats().kernels.values()) == {XLA}
        assert_matches_reference(engine, "granitemoe")
    assert "route kernel failed" in caplog.text and "plan kernel failed" in caplog.text


def test_only_a_kernel_that_is_wrong_fails_the_comparison(monkeypatch, caplog):
    spoil_the_route_kernel(monkeypatch)
    kernels = Kernels(route=MOSAIC_INTERPRETED, plan=MOSAIC_INTERPRETED)
    assert trials.failing_kernels(kernels, jax.devices()[0]) == ["route"]
    assert "differs from its XLA version" in caplog.text


def test_the_self_test_reports_a_wrong_kernel(monkeypatch):
    spoil_the_route_kernel(monkeypatch)
    results = SelfTest(jax.devices()[:1], replace(Kernels(), route=MOSAIC_INTERPRETED), scale=1).results()
    assert next(result for result in results if result.name.startswith("route")).problem.startswith("wrong by")


def test_the_self_test_needs_only_jax_flax_and_numpy():
    script = """
import sys
absent = "tokenizers tiktoken jinja2 huggingface_hub orbax fsspec aiohttp grpc llguidance psutil tqdm filelock"
sys.modules.update(dict.fromkeys(absent.split()))
from moemesh.cli import main
raise SystemExit(main(["selftest", "--devices=2", "--scale=1", "--json"]))
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    operations = {entry["name"].partition(":")[0] for entry in report["results"]}
    assert operations == {"route", "plan", "grouped_matmul", "quantized_matmul", "attention", "delta_rule", "exchange"}
    assert report["ceiling"]["bytes_per_second"] > 0 and all(e["bytes_per_second"] > 0 for e in report["results"])
