"""The Hopper path, lowered and compiled. The kernels' own suites interpret them."""

import re

import jax
import jax.numpy as jnp
import pytest

from moemesh.engine.inputs import Bucket
from moemesh.engine.step import Programs
from moemesh.kernels.plan import plan_dispatch
from moemesh.kernels.route import route
from moemesh.kernels.selection import MOSAIC, MOSAIC_INTERPRETED, select_kernels
from moemesh.model.batch import Capacity
from moemesh.model.config import Config
from moemesh.model.families import build_model
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape
from tests.h100 import absent_h100s
from tests.kernels.test_route import CASES
from tests.support import assert_close, expected, load_tiny

WIDE_MODEL = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "head_dim": 128,
    "num_experts": 896,
    "num_experts_per_tok": 16,
}


def route_and_plan(case):
    experts, rule, has_bias = CASES[case]

    def run(logits, bias):
        chosen, weights = route(logits, rule, bias if has_bias else None, version=MOSAIC)
        return plan_dispatch(chosen, 64, -(-experts // 64), version=MOSAIC), weights

    return jax.jit(run), [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((300, experts), (experts,))]


def test_a_whole_model_through_the_interpreted_kernels(no_races):
    reference = expected("granitemoe")
    with load_tiny(devices=4, tp=2, kernels=MOSAIC_INTERPRETED) as engine:
        assert_close(engine.logits(reference["token_ids"][:13]), reference["logits"][:13])
        assert engine.stats().kernels["route"] == engine.stats().kernels["plan"] == MOSAIC_INTERPRETED
    no_races()


@pytest.mark.parametrize("case", CASES)
def test_kernels_lower(case):
    function, arguments = route_and_plan(case)
    assert function.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 2


@pytest.mark.gpu_compile
@pytest.mark.parametrize("case", ["kimi-k3", "deepseek"])
def test_kernels_compile_without_spills(case, spilled_bytes):
    (function, arguments), (device,) = route_and_plan(case), absent_h100s(1)
    with jax.default_device(device):
        sharding = jax.sharding.SingleDeviceSharding(device)
        function.lower(*(argument.update(sharding=sharding) for argument in arguments)).compile()
    assert spilled_bytes() == [0, 0]


@pytest.mark.gpu_compile
@pytest.mark.parametrize("tokens", [16, 512])
def test_the_step_compiles_for_eight_h100s(tokens, spilled_bytes):
    devices, shape = absent_h100s(8), MeshShape(8, tp=2)
    model = build_model(Config(WIDE_MODEL), Target(jnp.bfloat16, shape, select_kernels(devices[0], jnp.bfloat16)))
    programs = Programs(model, shape.build(devices), Capacity(16384, 16, 16), model.vocab_size)

    compiled = programs.lower_step(Bucket(tokens, 16, 512)).compile()

    assert spilled_bytes() == [0, 0]
    assert re.search(r" all-to-all(-start)?\(", compiled.as_text())
    # One stack of experts is 4 GB on each device and the cache 3 GB, so neither is copied.
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * 2**30
