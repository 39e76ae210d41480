"""`TrainableHead`, and the script that trains one, up to an engine that accepts its guesses."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import moemesh
from moemesh import InputError
from moemesh.model.families import build_head, build_model
from tests.engine.loop.drafting import SMALL
from tests.model.heads import DEEPER
from tests.model.test_draft_heads import ONE_DEVICE, drafted_logits, loaded
from tests.support import MODELS, assert_close, copy_model, expected, load_tiny, random_prompts, run_python

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.fixture(scope="module")
def model():
    return moemesh.load_model(MODELS / "granitemoe", devices=1, dtype="float32")


@pytest.mark.slow
def test_a_trained_head_is_accepted_far_more_often_than_a_random_one(tmp_path, monkeypatch):
    """A random model's text has little to generalise from, so the head is judged on the text that it learnt."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    script = importlib.import_module("train_head")
    monkeypatch.setattr(script, "LEARNING_RATE", 1e-2)
    model = moemesh.load_model(MODELS / "llama", devices=1, dtype="float32")
    head = moemesh.TrainableHead(model)
    prompts = random_prompts([8] * 6)

    def replies_and_acceptance():
        before = engine.stats()
        completions = engine.generate(prompts, max_tokens=24, temperature=0, ignore_eos=True)
        after = engine.stats()
        acceptance = (after.accepted_tokens - before.accepted_tokens) / (after.drafted_tokens - before.drafted_tokens)
        return [completion.token_ids for completion in completions], acceptance

    folder = head.export(head.init(), tmp_path / "head")
    with load_tiny("llama", speculate="mtp", draft_model=folder, draft_tokens=1, **SMALL) as engine:
        replies, of_random = replies_and_acceptance()
        engine.update_weights(script.train(head, script.read_essays(model, prompts, replies), steps=150))
        same_replies, of_trained = replies_and_acceptance()

    assert same_replies == replies
    assert np.mean(np.diff(replies) == 0) < 0.3  # so a head that only repeats its token would fail
    assert of_random < 0.1 and of_trained > 0.6


@pytest.mark.matrix("draft heads")
def test_an_exported_head_computes_through_its_cache_what_it_did_in_training(model, tmp_path):
    head = moemesh.TrainableHead(model, intermediate_size=24)
    params = head.init(seed=1)
    token_ids = expected("granitemoe")["token_ids"][:40]
    embeddings, output = head.vocabulary(np.arange(model.vocab_size))
    states = model(token_ids[None], trace=True).hidden_states[-1]
    assert_close(states[0] @ output.T, expected("granitemoe")["logits"][:40])
    guessed = head(params, states[:, :-1], embeddings[token_ids[None, 1:]])

    served = loaded(build_head, head.export(params, tmp_path / "head"), ONE_DEVICE)
    logits = drafted_logits(loaded(build_model, MODELS / "granitemoe", ONE_DEVICE), served, token_ids, ONE_DEVICE)
    assert_close(logits[:-DEEPER], guessed[0, :-DEEPER] @ output.T)


@pytest.mark.matrix("draft heads")
@pytest.mark.parametrize(("name", "devices", "tp"), [("granitemoe", 4, 2), ("deepseek_v3", 1, 1)])
def test_the_vocabulary_is_that_of_the_models_own_head(name, devices, tp):
    model = moemesh.load_model(MODELS / name, devices=devices, tp=tp, dtype="float32")
    head = moemesh.TrainableHead(model)
    token_ids = expected(name)["token_ids"][None, :16]
    embeddings, output = head.vocabulary(np.arange(model.vocab_size))
    states = np.asarray(model(token_ids, trace=True).hidden_states)
    assert_close(model.embedding_scale * embeddings[token_ids], states[0])
    assert_close(states[-1, 0] @ output.T, expected(name)["logits"][:16])
    assert np.isfinite(head(head.init(), states[-1], embeddings[token_ids])).all()


@pytest.mark.matrix("draft heads")
def test_the_script_runs_scaled_down(tmp_path):
    folder = copy_model(tmp_path / "model", tokenizer="byte_level")
    arguments = ["--model", folder, "--essays=10", "--tokens=8", "--steps=3"]
    result = run_python(BENCHMARKS / "train_head.py", tmp_path / "head", *arguments)
    assert result.returncode == 0, result.stderr
    assert re.search(r"held-out essays: \d+\.\d%", result.stdout)
    load_tiny(speculate="mtp", draft_model=tmp_path / "head").close()


def test_bad_arguments_are_refused(model, tmp_path):
    head = moemesh.TrainableHead(model)
    params = head.init()
    states = np.zeros((1, 3, model.hidden_size), np.float32)
    diverged = params | {"mtp.norm.weight": np.full(model.hidden_size, np.nan)}
    for call, message in [
        (lambda: moemesh.TrainableHead("granite"), "model must be"),
        (lambda: moemesh.TrainableHead(model, intermediate_size=0), "intermediate_size"),
        (lambda: head.vocabulary([model.vocab_size]), "integers from 0 to 316"),
        (lambda: head(params, states, states[:, 1:]), r"both be \[batch, tokens, 40\]"),
        (lambda: head({}, states, states), "names and shapes"),
        (lambda: head.export(diverged, tmp_path / "head"), "mtp.norm.weight has values that are not finite"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert not (tmp_path / "head").exists()
