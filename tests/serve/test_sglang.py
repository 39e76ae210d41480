import hashlib
import io
import json
import zipfile

import grpc
import jsonschema
import pytest
from smg_grpc_proto.generated import common_pb2, sglang_scheduler_pb2_grpc
from smg_grpc_proto.generated import sglang_scheduler_pb2 as proto

from tests.schemas import WEATHER
from tests.serve.conftest import MESSAGES
from tests.serve.gateway import gateway
from tests.support import assert_close, wait_until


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
    with pytest.raises(grpc.RpcError, match="custom_logit_processor is not supported"):
        list(scheduler.Generate(proto.GenerateRequest(**asked, custom_logit_processor="code")))


def test_the_other_methods(engine, scheduler, served_model):
    assert_close(scheduler.Embed(proto.EmbedRequest(tokenized={"input_ids": [5, 6]})).embedding, engine.embed([5, 6]))
    assert scheduler.GetLoads(proto.GetLoadsRequest()).loads[0].max_total_num_tokens == 8192
    assert scheduler.FlushCache(common_pb2.FlushCacheRequest()).success and not engine.stats().cached_pages
    chunks = list(scheduler.GetTokenizer(common_pb2.GetTokenizerRequest()))
    archive = b"".join(chunk.data for chunk in chunks)
    assert hashlib.sha256(archive).hexdigest() == chunks[-1].sha256
    assert zipfile.ZipFile(io.BytesIO(archive)).read("tokenizer.json") == (served_model / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("parser", ["json", "kimik2"], ids=["by schema", "by structural tag"])
def test_behind_the_gateway(engine, server, parser):
    with gateway(server, "--tool-call-parser", parser) as api:
        options, parameters = {"temperature": 0, "frequency_penalty": 2}, WEATHER["function"]["parameters"]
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
