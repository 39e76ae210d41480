import hashlib
import io
import json
import zipfile

import grpc
import jax
import jsonschema
import pytest
from flax import nnx
from smg_grpc_proto.generated import common_pb2, sglang_scheduler_pb2_grpc
from smg_grpc_proto.generated import sglang_scheduler_pb2 as proto

from tests.schemas import WEATHER
from tests.serve.conftest import MESSAGES
from tests.serve.gateway import gateway
from tests.support import assert_close, log_softmax, wait_until


@pytest.fixture
def scheduler(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield sglang_scheduler_pb2_grpc.SglangSchedulerStub(channel)


def test_unset_numbers_arrive_as_zeros(engine, scheduler):
    want = engine.generate([5, 6], max_tokens=7, logprobs=2)
    asked = {"tokenized": {"input_ids": [5, 6]}, "sampling_params": {"max_new_tokens": 7}, "top_logprobs_num": 2}
    *chunks, last = scheduler.Generate(proto.GenerateRequest(**asked, stream=True, return_logprob=True))
    assert [token for part in chunks for token in part.chunk.token_ids] == last.complete.output_ids == want.token_ids
    assert_close(last.complete.output_logprobs.token_logprobs, [step.logprob for step in want.logprobs])


def ask(scheduler, prompt=(5, 6), sampling=(), **fields):
    request = proto.GenerateRequest(tokenized={"input_ids": prompt}, sampling_params=dict(sampling), **fields)
    *chunks, last = scheduler.Generate(request)
    return [response.chunk for response in chunks], last.complete


def test_unset_numbers_are_off_whatever_the_models_defaults(engine, scheduler, monkeypatch):
    want = engine.generate([5, 6], max_tokens=9).token_ids
    monkeypatch.setitem(engine._core._admission.default_options, "repetition_penalty", 0.01)
    assert engine.generate([5, 6], max_tokens=9).token_ids != want
    assert ask(scheduler, sampling={"max_new_tokens": 9})[1].output_ids == want
    negative = {"max_new_tokens": 9, "top_k": -2, "stream_interval": -1}
    assert ask(scheduler, sampling=negative, data_parallel_rank=-1)[1].output_ids == want


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"custom_logit_processor": "code"}, "custom_logit_processor is not supported"),
        ({"disaggregated_params": {"bootstrap_room": 3}}, "disaggregated_params is not supported"),
        ({"mm_inputs": {"image_urls": ["a.png"]}}, "mm_inputs is not supported"),
        ({"token_ids_logprob": [0]}, "token_ids_logprob is not supported"),
        ({"sampling": {"custom_params": {"thinking_budget": 3}}}, "custom_params is not supported"),
        ({"data_parallel_rank": 1}, "data_parallel_rank must be 0"),
        ({"prompt": []}, "takes token ids"),
    ],
    ids=str,
)
def test_a_field_that_is_not_honoured_is_refused(scheduler, fields, cause):
    with pytest.raises(grpc.RpcError, match=cause) as refusal:
        ask(scheduler, **fields)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_prompts_log_probabilities_and_no_new_tokens(engine, scheduler):
    prompt = [5, 6, 7, 8, 9]
    want = log_softmax(engine.logits(prompt))
    scoring = {"return_logprob": True, "logprob_start_len": 2, "top_logprobs_num": 1}
    chunks, complete = ask(scheduler, prompt, {"max_new_tokens": 0}, **scoring, stream=True, mm_inputs={})
    scores = complete.input_logprobs
    assert (chunks, complete.output_ids, complete.completion_tokens, complete.finish_reason) == ([], [], 0, "length")
    assert scores.token_ids == [7, 8, 9] and not scores.token_logprobs[0].HasField("value")
    assert_close([score.value for score in scores.token_logprobs[1:]], [want[2, 8], want[3, 9]])
    assert [list(top.token_ids) for top in scores.top_logprobs] == [[], [want[2].argmax()], [want[3].argmax()]]
    for outside in (-1, 9):
        _, complete = ask(scheduler, prompt, {"max_new_tokens": 1}, return_logprob=True, logprob_start_len=outside)
        assert complete.output_logprobs.token_ids and not complete.HasField("input_logprobs")


def test_min_new_tokens_and_the_stream_interval(scheduler):
    sampling = {"min_new_tokens": 8, "stop_token_ids": [7], "logit_bias": {"7": 100}, "stream_interval": 3}
    chunks, complete = ask(scheduler, sampling=sampling, stream=True)
    assert (len(complete.output_ids), complete.matched_token_id) == (9, 7)
    assert [chunk.completion_tokens for chunk in chunks] == [1, 4, 7, 9]
    assert [token for chunk in chunks for token in chunk.token_ids] == complete.output_ids


def test_loads(engine, scheduler):
    def loads(**fields):
        return scheduler.GetLoads(proto.GetLoadsRequest(**fields))

    prompt = list(range(40))
    engine.generate(prompt, max_tokens=1)
    assert loads().loads[0].gen_throughput == 0  # it is idle
    engine.pause()
    try:
        waiting = scheduler.Generate(proto.GenerateRequest(tokenized={"input_ids": prompt}))
        wait_until(lambda: engine.stats().waiting)
        everything = loads()
        waiting.cancel()
        wait_until(lambda: not engine.stats().waiting)
    finally:
        engine.resume()
    (load,) = everything.loads
    assert (load.num_waiting_reqs, load.queues.waiting, everything.aggregate.total_reqs) == (1, 1, 1)
    assert load.num_waiting_uncached_tokens == 40 - 32
    assert load.max_total_num_tokens == load.memory.token_capacity == 8192
    arrays = jax.tree.leaves(nnx.state(engine.model))
    assert load.memory.weight_gb * 2**30 == sum(array.nbytes for array in arrays)
    assert not loads(include=["core", "disks"], dp_rank=0).loads[0].HasField("memory")
    assert not loads(dp_rank=1).loads


def test_the_other_methods(engine, scheduler, served_model):
    assert_close(scheduler.Embed(proto.EmbedRequest(tokenized={"input_ids": [5, 6]})).embedding, engine.embed([5, 6]))
    assert scheduler.FlushCache(common_pb2.FlushCacheRequest()).success and not engine.stats().cached_pages
    chunks = list(scheduler.GetTokenizer(common_pb2.GetTokenizerRequest()))
    archive = b"".join(chunk.data for chunk in chunks)
    assert hashlib.sha256(archive).hexdigest() == chunks[-1].sha256
    assert zipfile.ZipFile(io.BytesIO(archive)).read("tokenizer.json") == (served_model / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("parser", ["json", "kimik2"], ids=["by schema", "by structural tag"])
def test_behind_the_gateway(engine, server, parser):
    with gateway(server, "--tool-call-parser", parser) as api:
        options = {"temperature": 0, "frequency_penalty": 2}
        parameters = WEATHER["function"]["parameters"]
        unthinking = {"enable_thinking": False}
        asked = {"model": "tiny", "messages": MESSAGES, "extra_body": {"chat_template_kwargs": unthinking}, **options}
        want = engine.chat(MESSAGES, regex="[a-h]{12}", template_options=unthinking, **options).text
        letters = asked | {"extra_body": asked["extra_body"] | {"regex": "[a-h]{12}"}}
        assert api.chat.completions.create(**letters).choices[0].message.content == want
        chunks = api.chat.completions.create(**letters, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == want

        shape = {"type": "json_schema", "json_schema": {"name": "weather", "schema": parameters}}
        answer = api.chat.completions.create(**asked, response_format=shape).choices[0].message
        jsonschema.validate(json.loads(answer.content), parameters)
        named = {"type": "function", "function": {"name": "weather"}}
        answer = (
            api.chat.completions.create(**asked, tools=[WEATHER], tool_choice=named, max_tokens=400).choices[0].message
        )
        jsonschema.validate(json.loads(answer.tool_calls[0].function.arguments), parameters)

        before = engine.stats().generated_tokens
        with api.chat.completions.create(**asked, stream=True) as stream:
            next(stream)
        wait_until(lambda: not engine.stats().running)
        assert engine.stats().generated_tokens - before < 4000
