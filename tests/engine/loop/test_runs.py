"""Whatever a drafter on the devices guesses, and however much of it is kept, replies are those of plain decoding."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from moemesh import MoemeshError
from moemesh.engine.loop import grammar_masks
from moemesh.engine.loop.launched_step import LaunchedStep
from moemesh.engine.loop.model_runner import ModelRunner
from tests.engine.loop.scripted_drafter import MOST_GUESSES, scripted
from tests.support import ADAPTERS, assert_close, copy_model, load_tiny, printed, random_prompts, two_processes

EVERY_LENGTH = set(range(MOST_GUESSES + 1))
PROMPTS = random_prompts([5, 14])
SAMPLED = {"temperature": 1, "seed": 0, "ignore_eos": True}
LETTERS = "".join(map(chr, range(33, 127)))
CHANGING_DEPTHS = (3, 3, 3, 0, 3, 3, 0, 0, 0, 1, 2)


def assert_same(completions, plain):
    for got, want in zip(completions, plain, strict=True):
        rounded = {"logprobs": None, "experts": None, "cached_tokens": 0}
        assert replace(got, **rounded) == replace(want, **rounded)
        assert np.array_equal(got.experts, want.experts)
        for ours, theirs in zip(got.logprobs or [], want.logprobs or [], strict=True):
            assert (ours.token_id, list(ours.top)) == (theirs.token_id, list(theirs.top))
            assert_close([ours.logprob, *ours.top.values()], [theirs.logprob, *theirs.top.values()])


def guess_and_compare(engine, prompts, options, **script):
    """Returns the drafter."""
    plain = engine.generate(prompts, **options)
    engine.flush_cache()
    with scripted(engine, prompts, plain, **script) as drafter:
        assert_same(engine.generate(prompts, **options), plain)
    return drafter


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"logprobs": 3, "top_p": 0.9},
        {"frequency_penalty": 1.5, "repetition_penalty": 1.3, "logprobs": 1, "logprobs_mode": "processed_logprobs"},
        {"logit_bias": {7: 3.0}},
        {"return_experts": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_hold_for_each_entry_of_a_run(engine, options):
    drafter = guess_and_compare(engine, PROMPTS, SAMPLED | {"max_tokens": 60} | options, depths=CHANGING_DEPTHS)
    assert set(drafter.kept) == EVERY_LENGTH


@pytest.mark.parametrize("place", range(MOST_GUESSES + 1))
def test_a_reply_ends_at_any_place_in_a_run(engine, place):
    prompt = PROMPTS[0]
    options = SAMPLED | {"max_tokens": 30, "logprobs": 1, "allowed_token_ids": engine.tokenizer.encode(LETTERS)}
    whole = engine.generate(prompt, **options)
    length = 8 + place
    last = whole.token_ids[length - 1]
    endings = [
        {"max_tokens": length},
        {"stop": whole.text[length - 3 : length]},
        {"stop_token_ids": [last]},
        {"stop_token_ids": [last], "min_tokens": length},
        {"stop_token_ids": [last], "min_tokens": length - 1},
    ]
    for ending in endings:
        plain = engine.generate(prompt, **options | ending)
        with scripted(engine, [prompt], [plain if "min_tokens" in ending else whole], right=MOST_GUESSES) as drafter:
            assert_same([engine.generate(prompt, **options | ending)], [plain])
        assert MOST_GUESSES in drafter.kept


@pytest.mark.parametrize("place", range(MOST_GUESSES + 1))
@pytest.mark.parametrize("right", [MOST_GUESSES, None])
def test_a_grammar_changes_its_phase_and_ends_at_any_place_in_a_run(engine, place, right):
    """Where a digit or the brace is due, a wrong guess may be allowed or not."""
    options = {"temperature": 1, "seed": 0, "logprobs": 1, "regex": rf"[a-z]{{{9 + place}}}\{{[1-8]{{9}}\}}"}
    assert sum(guess_and_compare(engine, PROMPTS, options, right=right).kept) > 10


def test_a_grammar_that_turns_slow_inside_a_run_is_held_and_goes_on(engine, monkeypatch):
    options = {"temperature": 1, "seed": 0, "regex": "[a-z]{20}[0-9]{20}"}
    plain = engine.generate(PROMPTS, **options)
    steps = itertools.count()

    def slow_down():
        if next(steps) == 3:
            monkeypatch.setattr(grammar_masks, "SLOW_SECONDS", -1)

    with scripted(engine, PROMPTS, plain, right=MOST_GUESSES) as drafter:
        monkeypatch.setattr(engine._core._worker.loop, "after_step", slow_down)
        assert_same(engine.generate(PROMPTS, **options), plain)
    assert MOST_GUESSES in drafter.kept and not drafter.runs[-1]


def test_a_stream_has_the_same_deltas_as_its_request_leaves_and_joins_the_decode_batch(engine):
    options = SAMPLED | {"max_tokens": 60}
    plain = list(engine.stream(PROMPTS[0], **options))
    with scripted(engine, PROMPTS[:1], [plain[-1].completion], depths=CHANGING_DEPTHS) as drafter:
        assert list(engine.stream(PROMPTS[0], **options)) == plain
    assert sum(drafter.kept)


def test_a_reply_fills_the_context(engine):
    prompts = random_prompts([engine.max_context - 20 - place for place in range(2)])
    assert guess_and_compare(engine, prompts, SAMPLED | {"max_tokens": 99}, right=MOST_GUESSES).kept


def test_a_step_is_launched_before_the_one_before_it_is_read(engine, monkeypatch):
    events = []

    def recording(function, name):
        return lambda *arguments: events.append(name) or function(*arguments)

    options = SAMPLED | {"max_tokens": 30}
    plain = engine.generate(PROMPTS[0], **options)
    with scripted(engine, PROMPTS[:1], [plain]) as drafter:
        monkeypatch.setattr(ModelRunner, "launch", recording(ModelRunner.launch, "launch"))
        monkeypatch.setattr(LaunchedStep, "read_tokens", recording(LaunchedStep.read_tokens, "read"))
        assert_same([engine.generate(PROMPTS[0], **options)], [plain])
    steps = len(drafter.runs)
    assert events == ["launch", *["launch", "read"] * (steps - 1), "read"]
    assert steps < 20 and set(drafter.kept) == EVERY_LENGTH


def test_at_depth_0_sequences_are_in_the_decode_batch_and_the_drafter_rests(engine):
    drafter = guess_and_compare(engine, PROMPTS, SAMPLED | {"max_tokens": 30}, depths=[3] * 3 + [0] * 99)
    assert drafter.kept and len(drafter.runs) > 20 and not any(drafter.runs[5:])


def test_the_host_counts_what_the_devices_kept(engine):
    before = engine.stats()
    drafter = guess_and_compare(engine, PROMPTS, SAMPLED | {"max_tokens": 30})
    after = engine.stats()
    assert after.accepted_tokens - before.accepted_tokens == sum(drafter.kept) > 0
    assert after.drafted_tokens - before.drafted_tokens > sum(drafter.kept)


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_pause_may_come_after_any_step(engine, mode):
    options = SAMPLED | {"max_tokens": 30, "logprobs": 0}
    plain = engine.generate(PROMPTS, **options)
    worker = engine._core._worker
    steps = itertools.count()

    def pause_and_resume():
        if next(steps) % 3 == 2:
            worker._mailbox.post(lambda: (worker._pause(mode), worker._pause(None)))

    with scripted(engine, PROMPTS, plain) as drafter, pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker.loop, "after_step", pause_and_resume)
        assert_same(engine.generate(PROMPTS, **options), plain)
    assert sum(drafter.kept)


def test_after_a_drafter_fails_the_next_requests_guess_again(engine):
    options = SAMPLED | {"max_tokens": 20}
    plain = engine.generate(PROMPTS, **options)
    with scripted(engine, PROMPTS, plain) as drafter:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(MoemeshError, match="step failed"):
            patch.setattr(drafter, "_guess", lambda *arguments: 1 / 0)
            engine.generate(PROMPTS, **options)
        assert_same(engine.generate(PROMPTS, **options), plain)
    assert sum(drafter.kept)


matrix = pytest.mark.matrix("runs")
CACHES = [
    pytest.param(("kimi_linear", {}), marks=pytest.mark.slow, id="states"),
    pytest.param(("gpt_oss_bf16", {}), marks=matrix, id="windows"),
    pytest.param(("deepseek_v4", {}), marks=matrix, id="pooled rows"),
    pytest.param(("deepseek_v32", {}), marks=matrix, id="indexer"),
    pytest.param(("gpt_oss_bf16", {"cache_dtype": "fp8"}), marks=matrix, id="windows in FP8"),
    pytest.param(("deepseek_v32", {"cache_dtype": "fp8"}), marks=matrix, id="latents in FP8"),
    pytest.param(("nemotron_h", {}), marks=matrix, id="mamba"),
    pytest.param(("qwen3_next", {"devices": 4, "tp": 2, "cache_tokens": 256}), marks=matrix, id="mesh"),
]


@pytest.fixture(scope="module", params=CACHES)
def cramped(request, tmp_path_factory):
    """Each data row has room for one sequence of 90 tokens, but not for two."""
    name, arguments = request.param
    model = copy_model(tmp_path_factory.mktemp(name), name, tokenizer="byte_level")
    with load_tiny(model, **{"max_batch_tokens": 8, "cache_tokens": 128} | arguments, one_bucket=True) as engine:
        yield engine


def test_every_kind_of_cache_forgets_rejected_guesses(cramped):
    """After each kept length there is a step with guesses, and one without."""
    options = SAMPLED | {"max_tokens": 70, "logprobs": 2}
    before = cramped.stats().preemptions
    drafter = guess_and_compare(cramped, random_prompts([9, 18, 21, 13]), options, depths=CHANGING_DEPTHS)
    cases = set()
    for step, following in itertools.pairwise(drafter.runs):
        for request, run in step.items():
            if run.count and run.kept is not None and request in following:
                cases.add((run.kept, following[request].count > 0))
    assert cases == set(itertools.product(EVERY_LENGTH, [False, True]))
    assert cramped.stats().preemptions > before


@pytest.mark.parametrize("right", [0, 2, MOST_GUESSES])
def test_the_next_turn_finds_no_guess_in_the_prefix_cache(cramped, right):
    (prompt,) = random_prompts([20])
    options = SAMPLED | {"max_tokens": 40, "logprobs": 2}
    whole = cramped.generate(prompt, **options)
    new_tokens = [token for token in whole.token_ids[15:] if token not in whole.token_ids[:15]]
    for last in new_tokens[:4]:
        cramped.flush_cache()
        with scripted(cramped, [prompt], [whole], right=right):
            reply = cramped.generate(prompt, **options, stop_token_ids=[last])
        next_turn = [*prompt, *reply.token_ids, 1, 2]
        resumed = cramped.generate(next_turn, **options | {"max_tokens": 2})
        assert resumed.cached_tokens >= 32
        cramped.flush_cache()
        assert_same([resumed], [cramped.generate(next_turn, **options | {"max_tokens": 2})])


def test_the_next_turn_is_right_after_a_stop_string_at_any_place_in_a_run(cramped):
    """The devices keep the guesses that follow the stop string, so a recurrent state is then past the reply's end."""
    (prompt,) = random_prompts([20])
    options = SAMPLED | {"max_tokens": 40, "logprobs": 2, "skip_special_tokens": False}
    deltas = list(cramped.stream(prompt, **options))
    whole = deltas[-1].completion
    kept_after_the_stop = set()
    for length in range(26, 30):
        cramped.flush_cache()
        stop = "".join(delta.text for delta in deltas[:length])
        with scripted(cramped, [prompt], [whole], right=MOST_GUESSES) as drafter:
            reply = cramped.generate(prompt, **options, stop=stop)
        assert reply.token_ids == whole.token_ids[:length]
        kept_after_the_stop.add(1 + sum(1 + kept for kept in drafter.kept) - length)

        next_turn = [*prompt, *reply.token_ids, 1, 2]
        resumed = cramped.generate(next_turn, **options | {"max_tokens": 2})
        assert resumed.cached_tokens >= 16
        cramped.flush_cache()
        assert_same([resumed], [cramped.generate(next_turn, **options | {"max_tokens": 2})])
    assert kept_after_the_stop == EVERY_LENGTH


@matrix
def test_runs_with_and_without_an_adapter_share_a_step():
    with load_tiny("qwen3_moe", max_batch_tokens=8, lora_rank=16, one_bucket=True) as engine:
        engine.load_adapter("tuned", ADAPTERS / "per_expert")
        options = SAMPLED | {"max_tokens": 30, "logprobs": 1, "options": [{"adapter": "tuned"}, {}]}
        assert set(guess_and_compare(engine, PROMPTS, options).kept) == EVERY_LENGTH


@matrix
def test_each_host_commits_its_own_rows_guesses_to_recurrent_states():
    prompts = [[5] * 9, [7, 7, 7, 7, 8] * 4]
    own_options = [{"logit_bias": {token: 4.0}} for token in (5, 7)]  # so that the two rows repeat different tokens
    options = {"max_tokens": 20, "temperature": 0, "ignore_eos": True, "logprobs": 0, "options": own_options}
    script = f"""
import json, sys
from moemesh.engine.loop.depths import Depths
from tests.support import load_tiny
Depths.forced = 3
hosts = dict(coordinator=sys.argv[1], num_processes=2, process_id=int(sys.argv[2]))
engine = load_tiny("qwen3_next", devices=2, tp=1, max_batch_tokens=8, one_bucket=True, **hosts)
for speculate in False, True:
    engine.flush_cache()
    done = engine.generate({prompts}, speculate=speculate, **{options})
    logprobs = [[step.logprob for step in each.logprobs] for each in done]
    print(json.dumps([[each.token_ids for each in done], logprobs, engine.stats().accepted_tokens]))
"""
    with two_processes(script) as processes:
        (first, log), _ = (process.communicate(timeout=400) for process in processes)
        assert [process.returncode for process in processes] == [0, 0], log
    (plain_tokens, plain_logprobs, _), (tokens, logprobs, accepted) = printed(first)
    assert tokens == plain_tokens and accepted > 0
    assert_close(logprobs, plain_logprobs)
