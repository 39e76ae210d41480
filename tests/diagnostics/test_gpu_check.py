"""`moemesh gpu-check`, scaled down, and the parts of it that only a GPU would exercise."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from moemesh.cli import main
from moemesh.diagnostics import gpu_check
from moemesh.diagnostics.ceilings import Ceilings
from moemesh.diagnostics.logits import SMALL_MODELS, Candidate, Reference
from moemesh.diagnostics.profile import KernelTime, Profile, read_launches
from moemesh.diagnostics.report import Machine, Report
from moemesh.diagnostics.shapes import QWEN3_30B_A3B, KernelVersions
from moemesh.diagnostics.speed import Scenario, Timing

H100 = Machine("NVIDIA H100 80GB HBM3", "gpu", "0.11.2", "", {"route": "mosaic_gpu"})
# Times are in picoseconds. The copy overlaps the second matmul, and the last line repeats the first.
GPU_TRACE = """
planes {
  name: "/device:GPU:0"
  lines { id: 1 name: "Stream #13(Compute)"
    events { metadata_id: 1 offset_ps: 0 duration_ps: 4000000000
      stats { metadata_id: 1 str_value: "regs:96 grid:132,1,1 block:128,1,1" }
      stats { metadata_id: 2 str_value: "mixer" } }
    events { metadata_id: 1 offset_ps: 6000000000 duration_ps: 2000000000
      stats { metadata_id: 1 str_value: "regs:96 grid:132,1,1 block:128,1,1" } } }
  lines { id: 2 name: "Stream #14(MemcpyD2H)" events { metadata_id: 2 offset_ps: 7000000000 duration_ps: 3000000000 } }
  lines { id: 3 name: "XLA Ops" events { metadata_id: 1 offset_ps: 0 duration_ps: 4000000000 } }
  event_metadata { key: 1 value { id: 1 name: "matmul" } }
  event_metadata { key: 2 value { id: 2 name: "MemcpyD2H" } }
  stat_metadata { key: 1 value { id: 1 name: "kernel_details" } }
  stat_metadata { key: 2 value { id: 2 name: "name" } }
}"""


def test_a_gpus_trace_is_summed_by_kernel_and_step():
    launches = list(read_launches(jax.profiler.ProfileData.from_text_proto(GPU_TRACE), "gpu"))
    profile = Profile.of(launches, steps=2)
    assert profile.busy_seconds == pytest.approx(0.004)
    assert profile.kernels == [
        KernelTime("matmul grid:132,1,1", "mixer", 1, pytest.approx(0.003)),
        KernelTime("MemcpyD2H", "", 0.5, pytest.approx(0.0015)),
    ]


def test_the_report_gives_shares_of_the_measured_and_the_published_limit(tmp_path):
    decode = Scenario("decode", 1, 32, 8, target=0.6)
    prefill = Scenario("prefill", 1, 2048, 0)
    timings = {decode: Timing(0.004, 1, 36, 8, 6.7e9, 6e9), prefill: Timing(0.1, 2048, 2048, 128, 60e9, 39.56e12)}
    Report(tmp_path, H100, Ceilings(2.5e12, 800e12), timings=timings, profiles={decode: Profile(0.003, [])}).save()
    text = (tmp_path / "report.txt").read_text()
    assert "67% of measured, 50% of published; the target is 60%" in text and "idle for 25%" in text
    assert "49% of measured, 40% of published\n" in text


def test_a_replaced_kernel_is_a_failure(tmp_path):
    check = gpu_check.GpuCheck(Report(tmp_path, H100), ["speed"])
    check._note_kernels("logits", KernelVersions({"route": "mosaic_gpu"}, {"route": "mosaic_gpu"}))
    check._note_kernels("speed", KernelVersions({"route": "xla"}, {"route": "xla"}))
    assert list(check.report.problems) == ["speed: XLA replaced the kernels for route"]


def test_the_timed_shape_is_the_benchmarks():
    published = json.loads((Path(__file__).parents[2] / "benchmarks/qwen3-30b-a3b/config.json").read_text())
    assert QWEN3_30B_A3B.items() <= published.items()


def test_without_a_gpu_it_says_so(tmp_path, capsys):
    assert main(["gpu-check", "--out", str(tmp_path)]) == 1
    assert "JAX finds no GPU" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "spoilt"),
    [
        (SMALL_MODELS[0], {"1.self_attn.q_proj.weight": (2048, 512), "1.mlp.experts.3.down_proj.weight": (512, 512)}),
        (SMALL_MODELS[1], {"2.self_attn.b_proj.weight": (4, 512)}),
    ],
    ids=["GQA", "hybrid"],
)
def test_rounding_passes_the_comparison_of_logits_and_one_wrong_matrix_does_not(model, spoilt):
    reference = Reference(model)

    def problems(candidate):
        return [reference.compare(observations).problem for observations in candidate.observe().values()]

    assert problems(Candidate(model)) == [None, None]
    for name, shape in spoilt.items():
        candidate = Candidate(model)
        candidate._engine.update_weights({f"model.layers.{name}": np.zeros(shape, np.float32)})
        assert all(problems(candidate)), name


@pytest.mark.slow
def test_a_stage_that_fails_does_not_stop_the_others(tmp_path, monkeypatch, capsys):
    broken = replace(SMALL_MODELS[0], name="broken", config={"model_type": "none"})
    monkeypatch.setattr(gpu_check, "SMALL_MODELS", [SMALL_MODELS[0], broken])
    assert main(["gpu-check", "--small", "--layers=1", "--out", str(tmp_path)]) == 1
    report = json.loads((tmp_path / "report.json").read_text())
    (problem,) = report["problems"]
    assert problem.startswith("logits, broken failed") and problem in capsys.readouterr().err
    assert list(report["logits"]) == ["GQA: prefill", "GQA: decode"]
    assert report["kernels_run"]["speed"]["route"] == "xla" and report["kernels_run"]["speed"]["delta_rule"] == "unused"

    batch, single, prefill = report["speed"]
    assert single["experts_read"] == 8 and prefill["tokens"] == 16
    assert batch["experts_read"] == pytest.approx(16 * (1 - 0.5**4), rel=0.05)  # as even routing would have it
    assert batch["bytes_read"] - single["bytes_read"] > (batch["experts_read"] - 8) * 3 * 128 * 64 * 2
    assert all(step["profile"]["busy_seconds"] > 0 for step in report["speed"])
