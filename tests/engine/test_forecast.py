"""`moemesh plan`, and whole models compiled for meshes of GPUs."""

import json
import math
import re

import jax.numpy as jnp
import pytest

from moemesh import CapacityError, InputError
from moemesh.cli import main
from moemesh.engine import runtime
from moemesh.engine.forecast import Forecast, Traffic, plan
from moemesh.engine.gpus import GPUS
from moemesh.engine.sizing import weight_bytes
from moemesh.engine.step import weights
from moemesh.model.config import Config
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape
from tests.support import MODELS, load_tiny, published_file

QWEN3_30B = MODELS.parents[2] / "benchmarks" / "qwen3-30b-a3b"
INSTRUCTION = re.compile(r" = \(?(\w+)\[([\d,]+)\]\S* (?:[^=]*\) )?([\w-]+)\(")
# These name an array, or update it in place.
NO_COPY = {"parameter", "get-tuple-element", "bitcast", "tuple", "while", "scatter", "dynamic-update-slice"}


def test_the_report_agrees_with_arithmetic_done_by_hand(capsys):
    assert main(["plan", str(QWEN3_30B), "--gpu", "h200", "--devices", "1", "--context", "1024", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["fits"] and report["weight_bytes_per_device"] == pytest.approx(2 * 30.53e9, rel=0.001)
    cache = 64 * 1024 * 48 * 2 * 4 * 128 * 2
    assert report["needed_cache_bytes_per_device"] == pytest.approx(cache, rel=0.001)
    experts, others = 2 * 28.99e9 * (1 - (15 / 16) ** 64), 2 * (1.54e9 - 151936 * 2048)
    assert report["memory_bound_tokens_per_second"] == pytest.approx(64 * 4.8e12 / (experts + others + cache), rel=0.01)
    assert report["exchange_bytes_per_token"] == 0


def test_without_devices_it_names_the_smallest_mesh(capsys):
    assert main(["plan", str(QWEN3_30B / "config.json")]) == 0
    shown = capsys.readouterr().out
    assert shown.startswith("2 x NVIDIA H100") and ": fits" in shown and "Limits" in shown
    assert not plan(QWEN3_30B, devices=1)["fits"]


def test_it_counts_the_weights_that_load_puts_on_a_device():
    with load_tiny("deepseek_v3_fp8", devices=4, tp=2) as engine:
        loaded = sum(array.addressable_shards[0].data.nbytes for array in weights(engine.model))
    assert plan(MODELS / "deepseek_v3_fp8", devices=4, tp=2, dtype="float32")["weight_bytes_per_device"] == loaded


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"gpu": "v100"}, InputError, "a100, h100, h200, b200"),
        ({"devices": 6, "tp": 4}, InputError, "does not divide"),
        ({"sequences": 2**16, "context": 40000, "tp": 1}, CapacityError, "no mesh"),
    ],
)
def test_a_plan_that_cannot_be_made(arguments, error, cause):
    with pytest.raises(error, match=cause):
        plan(QWEN3_30B, **arguments)


@pytest.mark.gpu_compile
@pytest.mark.slow
def test_compiling_reports_xlas_figures(capsys):
    assert main(["plan", str(MODELS / "qwen3_moe"), "--gpu=b200", "--devices=2", "--tp=1", "--compile"]) == 0
    shown = capsys.readouterr().out
    assert shown.startswith("2 x NVIDIA B200, tp=1: fits")
    assert re.findall(r"The (\w+) step", shown) == ["decode", "prefill"]
    assert re.findall(r"host syncs +(\d+)", shown) == ["0", "0"]
    assert re.findall(r"(\S+ kB) to other hosts", shown) == ["0.0 kB"] * 2
    assert shown.count("an estimate") == 2


def large_results(program, smallest):
    """The operations, fused ones too, that make an array of at least this many elements."""
    found = INSTRUCTION.findall(program)
    assert len(found) > 1000
    return {(op, dtype, shape) for dtype, shape, op in found if math.prod(map(int, shape.split(","))) >= smallest}


@pytest.mark.gpu_compile
@pytest.mark.full_size
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("name", "gpu", "devices", "tp"),
    [
        ("kimi-k3", "h100", 32, 8),
        ("kimi-k3", "h200", 16, 8),
        ("kimi-k2", "h100", 24, 4),
        ("glm-5.3-flash", "h100", 8, 4),
    ],
)
def test_a_frontier_model_compiles_fits_and_copies_nothing_large(name, gpu, devices, tp, spilled_bytes, tmp_path):
    config = Config(json.loads(published_file(f"configs/{name}.json").read_text()))
    forecast = Forecast.of(
        config, Target(jnp.bfloat16, MeshShape(devices, tp, devices // 8)), GPUS[gpu], Traffic(64, 8192)
    )
    assert forecast.fits
    stack = forecast.model.feed_forwards[-1].experts.down_proj.weight.buffer.shard_shape(forecast.mesh)
    for step, compiled in forecast.compile(config):
        text = compiled.forward.as_text()
        figures = forecast.step_figures(step, compiled)
        print(name, gpu, step, figures)
        assert figures["host_syncs"] == 0
        if (name, devices) == ("kimi-k3", 32):
            assert figures["launches_per_layer"] <= (50 if step == "decode" else 130)
            assert figures["bytes_to_other_hosts_per_layer"] <= 15e6
        assert "mosaic_gpu" in text and re.search(r" all-to-all(-start)?\(", text)
        assert figures["peak_bytes"] < GPUS[gpu].memory * runtime.GPU_MEMORY_FRACTION
        assert figures["weight_bytes"] == pytest.approx(weight_bytes(forecast.model), rel=0.02)
        # Four layers of one projection: far less than a stack of experts or the cache, and more than any activation.
        large = large_results(text, 4 * math.prod(stack[1:]))
        assert large and not {entry for entry in large if entry[0] not in NO_COPY | {"fusion"}}
        # A fusion that copied either would need the room for it.
        assert figures["temporary_bytes"] < (0.25e9 if step == "decode" else 2.5e9)
    for log in tmp_path.glob("sparse_attention*.ptxas"):  # it spills a few registers, which its own test bounds
        log.unlink()
    assert spilled_bytes() and not any(spilled_bytes())
