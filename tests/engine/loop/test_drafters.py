"""Draft heads and draft models in a running engine."""

import itertools
import json
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest

from tests.engine.loop.drafting import SMALL, proposals, scripted, set_depths
from tests.model.heads import HEADS, PLAIN_HEAD, expected_of_head, with_head
from tests.support import (
    MODELS,
    assert_close,
    expected,
    load_tiny,
    log_softmax,
    no_compilations,
    printed,
    random_adapter,
    random_placement,
    random_prompts,
    two_processes,
)

MATRIX = pytest.mark.matrix("drafters")
MESH = {"devices": 4, "tp": 2}
WRONG_AT = (7, 12, 13, 22, 31, 32, 38)
CHANGING_DEPTHS = (3, 3, 0, 0, 0, 0, 2, 3, 1, 0, 3)
PROMPTS = random_prompts([3, 40, 17])
SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "seed": 3}
ITSELF = {"speculate": "draft", "draft_model": MODELS / "qwen3_moe", "draft_tokens": 3}


def follow(engine, token_ids, prompt_length, length):
    completion = engine.generate(token_ids[:prompt_length], max_tokens=length - prompt_length, ignore_eos=True)
    assert completion.token_ids[: len(token_ids) - prompt_length] == token_ids[prompt_length:length]
    return completion


@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        ("deepseek_v3", {}),
        *(pytest.param(path.name, {}, marks=MATRIX) for path in sorted(HEADS.iterdir()) if path.name != "deepseek_v3"),
        pytest.param("granitemoe", {}, marks=MATRIX),
        pytest.param("glm4_moe", MESH, marks=MATRIX),
    ],
)
def test_a_head_guesses_from_the_references_logits(model, mesh, tmp_path):
    reference = expected_of_head(model)
    token_ids = reference["token_ids"].tolist()
    source = (
        {"model": model, "draft_model": PLAIN_HEAD} if model == "granitemoe" else {"model": with_head(model, tmp_path)}
    )
    with scripted(token_ids=token_ids, wrong_at=WRONG_AT, speculate="mtp", **source, **mesh) as (engine, scored):
        # Three deep, after a prompt in three chunks, and again after a hit on its prefix.
        set_depths(engine, 3)
        for cached_tokens in (0, 32):
            scored.clear()
            assert follow(engine, token_ids, 45, 50).cached_tokens == cached_tokens
            first_step = [each for each in scored if each.position - each.index == 46]
            assert {each.index for each in first_step} == {0, 1, 2}
            for each in first_step:
                assert_close(each.logits, reference["logits"][each.position - 2])

        # After guesses that were kept, guesses that were not, and steps without any.
        engine.flush_cache()
        scored.clear()
        set_depths(engine, *CHANGING_DEPTHS)
        follow(engine, token_ids, 2, 47)
        first_guesses = [each for each in scored if each.index == 0 and each.position <= 46]
        assert len({each.position for each in first_guesses}) > 10
        for each in first_guesses:
            assert_close(each.logits, reference["logits"][each.position - 2])
        stats = engine.stats()
        assert 10 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.parametrize(
    ("model", "draft_model", "mesh"),
    [
        pytest.param("llama", "mixtral", {}, marks=MATRIX),
        pytest.param("llama", "gpt_oss", {}, marks=MATRIX),  # windows in the drafter alone
        pytest.param("gpt_oss", "deepseek_v4", {}, marks=MATRIX),
        pytest.param("kimi_linear", "deepseek_v32", {}, marks=MATRIX),
        pytest.param("llama", "kimi_linear", {}, marks=MATRIX),
        pytest.param("qwen3_next", "nemotron_h", {}, marks=MATRIX),
        pytest.param("llama", "qwen3_next", MESH, marks=MATRIX),
        pytest.param("llama", "qwen3_moe_fp8", MESH, marks=MATRIX),
    ],
)
def test_a_draft_model_guesses_from_the_references_logits(model, draft_model, mesh):
    reference = expected(draft_model)
    token_ids = reference["token_ids"].tolist()
    drafter = {"speculate": "draft", "draft_model": MODELS / draft_model, "draft_tokens": 3}
    with scripted(model, token_ids, WRONG_AT, **drafter, **mesh) as (engine, scored):
        # It rests at depth 0, so the prefix that is cached then lacks its entries.
        set_depths(engine, 0)
        follow(engine, token_ids, 2, 36)
        assert not any(
            "draft model" in name or "guess for" in name for name in engine._core._worker.runner.compiler.compiled
        )
        set_depths(engine, 3)
        assert follow(engine, token_ids, 36, 48).cached_tokens >= 32

        for prompt_length in (2, 20):
            engine.flush_cache()
            set_depths(engine, *CHANGING_DEPTHS)
            follow(engine, token_ids, prompt_length, 48)

    on_script = [each for each in scored if set(WRONG_AT).isdisjoint(range(each.position - each.index, each.position))]
    on_script = [each for each in on_script if each.position <= len(token_ids)]
    assert len({each.position for each in on_script}) > 25
    for each in on_script:
        assert_close(each.logits, reference["logits"][each.position - 1])


@pytest.fixture(scope="module")
def engine():
    """One whose draft model is the model itself."""
    with load_tiny("qwen3_moe", **ITSELF, **SMALL) as engine:
        yield engine


def assert_keeps_every_guess(engine, **options):
    """And gives the tokens of plain decoding."""
    set_depths(engine, 3)
    options |= {"max_tokens": 24, "ignore_eos": True}
    plain = engine.generate(PROMPTS, speculate=0, **options)
    before = engine.stats()
    guessed = engine.generate(PROMPTS, **options)
    after = engine.stats()
    assert [each.token_ids for each in guessed] == [each.token_ids for each in plain]
    assert after.accepted_tokens - before.accepted_tokens == after.drafted_tokens - before.drafted_tokens > 40


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1, "seed": 1}, SAMPLED])
def test_a_draft_model_that_is_the_model_has_every_guess_kept(engine, options):
    assert_keeps_every_guess(engine, **options)


@pytest.mark.slow
def test_a_drafter_sleeps_on_the_host_and_wakes(engine):
    drafter = engine._core._worker.weights.drafter
    engine.sleep(offload_weights=True)
    assert not drafter.arrays
    engine.wake()
    assert_keeps_every_guess(engine, **SAMPLED)


def chi_squared(samples, probabilities):
    counts = Counter(samples)
    assert counts.keys() <= probabilities.keys()
    expected_counts = {outcome: len(samples) * probability for outcome, probability in probabilities.items()}
    assert min(expected_counts.values()) > 5
    return sum((counts[outcome] - count) ** 2 / count for outcome, count in expected_counts.items())


@pytest.mark.slow
def test_sampled_tokens_keep_the_models_distribution_and_the_guesses_do_not(engine):
    """The draft model gets a sharper output head, so it often agrees with the model, and is biased."""
    prompt = PROMPTS[0]
    options = {"temperature": 1.5, "top_k": 2, "max_tokens": 4, "ignore_eos": True}
    probabilities = {(): 1.0}  # of each reply so far
    for _ in range(3):
        longer = {}
        for tokens, probability in probabilities.items():
            logits = engine.logits([*prompt, *tokens])[-1]
            likeliest = np.argsort(logits)[-2:]
            chances = probability * np.exp(log_softmax(logits[likeliest] / options["temperature"]))
            longer |= {(*tokens, int(token)): chance for token, chance in zip(likeliest, chances, strict=True)}
        probabilities = longer

    drafter = engine._core._worker.weights.drafter
    output_head = drafter.module.lm_head.weight.get_value()
    sharper = [4 * array if array is output_head else array for array in drafter.arrays]
    set_depths(engine, 3)
    accepted_before = engine.stats().accepted_tokens
    with patch.object(drafter, "arrays", sharper), proposals() as seen:
        groups = [engine.generate(prompt, n=4, seed=seed, **options) for seed in range(0, 400, 4)]

    sampled = [tuple(each.token_ids[:3]) for each in itertools.chain(*groups)]
    # What a sampler would give that kept every guess.
    naive = [(tokens[-1], *guesses) for tokens, guesses in seen if len(tokens) == len(prompt) + 1]
    assert len(sampled) == len(naive) == 400
    limit = 24.32  # which chi-squared with 7 degrees of freedom exceeds once in 1,000
    assert chi_squared(sampled, probabilities) < limit < chi_squared(naive, probabilities)
    assert engine.stats().accepted_tokens - accepted_before > 300


@MATRIX
def test_a_drafter_that_gives_nan_changes_no_token():
    with load_tiny("qwen3_moe", **ITSELF, **SMALL) as engine:
        drafter = engine._core._worker.weights.drafter
        drafter.arrays = [array * np.nan if array.dtype == np.float32 else array for array in drafter.arrays]
        set_depths(engine, 3)
        options = {"max_tokens": 12, "ignore_eos": True, **SAMPLED}
        guessed = engine.generate(PROMPTS, **options)
        assert engine.stats().drafted_tokens > 30 > 5 > engine.stats().accepted_tokens
        plain = engine.generate(PROMPTS, speculate=0, **options)
        assert [each.token_ids for each in guessed] == [each.token_ids for each in plain]


@MATRIX
def test_a_drafter_works_on_a_mesh_with_an_8_bit_cache_a_rebalance_and_adapters(tmp_path):
    limits = {"redundant_experts": 4, "lora_rank": 2, "cache_dtype": "fp8"}
    with load_tiny("qwen3_moe", **ITSELF, **SMALL, **MESH, **limits) as engine:
        engine.rebalance(random_placement(engine, 0))
        assert_keeps_every_guess(engine, **SAMPLED)

        engine.load_adapter("tuned", random_adapter(engine, tmp_path / "tuned", 0))
        options = {"max_tokens": 24, "ignore_eos": True, "adapter": "tuned", **SAMPLED}
        before = engine.stats()
        guessed = engine.generate(PROMPTS, **options)
        after = engine.stats()
        assert after.accepted_tokens - before.accepted_tokens < after.drafted_tokens - before.drafted_tokens
        plain = engine.generate(PROMPTS, speculate=0, **options)
        assert [each.token_ids for each in guessed] == [each.token_ids for each in plain]


@MATRIX
@pytest.mark.parametrize(
    "drafter", [{"speculate": "mtp"}, ITSELF | {"draft_model": MODELS / "mixtral"}], ids=["head", "model"]
)
def test_a_warm_engine_compiles_nothing_to_guess(drafter):
    with load_tiny("glm4_moe", random_weights=True, **drafter, **SMALL) as engine:
        engine.warm_up()
        set_depths(engine, *CHANGING_DEPTHS)
        with no_compilations():
            engine.generate(PROMPTS, max_tokens=20, ignore_eos=True, **SAMPLED)
            engine.generate(PROMPTS[0], max_tokens=20, ignore_eos=True)
        assert engine.stats().drafted_tokens > 0


@MATRIX
@pytest.mark.parametrize("way", ["mtp", "draft"])
def test_two_processes_guess_as_one_does(way, tmp_path):
    folder = with_head("glm4_moe", tmp_path)
    drafter = {"speculate": way} | ({"draft_model": str(folder)} if way == "draft" else {})
    options = {"max_tokens": 12, "ignore_eos": True, **SAMPLED}
    script = f"""
import json, sys
from tests.engine.loop.drafting import SMALL, proposals, set_depths
from tests.support import load_tiny
model, coordinator, process = sys.argv[1:]
hosts = dict(coordinator=coordinator, num_processes=2, process_id=int(process))
engine = load_tiny(model, devices=2, tp=1, **{drafter}, **SMALL, **hosts)
set_depths(engine, 3)
with proposals() as seen:
    for prompt in {PROMPTS}:
        engine.generate(prompt, **{options})
print(json.dumps(seen))
"""
    with two_processes(script, folder) as processes:
        (first, log), _ = (process.communicate(timeout=400) for process in processes)
        assert [process.returncode for process in processes] == [0, 0], log

    with load_tiny(folder, **drafter, **SMALL) as engine, proposals() as seen:
        set_depths(engine, 3)
        for prompt in PROMPTS:
            engine.generate(prompt, **options)
    assert len(seen) > 5
    assert printed(first) == [json.loads(json.dumps(seen))]
