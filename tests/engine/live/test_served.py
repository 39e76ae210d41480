"""The same changes, over gRPC and under SGLang's routes."""

import grpc
import numpy as np
import pytest
import requests
from smg_grpc_proto.generated import sglang_scheduler_pb2 as sglang
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

import moemesh
from moemesh import InputError, RpcError
from moemesh.serve.rpc import client_requests
from moemesh.serve.settings import Settings
from tests.serve.conftest import LOCAL
from tests.support import ADAPTERS, MODELS, assert_matches_reference, other_weights, random_placement, read_tensors

FOLDER = MODELS / "granitemoe"
OPTIONS = {"max_tokens": 4, "logprobs": 0}


@pytest.fixture
def server(engine):
    with moemesh.Server(engine, **LOCAL) as server:
        yield server


def test_over_grpc(engine, server, monkeypatch):
    monkeypatch.setattr(client_requests, "PART_BYTES", 1000)
    client = moemesh.Client(server.grpc_address)
    tensors = read_tensors(FOLDER)
    placement = random_placement(engine, 5)
    client.start_expert_record()
    experts = client.generate([5, 6], max_tokens=2, return_experts=True).experts
    client.stop_expert_record()
    counts = [np.bincount(layer.ravel(), minlength=10).tolist() for layer in experts.swapaxes(0, 1)]
    assert client.dump_expert_record()["logical_count"] == client.expert_load(reset=True).tolist() == counts
    assert client.rebalance(placement).moved_slots and engine.placement == placement
    assert client.rebalance(client.dump_expert_record(), max_moves=1).moved_slots in (1, 2)

    version = client.update_weights(other_weights(tensors, 0))
    with pytest.raises(InputError, match="nothing has changed"):
        client._call("UpdateTensors", iter(list(client_requests.tensor_parts(tensors))[:-1]))
    assert client.generate([5], max_tokens=1).weight_version == version == client.update_weights(tensors) - 1
    assert_matches_reference(engine, "granitemoe")
    assert client.update_weights(FOLDER) == client.model_info().weight_version

    client.load_adapter("a", ADAPTERS / "fused")
    assert client.generate([5], adapter="a", **OPTIONS) == engine.generate([5], adapter="a", **OPTIONS)
    client.unload_adapter("a")
    client.pause()
    assert engine.stats().is_paused and not engine.adapters
    client.resume()
    assert not engine.stats().is_paused


def test_over_http(engine, server):
    def post(route, **body):
        return requests.post(f"{server.url}/{route}", json=body).json()

    def logprobs(**body):
        return post("v1/completions", prompt=[5], **OPTIONS, **body)["choices"][0]["logprobs"]["token_logprobs"]

    assert post("load_lora_adapter", lora_name="a", lora_path=str(ADAPTERS / "fused"))["loaded_adapters"] == ["a"]
    assert post("start_expert_distribution_record")["success"]
    want = [step.logprob for step in engine.generate([5], adapter="a", **OPTIONS).logprobs]
    assert logprobs(model="a") == logprobs(model="tiny:a") == logprobs(lora_path="a") == want != logprobs()
    assert post("stop_expert_distribution_record")["success"]
    assert np.sum(post("dump_expert_distribution_record")["logical_count"]) == 5 * 4 * 2 * 3
    assert logprobs(model="a", lora_path=str(ADAPTERS / "fused")) == want
    engine.load_adapter("b", ADAPTERS / "down_only")
    assert "different adapters" in post("v1/completions", prompt=[5], model="a", adapter="b")["error"]["message"]
    engine.unload_adapter("b")
    assert [model["id"] for model in requests.get(f"{server.url}/v1/models").json()["data"]] == ["tiny", "a"]
    assert 'moemesh_expert_utilization{steps="100"}' in requests.get(f"{server.url}/metrics").text

    assert post("pause_generation")["success"] and engine.stats().is_paused
    assert "not a folder" in post("update_weights_from_disk", model_path="/missing")["message"]
    assert post("update_weights_from_disk", model_path=str(FOLDER))["weight_version"] == engine.stats().weight_version
    assert post("continue_generation")["success"] and not engine.stats().is_paused
    assert (
        requests.get(f"{server.url}/flush_cache").ok
        and not post("unload_lora_adapter", lora_name="a")["loaded_adapters"]
    )


def test_the_gateways_adapters(engine, server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        stub = SglangSchedulerStub(channel)
        names = {"lora_name": "a", "lora_id": "7"}
        assert stub.LoadLoRAAdapter(
            sglang.LoadLoRAAdapterRequest(**names, lora_path=str(ADAPTERS / "fused"))
        ).loaded_lora_ids == ["7"]
        asked = {"tokenized": {"input_ids": [5]}, "sampling_params": {"max_new_tokens": 4}, "return_logprob": True}
        (response,) = stub.Generate(sglang.GenerateRequest(**asked, lora_id="7"))
        want = engine.generate([5], adapter="a", **OPTIONS)
        assert response.complete.output_logprobs.token_logprobs == [step.logprob for step in want.logprobs]
        assert not stub.UnloadLoRAAdapter(sglang.UnloadLoRAAdapterRequest(**names)).loaded_lora_ids


@pytest.mark.parametrize(
    ("is_loopback", "keys", "sent", "status"),
    [
        (True, {}, None, 200),
        (False, {}, None, 403),
        (False, {"api_key": "user"}, "user", 403),
        (True, {"api_key": "user"}, None, 401),
        (True, {"api_key": "user", "admin_key": "admin"}, "user", 403),
        (False, {"api_key": "user", "admin_key": "admin"}, "admin", 200),
    ],
)
def test_who_may_change_the_server(engine, monkeypatch, is_loopback, keys, sent, status):
    assert Settings().is_loopback and not Settings(host="0.0.0.0").is_loopback
    monkeypatch.setattr(Settings, "is_loopback", is_loopback)
    with moemesh.Server(engine, **LOCAL, **keys) as server:
        url = f"{server.url}/flush_cache"
        headers = {"Authorization": f"Bearer {sent}"}
        assert requests.post(url, headers=headers).status_code == status
        assert requests.post(url, headers=headers | {"Origin": "https://example.com"}).ok == (sent == "admin")
        try:
            moemesh.Client(server.grpc_address, api_key=sent).flush_cache()
            code = "OK"
        except RpcError as error:
            code = error.code
    assert code == {200: "OK", 401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}[status]
