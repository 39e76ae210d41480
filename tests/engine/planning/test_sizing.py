from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from moemesh import CapacityError
from moemesh.engine.planning.fit import Plan
from moemesh.engine.planning.plan import plan
from moemesh.engine.planning.roofline import Traffic
from moemesh.engine.planning.sizing import Limits, cache_bytes, choose_sizes, weight_bytes, workspace_bytes
from moemesh.engine.runtime.gpus import GPUS
from moemesh.files import read_json_object
from moemesh.model.config import Config
from moemesh.model.families import build_model
from moemesh.model.runs import pending_buffers
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape
from tests.support import MODELS

GRANITE = MODELS / "granitemoe"


def test_a_gpus_cache_takes_what_the_weights_leave():
    config = read_json_object(GRANITE / "config.json") | {"max_position_embeddings": 10**6}
    model = build_model(Config(config), Target(jnp.bfloat16, MeshShape(4, tp=2)))
    sizes = choose_sizes(model, Limits(), 10**10, on_cpu=False)
    bytes_per_token = 2 * 2 * 10 * 2 + 4  # layers, a key and a value for one head, bfloat16; the token's id
    assert 0.90e10 < sizes.capacity.pages * 16 * bytes_per_token < 0.92e10
    with pytest.raises(CapacityError, match="each of the 4 devices"):
        choose_sizes(model, Limits(cache_tokens=10**9), 10**10, on_cpu=False)


def with_windows(window, windowed_layers, full_layers):
    layer_types = ["sliding_attention"] * windowed_layers + ["full_attention"] * full_layers
    config = read_json_object(MODELS / "gpt_oss_bf16" / "config.json") | {
        "max_position_embeddings": 2**17,
        "sliding_window": window,
        "layer_types": layer_types,
        "num_hidden_layers": len(layer_types),
    }
    return build_model(Config(config), Target(jnp.bfloat16))


def test_windows_in_every_other_layer_halve_the_cache_of_a_long_context():
    models = [with_windows(128, 18, 18), with_windows(128, 0, 36)]
    planned = [Plan(model, GPUS["h100"], Traffic(1, 2**17)).budget.cache for model in models]
    loaded = []
    for model in models:
        sizes = choose_sizes(model, Limits(cache_tokens=2**17, max_sequences=1), 10**10, on_cpu=False)
        loaded.append(cache_bytes(model, sizes.capacity))
    assert planned == loaded
    assert 0.5 < planned[0] / planned[1] < 0.54


@pytest.mark.parametrize("layers", [(128, 18, 18), (1024, 25, 5), (4096, 8, 0)])
def test_in_any_memory_the_pools_fit_and_hold_what_was_planned(layers):
    model = with_windows(*layers)
    one_window = layers[0] // 16 + 1
    outcomes = set()
    for memory in (round(2e7 * 1.5**power) for power in range(12)):
        planned = Plan(model, replace(GPUS["h100"], memory=memory), Traffic(32, 8192))
        outcomes.add(planned.fits)
        if planned.fits:
            assert planned.sizes.capacity.pages >= planned.needed.pages
            assert planned.sizes.capacity.window_pages >= planned.needed.window_pages

        capacity = choose_sizes(model, Limits(lora_rank=0), memory, on_cpu=False).capacity
        room = memory - workspace_bytes(memory) - weight_bytes(model)
        assert cache_bytes(model, capacity) <= room
        assert capacity.window_pages >= min(one_window, capacity.pages_per_sequence)
        one_sequence = replace(capacity, pages=2**13, window_pages=one_window + 1 + 2048 // 16, context=2**17)
        assert (capacity.context == 2**17) == (cache_bytes(model, one_sequence) <= room)
    assert outcomes == {False, True}


@pytest.mark.parametrize("name", ["kimi_linear", "granitemoe"])
def test_only_a_recurrent_model_that_is_loaded_to_speculate_keeps_room_for_logs(name):
    config = read_json_object(MODELS / name / "config.json") | {"max_position_embeddings": 10**6}
    model = build_model(Config(config), Target(jnp.bfloat16))
    plain, guessing = (choose_sizes(model, Limits(draft_tokens=count), 10**9, on_cpu=False) for count in (0, 3))
    logs = sum(buffer.shard_bytes(MeshShape()) for buffer in jax.tree.leaves(pending_buffers(model, guessing.entries)))

    given_up = cache_bytes(model, plain.capacity) - cache_bytes(model, guessing.capacity)
    one_page = cache_bytes(model, replace(plain.capacity, pages=1, request_slots=0))
    assert abs(given_up - logs) < one_page
    assert (given_up > 0) == model.is_recurrent


def test_a_plan_for_ngrams_counts_the_logs_too():
    plain, guessing = (plan(MODELS / "kimi_linear", devices=1, speculate=how) for how in (None, "ngram"))
    assert guessing["workspace_bytes_per_device"] > plain["workspace_bytes_per_device"]
