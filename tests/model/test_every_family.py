"""Every feature on every family and format. All but the first test are the matrix, which CI samples."""

import json

import jax
import numpy as np
import optax
import pytest

import moemesh
from moemesh.convert.conversion import convert_checkpoint
from moemesh.model.families import FAMILIES
from tests.support import (
    ADAPTERS,
    MODELS,
    WIDE_MESH,
    assert_close,
    assert_decoding_equals_full_pass,
    assert_matches_peft,
    assert_matches_reference,
    bfloat16_errors_of,
    copy_model,
    expected,
    folder_contents,
    full_placement,
    load_tiny,
    log_softmax,
    other_weights,
    random_lora,
    random_prompts,
    read_tensors,
    reference_bfloat16_errors,
    weight_bits,
    write_tensors,
)

NAMES = sorted(path.name for path in MODELS.iterdir())
# Each of the four data rows has room for the reference's 83 tokens, but not for two sequences of 50.
CRAMPED_MESH = WIDE_MESH | {"cache_tokens": 4 * 96, "lora_rank": 4}
GREEDY = {"ignore_eos": True, "temperature": 0}

matrix = pytest.mark.matrix


@pytest.fixture(scope="module", params=NAMES)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def engine(model):
    """Each test leaves it with the weights that it was loaded with."""
    with load_tiny(model, **CRAMPED_MESH) as engine:
        yield engine


def test_every_family_has_a_fixture():
    kinds = {json.loads(path.read_text())["model_type"] for path in MODELS.glob("*/config.json")}
    assert {FAMILIES[kind] for kind in [*kinds, "kimi_k3"]} == set(FAMILIES.values())  # test_kimi_k3.py has that one


def test_logits_on_one_device(model):
    with load_tiny(model) as engine:
        assert_matches_reference(engine, model)


@matrix
def test_bfloat16_is_nearer_to_float32_than_the_references_own(model):
    errors = bfloat16_errors_of(model, model)
    np.testing.assert_array_less(errors, reference_bfloat16_errors(model))
    assert errors[0] > 1e-3  # so it did not run in float32


@matrix
def test_logits_on_eight_devices(engine, model):
    assert_matches_reference(engine, model)


@matrix
def test_batched_decoding_and_preemption(engine):
    before = engine.stats().preemptions
    assert_decoding_equals_full_pass(engine, random_prompts([1, 45, 26, 25, 33, 22, 27, 23, 9]), new_tokens=30)
    assert engine.stats().preemptions > before


@matrix
def test_scores(engine, model):
    reference = expected(model)
    tokens = reference["token_ids"].tolist()
    want = log_softmax(reference["logits"])[np.arange(len(tokens) - 1), tokens[1:]]
    starts = [1, 30, 70]
    scores = engine.score([tokens[:start] for start in starts], [tokens[start:] for start in starts])
    for start, got in zip(starts, scores, strict=True):
        assert_close(got, want[start - 1 :])


@matrix
def test_the_prefix_cache(engine, model):
    reference = expected(model)
    tokens = reference["token_ids"].tolist()
    logprobs = log_softmax(reference["logits"])

    def cached_tokens(length):
        completion = engine.generate(tokens[:length], max_tokens=1, logprobs=20)
        top = completion.logprobs[0].top
        assert_close(list(top.values()), logprobs[length - 1, list(top)])
        return completion.cached_tokens

    engine.flush_cache()
    assert [cached_tokens(length) for length in (37, 70, 67)] == [0, 32, 64]


@matrix
def test_speculation(engine):
    prompts = [[5] * 9, [7, 7, 7, 7, 8] * 4]
    bias = 4.0 if engine.model.is_recurrent else 2.0  # enough that a reply repeats itself, and so has guesses
    options = GREEDY | {"max_tokens": 40, "logprobs": 0, "logit_bias": {7: bias}}
    before = engine.stats().drafted_tokens
    guessed = engine.generate(prompts, speculate=True, **options)
    assert engine.stats().drafted_tokens > before
    for got, want in zip(guessed, engine.generate(prompts, **options), strict=True):
        assert got.token_ids == want.token_ids
        assert_close([step.logprob for step in got.logprobs], [step.logprob for step in want.logprobs])


@matrix
def test_rebalancing(engine, model):
    if engine.model.moe is None:
        pytest.skip("it has no experts")
    assert engine.rebalance(full_placement(engine, 0)).moved_slots
    assert_matches_reference(engine, model)
    engine.rebalance()
    assert_matches_reference(engine, model)


@matrix
def test_weight_updates_give_the_bits_of_a_fresh_load(engine, model, tmp_path):
    placement = {}
    if engine.model.moe is not None:
        engine.rebalance(full_placement(engine, 1))
        placement = {"placement": engine.placement}
    loaded = weight_bits(engine)
    others = other_weights(read_tensors(MODELS / model), 0)
    write_tensors(copy_model(tmp_path, model), others)
    with load_tiny(tmp_path, **CRAMPED_MESH, **placement) as fresh:
        want = weight_bits(fresh)

    try:
        engine.update_weights(jax.device_put(others))
        assert weight_bits(engine) == want != loaded
    finally:
        engine.update_weights(MODELS / model)
    assert weight_bits(engine) == loaded


@matrix
def test_an_adapter_of_all_linear_layers_matches_peft(engine, model):
    folder = ADAPTERS / "all_linear" / model
    if not folder.exists():
        pytest.skip("another fixture has this family's adapter")
    engine.load_adapter("x", folder)
    try:
        assert_matches_peft(engine, "x", folder)
    finally:
        engine.unload_adapter("x")


@matrix
def test_training_gives_the_served_loss_and_its_slope(engine, tmp_path):
    lora = moemesh.Lora(engine, rank=2, targets=["down_proj" if engine.model.moe is None else "experts"])
    params = random_lora(lora, 0)
    (tokens,) = random_prompts([30])
    examples = [(tokens[:1], tokens[1:])]
    loss, gradients = lora.loss_and_gradients(params, examples)

    engine.load_adapter("x", lora.export(params, tmp_path))
    served = engine.logits(tokens, "x")
    engine.unload_adapter("x")
    assert_close(loss, -log_softmax(served)[range(29), tokens[1:]].mean())

    norm = optax.tree.norm(gradients)
    slopes = []
    for step in (-4e-4, 4e-4):  # a token may change its experts on one side, and the loss then jumps
        moved = optax.tree.add_scale(params, step / norm, gradients)
        slopes.append(float(lora.loss_and_gradients(moved, examples)[0] - loss) / step)
    assert pytest.approx(float(norm), rel=0.02) in slopes


@matrix
def test_a_converted_checkpoint_loads_and_converts_back(model, tmp_path):
    converted = convert_checkpoint(MODELS / model, tmp_path / "orbax")
    with load_tiny(converted, **CRAMPED_MESH) as ours, load_tiny(model, **CRAMPED_MESH) as published:
        assert weight_bits(ours) == weight_bits(published)
    assert folder_contents(convert_checkpoint(converted, tmp_path / "back")) == folder_contents(MODELS / model)
