"""The host cache's sizes, from shapes alone."""

import json

import jax.numpy as jnp
import pytest

from moemesh.engine.cache.buffers import state_buffers
from moemesh.engine.planning.host_cache import plan_host_cache
from moemesh.engine.planning.plan import plan
from moemesh.model.cache import Capacity
from moemesh.model.config import Config
from moemesh.model.families import build_model
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape
from tests.support import MODELS

TOKENS = 2**20


def config_of(name):
    return json.loads((MODELS / name / "config.json").read_text())


def planned(name, mesh=None, tokens=TOKENS, **changes):
    mesh = mesh or MeshShape()
    model = build_model(Config(config_of(name) | changes), Target(jnp.bfloat16, mesh))
    buffers = state_buffers(model, Capacity(1, 16, 1, 16))
    return plan_host_cache(tokens, buffers, mesh, window=model.window, step_tokens=2048, sequences=256)


@pytest.mark.parametrize("mesh", [MeshShape(), MeshShape(4, tp=4), MeshShape(8, tp=2)])
def test_a_token_takes_its_published_bytes_on_any_mesh_of_one_host(mesh):
    latent = config_of("deepseek_v3")
    width = latent["kv_lora_rank"] + latent["qk_rope_head_dim"]
    assert planned("deepseek_v3", mesh).host_bytes == TOKENS * (2 * latent["num_hidden_layers"] * width + 4)

    grouped = config_of("qwen3_moe")
    width = 2 * grouped["num_key_value_heads"] * grouped["head_dim"]
    assert planned("qwen3_moe", mesh).host_bytes == TOKENS * (2 * grouped["num_hidden_layers"] * width + 4)


def test_hosts_with_rows_of_their_own_share_the_tokens_and_those_of_one_row_each_keep_a_latent_cache():
    whole = planned("deepseek_v3").host_bytes
    assert planned("deepseek_v3", MeshShape(8, tp=2, hosts=2)).host_bytes == whole / 2
    assert planned("deepseek_v3", MeshShape(4, tp=4, hosts=2)).host_bytes == whole


@pytest.mark.parametrize(("name", "kind"), [("kimi_linear", "state"), ("qwen3_next", "state"), ("gpt_oss", "window")])
def test_states_and_windows_take_no_more_than_the_pages(name, kind):
    sizes = planned(name, MeshShape(2, tp=2)).bytes_by_kind
    assert 0 < sizes[kind] <= sizes["page"]


def test_a_small_cache_still_has_states_and_a_model_with_only_windows_keeps_every_token():
    assert planned("kimi_linear", tokens=256).sizes.pools["state"].entries == 16
    assert planned("mixtral", sliding_window=64).sizes.pools["window"].entries == TOKENS / 16


def test_plan_shows_it_and_takes_its_copies_from_the_devices():
    without = plan(MODELS / "qwen3_moe", devices=1)
    report = plan(MODELS / "qwen3_moe", devices=1, host_cache_tokens=TOKENS)
    assert "host_cache" not in without
    assert report["host_cache"]["bytes_per_host"] == planned("qwen3_moe").host_bytes
    staging = without["free_bytes_per_device"] - report["free_bytes_per_device"]
    assert staging == report["host_cache"]["staging_bytes_per_device"] > 2**29
