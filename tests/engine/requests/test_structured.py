import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pydantic
import pytest

from moemesh import InputError, LimitError, MoemeshError
from moemesh.text.grammars.constraint import Constraint
from tests import k3_oracle
from tests.schemas import WEATHER, bounded_schema, tool
from tests.support import copy_model, load_tiny
from tests.text.kimi_vocabulary import write_tokenizer

MESSAGES = [{"role": "user", "content": "Hello"}]
NOW = {"name": "now"}
WANDER = {"temperature": 1, "seed": 0, "max_tokens": 200}


def test_each_kind_of_form(engine):
    class Pet(pydantic.BaseModel, extra="forbid"):
        name: str = pydantic.Field(max_length=5)
        legs: int = pydantic.Field(ge=0, le=8)

    for completion in engine.generate("a", json_schema=Pet, n=4, **WANDER):
        assert completion.finish_reason == "stop" and Pet.model_validate_json(completion.text)
    assert re.fullmatch(r"\d{3}/[가-힣]{2}", engine.generate("a", regex=r"\d{3}/[가-힣]{2}", **WANDER).text)
    for grammar in ('start: "(" WORD ")"\nWORD: "yes" | "no"', 'root ::= "(" ("yes" | "no") ")"'):
        assert engine.generate("a", grammar=grammar, **WANDER).text in ("(yes)", "(no)")
    closers = {engine.tokenizer.encode(mark)[0]: 9 for mark in '"}'}
    assert isinstance(json.loads(engine.generate("a", json_mode=True, logit_bias=closers, **WANDER).text), dict)


@pytest.mark.parametrize("extra", ["ignore", "allow"])
def test_a_pydantic_model_gets_further_keys_only_if_it_keeps_them(engine, extra):
    class Collar(pydantic.BaseModel, extra=extra):
        is_red: bool

    class Pet(pydantic.BaseModel, extra=extra):
        collar: Collar

    commas = {engine.tokenizer.encode(",")[0]: 100}
    assert ("," in engine.generate("a", json_schema=Pet, logit_bias=commas, **WANDER).text) == (extra == "allow")


@pytest.mark.parametrize("end", [0, 2, 77])
def test_each_end_token_finishes_a_whole_value_and_none_comes_earlier(engine, end):
    completion = engine.generate("a", regex="[a-c]{3,9}", logit_bias={end: 100}, stop_token_ids=[77])
    assert (len(completion.text), completion.token_ids[-1], completion.stop) == (3, end, end)


def test_whitespace_cannot_run_on(engine):
    spaces = {engine.tokenizer.encode(space)[0]: 100 for space in " \n\t"}
    completion = engine.generate("a", json_schema=WEATHER["function"]["parameters"], logit_bias=spaces, max_tokens=250)
    assert completion.finish_reason == "stop" and "city" in json.loads(completion.text)


@pytest.mark.parametrize(("model", "vocabulary"), [("qwen3_moe", "byte_level"), ("granitemoe", "sentencepiece_like")])
def test_a_tokenizer_wider_or_narrower_than_the_model(tmp_path, model, vocabulary):
    with load_tiny(copy_model(tmp_path, model, tokenizer=vocabulary), max_batch_tokens=4, one_bucket=True) as engine:
        sizes = engine.model.vocab_size, engine.tokenizer.vocab_size
        assert sizes[0] != sizes[1] and min(sizes) % 32
        padding = dict.fromkeys(range(sizes[1], sizes[0]), 100)
        completion = engine.generate([5], regex="[A-C]{4}the", logit_bias=padding, **WANDER)
        assert re.fullmatch("[A-C]{4}the", completion.text) and max(completion.token_ids) < min(sizes)


@pytest.mark.parametrize("thinking", ["off", "by the model", "by the prompt"])
@pytest.mark.parametrize("form", ["schema", "tools"])
def test_the_grammar_starts_after_the_reasoning(engine, monkeypatch, thinking, form):
    start, end = (engine.tokenizer.encode(marker, markers=True)[0] for marker in ("<think>", "</think>"))
    prompt = [5, start] if thinking == "by the prompt" else [5]
    monkeypatch.setattr(engine.tokenizer, "encode_chat", lambda *_: prompt)
    schema = WEATHER["function"]["parameters"]
    biases = {start: -900 if thinking == "off" else 900, end: 35}
    asked = {"json_schema": schema} if form == "schema" else {"tools": [WEATHER], "tool_choice": "weather"}
    reply = engine.chat(MESSAGES, logit_bias=biases, **asked, **WANDER | {"temperature": 10})
    assert bool(reply.reasoning) == bool(reply.reasoning_tokens) == (thinking != "off")
    assert reply.finish_reason == ("stop" if form == "schema" else "tool_calls")
    jsonschema.validate(json.loads(reply.text if form == "schema" else reply.tool_calls[0].arguments), schema)


def test_a_strict_tool_is_enforced_once_the_model_starts_a_call(engine):
    def answer(is_strict):
        declared = {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}, "strict": is_strict}
        (request,) = engine._core._admission.replies([MESSAGES], {"tools": [declared]})
        return request.constraint

    assert answer(False) is None
    for arguments, is_valid in ('{"city": "Oslo"}', True), ('{"city": 1}', False):
        call = engine.tokenizer.encode(f'Well. <tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>')
        assert (answer(True).matcher.validate_tokens(call) == len(call)) == is_valid


def test_a_guessed_tool_format_is_reported_once_there_are_tools(engine, monkeypatch, caplog):
    monkeypatch.setattr(engine._core.prompts.processor, "format_doubt", "it is Harmony")
    engine.chat(MESSAGES, max_tokens=1)
    assert "tool_format" not in caplog.text
    for _ in range(2):
        engine.chat(MESSAGES, tools=[NOW], max_tokens=1)
    assert caplog.text.count("tool_format") == caplog.text.count("it is Harmony") == 1


def test_tools_that_cannot_fit_are_refused_before_their_schemas_are_read(engine):
    with pytest.raises(InputError, match="the prompt is too long"):
        engine.chat(MESSAGES, tools=[{"name": "f", "description": "x" * 2**21, "parameters": "not a schema"}])


def test_a_slow_grammar_delays_only_its_own_request(engine, monkeypatch):
    want = engine.generate("a", regex="[a-z]{30}", **WANDER)
    update = Constraint.update
    may_go_on = threading.Event()

    def slow_update(self):
        if threading.current_thread().name == "moemesh-engine" and not may_go_on.is_set():
            until = time.thread_time() + 0.03
            while time.thread_time() < until:
                pass
        else:
            assert may_go_on.wait(60)
        update(self)

    monkeypatch.setattr(Constraint, "update", slow_update)
    stream = engine.stream("a", regex="[a-z]{30}", **WANDER)
    next(stream)
    assert engine.generate("b", max_tokens=40, ignore_eos=True).completion_tokens == 40 and engine.stats().running == 1
    may_go_on.set()
    assert list(stream)[-1].completion == want


def test_a_grammar_that_fails_midway_fails_only_its_own_request(engine):
    other = engine.stream("b", max_tokens=99, ignore_eos=True)
    next(other)
    with pytest.raises(MoemeshError, match="allows no token here"):
        engine.generate("a", grammar='start: "ab" <[0]> "c"', max_tokens=9)
    assert list(other)[-1].completion.completion_tokens == 99


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"json_schema": {"type": "strin"}}, InputError, "cannot be used"),
        ({"json_schema": {"$ref": "https://example.com/schema"}}, InputError, "cannot be used"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, InputError, "cannot be used"),
        ({"json_schema": "{"}, InputError, "not valid JSON"),
        ({"json_schema": nested(99)}, LimitError, "64 deep"),
        ({"json_schema": {"title": "x" * 2**20}}, LimitError, "the limit is"),
        ({"regex": "("}, InputError, "cannot be used"),
        ({"regex": "a", "json_mode": True}, InputError, "cannot go together"),
        ({"grammar": "start: missing"}, InputError, "cannot be used"),
        ({"grammar": "?"}, InputError, "neither Lark nor GBNF"),
        ({"tool_choice": "required"}, InputError, "needs tools"),
        ({"tools": [WEATHER], "tool_choice": "whether"}, InputError, "did you mean 'weather'"),
        ({"tools": [WEATHER, WEATHER]}, InputError, "a name of its own"),
        ({"stop": ["x"] * 257}, LimitError, "256 items"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_forms(engine, options, error, cause):
    with pytest.raises(error, match=cause):
        engine.chat(MESSAGES, **options)


@pytest.mark.slow
@pytest.mark.optimised
def test_kimi_k3_follows_schemas_and_makes_forced_calls(tmp_path):
    folder = write_tokenizer(k3_oracle.write_checkpoint(tmp_path, num_layers=4, vocab_size=520))
    limits = {"max_batch_tokens": 32, "max_sequences": 32, "max_context": 4096, "cache_tokens": 2**15}
    with load_tiny(folder, one_bucket=True, **limits) as engine:
        close = engine.tokenizer.encode("<|close|>", markers=True)[0]

        def check(seed):
            schema = bounded_schema(seed)
            effort = "low" if seed % 2 else "none"
            options = {"n": 5, "temperature": 1, "seed": seed, "logit_bias": {close: 5}, "reasoning_effort": effort}
            for reply in engine.chat(MESSAGES, json_schema=schema, **options):
                jsonschema.validate(json.loads(reply.text), schema)
            for reply in engine.chat(MESSAGES, tools=[tool("f", schema)], tool_choice="f", **options):
                assert (reply.finish_reason, reply.text) == ("tool_calls", "")
                jsonschema.validate(json.loads(reply.tool_calls[0].arguments), schema)
            return reply

        with ThreadPoolExecutor(6) as pool:  # so that the steps are full
            *_, reply = pool.map(check, range(40))
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "sunny"}
        assert engine.chat([*MESSAGES, reply.message, result], max_tokens=1).prompt_tokens > 100


def test_embeddings_pool_the_states_that_give_the_logits(engine):
    tokens = list(range(3, 90))
    head = np.asarray(engine.model.embed_tokens.weight[0]) * engine.model.logit_scale
    states = np.linalg.lstsq(head, engine.logits(tokens).T)[0].T
    for pooling, want in {"mean": states.mean(0), "last": states[-1]}.items():
        np.testing.assert_allclose(engine.embed(tokens, pooling=pooling), want / np.linalg.norm(want), atol=1e-4)
    assert engine.embed(["a", "bc"]).shape == (2, engine.model.hidden_size)
