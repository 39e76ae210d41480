"""Logits against those of the reference, on many meshes."""

import json

import numpy as np
import pytest

from moemesh import Placement
from tests.support import (
    MODELS,
    assert_close,
    assert_decoding_equals_full_pass,
    assert_matches_reference,
    copy_model,
    expected,
    load_tiny,
    random_prompts,
)

VARIANTS = {
    (path.parent.name, name): changes
    for path in sorted(MODELS.glob("*/variants.json"))
    for name, changes in json.loads(path.read_text()).items()
}


@pytest.mark.parametrize(("devices", "tp"), [(1, 1), (3, 1), (4, 1), (4, 2), (8, 1), (8, 2), (4, 4)])
@pytest.mark.parametrize("model", ["granitemoe", "qwen3_moe"])  # 10 and 8 experts, 2 KV heads
def test_every_mesh(model, devices, tp):
    with load_tiny(model, devices=devices, tp=tp) as engine:
        assert_matches_reference(engine, model)


@pytest.mark.parametrize("model", sorted(path.name for path in MODELS.iterdir()))
def test_every_family_and_format(model):
    with load_tiny(model) as engine:
        assert_matches_reference(engine, model)
    with load_tiny(model, devices=8, tp=2, max_batch_tokens=4, max_sequences=2) as engine:
        assert_matches_reference(engine, model)
        assert_decoding_equals_full_pass(engine, random_prompts([1, 45, 16, 5, 33, 2, 17, 3, 9, 4]), new_tokens=6)


@pytest.mark.parametrize(("model", "variant"), VARIANTS)
def test_config_variants(tmp_path, model, variant):
    reference = expected(model)
    with load_tiny(copy_model(tmp_path, model, **VARIANTS[model, variant])) as engine:
        assert_close(engine.logits(reference["token_ids"])[-len(reference[variant]) :], reference[variant])


def test_replicas():
    with load_tiny(devices=4, redundant_experts=6) as engine:
        assert np.bincount(engine.placement.physical_to_logical[0]).sum() == 16
        assert_matches_reference(engine, "granitemoe")


def test_a_shuffled_placement_with_replicas_and_empty_slots():
    random = np.random.default_rng(0)
    table = [random.permutation([*range(8), *random.integers(8, size=5), -1, -1, -1]) for _ in range(3)]
    with load_tiny("qwen3_moe", devices=4, tp=2, placement=Placement(table)) as engine:
        assert_matches_reference(engine, "qwen3_moe")


@pytest.mark.parametrize(
    ("model", "devices", "tp"), [("granitemoe", 1, 1), pytest.param("glm5_next", 2, 2, marks=pytest.mark.slow)]
)
def test_chunked_prefill_and_batched_decoding(model, devices, tp):
    with load_tiny(model, devices=devices, tp=tp, max_batch_tokens=16) as engine:
        assert_matches_reference(engine, model)
        assert_decoding_equals_full_pass(engine, random_prompts([1, 70, 16, 5, 33, 2, 17, 3, 9, 4]), new_tokens=12)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_bfloat16_stays_near_float32(kernels):
    reference = expected("qwen3_moe")
    with load_tiny("qwen3_moe", dtype="bfloat16", devices=2, tp=2, kernels=kernels) as engine:
        errors = np.abs(engine.logits(reference["token_ids"]) - reference["logits"]).max(1)
    # The median, because rounding sends a few tokens to another expert. The logits' spread is 1.
    assert 1e-3 < np.median(errors) < 0.06
