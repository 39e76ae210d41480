"""Guesses by n-grams and by a drafter, on each family whose cache is more than pages, against a pass without any."""

import itertools
import random
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from moemesh.engine.loop.depths import Depths
from moemesh.engine.loop.output_processor import OutputProcessor
from moemesh.engine.requests.speculation import Drafter
from tests import k3_oracle
from tests.engine.loop.scripted_drafter import MOST_GUESSES, scripted
from tests.support import assert_close, load_tiny, log_softmax, random_prompts

OPTIONS = {"temperature": 1, "seed": 0, "ignore_eos": True, "logprobs": 5}
EVERY_CASE = set(itertools.product(range(MOST_GUESSES + 1), [False, True]))
TWO_DEVICES = {"devices": 2, "tp": 2}
MODELS = {
    "kimi_k3": TWO_DEVICES,
    "glm5_next": {},
    "qwen3_5_moe": {},
    "nemotron_h": {"devices": 4, "tp": 2, "cache_tokens": 256},
    "gpt_oss_bf16": {},
    "gemma4_text": TWO_DEVICES,
    "mimo_v2_flash": {},
    "deepseek_v4": {},
    "glm_moe_dsa": {},
    "hy_v4": {},
}


@contextmanager
def by_ngrams(engine, prompts, completions):
    """Has requests guess the known replies, with any number right or with no guess. Yields the option that asks."""
    texts = [prompt + done.token_ids for prompt, done in zip(prompts, completions, strict=True)]

    def propose(drafter):
        tokens = drafter._tokens
        text = next(text for text in texts if text[: len(tokens)] == tokens)
        right = random.Random(str(tokens)).choice([*range(MOST_GUESSES + 1), None, None])
        guesses = [] if right is None else text[len(tokens) :][:MOST_GUESSES]
        return [token ^ (index == right) for index, token in enumerate(guesses)]

    with patch.object(Drafter, "propose", propose), patch.object(Depths, "forced", MOST_GUESSES):
        yield {"speculate": MOST_GUESSES}


@contextmanager
def by_a_drafter(engine, prompts, completions):
    with scripted(engine, prompts, completions, depths=(3, 3, 3, 0, 3, 3, 0, 0, 1, 3, 2)):
        yield {}


@contextmanager
def recorded_cases():
    """Yields a set that gets (the guesses that a step kept, whether its sequence guessed in its next step)."""
    process = OutputProcessor.process
    last_kept = {}
    cases = set()

    def record(outputs, launched, tokens):
        process(outputs, launched, tokens)
        for batch in launched.step:
            kept = {run.sequence: run.kept for run in batch.runs if run.count}
            for request in set(batch.sequences):
                cases.add((last_kept.get(request), request in kept))
                last_kept[request] = kept.get(request)

    with patch.object(OutputProcessor, "process", record):
        yield cases


def assert_matches(reference, prompt, completion):
    wanted = log_softmax(reference(prompt + completion.token_ids))[len(prompt) - 1 : -1]
    for row, step in zip(wanted, completion.logprobs, strict=True):
        assert_close([step.logprob, *step.top.values()], row[[step.token_id, *step.top]])


def assert_every_kept_length_amid_preemptions(engine, reference, guessing):
    prompts = random_prompts([1, 18, 21, 13])
    plain = engine.generate(prompts, max_tokens=80, **OPTIONS)
    engine.flush_cache()
    preemptions = engine.stats().preemptions

    with guessing(engine, prompts, plain) as asking, recorded_cases() as cases:
        completions = engine.generate(prompts, max_tokens=80, **OPTIONS, **asking)

    assert cases >= EVERY_CASE
    assert engine.stats().preemptions > preemptions
    assert [done.token_ids for done in completions] == [done.token_ids for done in plain]
    for prompt, completion in zip(prompts, completions, strict=True):
        assert_matches(reference, prompt, completion)


def assert_the_next_turn_resumes(engine, reference, guessing):
    """The replies end on both sides of a page's edge, with guesses written beyond them."""
    (prompt,) = random_prompts([20])
    whole = engine.generate(prompt, max_tokens=50, **OPTIONS)
    for length in range(42, 47):
        engine.flush_cache()
        with guessing(engine, [prompt], [whole]) as asking, recorded_cases() as cases:
            reply = engine.generate(prompt, max_tokens=length, **OPTIONS, **asking)
        assert any(kept for kept, _ in cases)

        next_turn = [*prompt, *reply.token_ids, 1, 2]
        resumed = engine.generate(next_turn, max_tokens=3, **OPTIONS)
        assert resumed.cached_tokens >= 48
        assert_matches(reference, next_turn, resumed)


@pytest.mark.matrix("runs")
@pytest.mark.parametrize("guessing", [by_ngrams, by_a_drafter])
@pytest.mark.parametrize("name", MODELS)
def test_rejected_guesses_leave_no_trace(name, guessing, tmp_path):
    """The engine is loaded without `speculate`, and a data row has no room for two long replies."""
    is_k3 = name == "kimi_k3"
    model = k3_oracle.write_checkpoint(tmp_path, num_layers=4) if is_k3 else name
    with load_tiny(model, **{"max_batch_tokens": 8, "cache_tokens": 128} | MODELS[name], one_bucket=True) as engine:
        reference = k3_oracle.Oracle(model) if is_k3 else engine.logits
        assert_every_kept_length_amid_preemptions(engine, reference, guessing)
        assert_the_next_turn_resumes(engine, reference, guessing)
