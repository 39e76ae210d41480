import json
import socket

import openai
import pytest

import moemesh
from tests.support import copy_model, load_tiny, wait_until

LOCAL = {"port": 0, "grpc_port": 0, "served_model_name": "tiny"}
MESSAGES = [{"role": "user", "content": "Hello"}]
THINK = 297
END_THINK = 298
UNTHINKING = {"logit_bias": {THINK: -900}, "temperature": 10, "seed": 0}  # or a random model would think for ever
ENDLESS = {"ignore_eos": True, "max_tokens": 4000}


def post_and_keep_open(server, body, route="/v1/completions"):
    connection = socket.socket()
    content = json.dumps(body)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    connection.sendall(f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
    return connection


@pytest.fixture(scope="session")
def served_model(tmp_path_factory):
    return copy_model(tmp_path_factory.mktemp("served"), tokenizer="byte_level", max_position_embeddings=4096)


@pytest.fixture(scope="session")
def served_engine(served_model):
    with load_tiny(served_model, max_batch_tokens=16, cache_tokens=8192) as engine:
        engine.warm_up()
        yield engine


@pytest.fixture
def engine(served_engine):
    """Each test must leave it with every page free, and have compiled nothing."""
    compilations = served_engine.stats().compilations
    yield served_engine
    wait_until(lambda: not served_engine.stats().running, 5)
    stats = served_engine.stats()
    assert (stats.waiting, stats.free_pages, stats.compilations) == (0, stats.total_pages, compilations)


@pytest.fixture
def server(engine):
    with moemesh.Server(engine, **LOCAL, drain_seconds=5) as server:
        yield server


@pytest.fixture
def client(server):
    with moemesh.Client(server.grpc_address) as client:
        yield client


@pytest.fixture
def api(server):
    """It checks every answer against its own types."""
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    ) as api:
        yield api
