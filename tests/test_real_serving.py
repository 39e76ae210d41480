"""Real Granite through every client: `pytest -m real_model`."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

import moemesh
from tests.schemas import WEATHER, bounded_schema
from tests.serve.conftest import LOCAL
from tests.serve.gateway import gateway

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1800)]
SYSTEM = {"role": "system", "content": "You are a helpful assistant. Use the tools when they help."}
CLIENTS = ("openai", "grpc", "smg")


@pytest.fixture(scope="module")
def engine():
    with moemesh.load(devices=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def ask(engine):
    """Gives the reply to some messages, in OpenAI's shape, through one of `CLIENTS`."""
    with moemesh.Server(engine, **LOCAL) as server, gateway(server, "--tool-call-parser", "json") as smg:
        apis = {"openai": openai.OpenAI(base_url=f"{server.url}/v1", api_key="none"), "smg": smg}
        client = moemesh.Client(server.grpc_address)

        def ask(through, messages, json_schema=None, **options):
            if through == "grpc":
                return client.chat(messages, json_schema=json_schema, **options).message
            if json_schema:
                options["response_format"] = {
                    "type": "json_schema",
                    "json_schema": {"name": "x", "schema": json_schema},
                }
            answer = apis[through].chat.completions.create(model="tiny", messages=messages, **options)
            return answer.choices[0].message.model_dump(exclude_none=True)

        yield ask


@pytest.mark.parametrize("through", CLIENTS)
def test_the_same_greedy_text(engine, ask, through):
    messages = [SYSTEM, {"role": "user", "content": "Why is the sky blue? Réponds en français."}]
    engine.flush_cache()  # both times, since a cached prefix changes the steps and so their rounding
    want = engine.chat(messages, max_tokens=40).text
    engine.flush_cache()
    assert ask(through, messages, temperature=0, max_tokens=40)["content"] == want


@pytest.mark.parametrize(("through", "choice"), [("openai", "auto"), ("grpc", "required"), ("smg", "required")])
def test_a_tool_call_there_and_back(ask, through, choice):
    messages = [{"role": "user", "content": "What is the weather in Oslo? Call the weather tool."}]
    options = {"tools": [WEATHER], "temperature": 0, "max_tokens": 100}
    reply = ask(through, messages, tool_choice=choice, **options)
    call = reply["tool_calls"][0]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])["city"]) == ("weather", "Oslo")
    result = {"role": "tool", "tool_call_id": call["id"], "content": '{"celsius": 17, "sky": "foggy"}'}
    assert "17" in ask(through, [*messages, {"content": ""} | reply, result], **options)["content"]


def test_200_constrained_outputs_are_valid_through_all_clients_at_once(ask):
    def check(seed):
        through = CLIENTS[seed % len(CLIENTS)]
        messages = [SYSTEM, {"role": "user", "content": "Invent a record, as JSON."}]
        reply = ask(through, messages, json_schema=bounded_schema(seed), temperature=1, max_tokens=1000)
        jsonschema.validate(json.loads(reply["content"]), bounded_schema(seed))

    with ThreadPoolExecutor(64) as pool:
        assert len(list(pool.map(check, range(200)))) == 200
