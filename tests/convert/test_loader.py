import os

import numpy as np
import pytest

import moemesh
from moemesh import Placement
from moemesh.convert import loader, shards
from moemesh.convert.checkpoint import Checkpoint
from tests.support import (
    MODELS,
    assert_close,
    assert_matches_reference,
    copy_model,
    experts_held,
    load_tiny,
    read_tensors,
    write_tensors,
)

MOE_LAYERS = {"granitemoe": [0, 1], "qwen3_moe": [1, 2, 4], "qwen3_moe_fused": [1, 3]}
FUSED = {
    "granitemoe": ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    "qwen3_moe_fused": ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
}


def published_expert(tensors, model, layer, expert):
    prefix = f"model.layers.{layer}."
    if model in FUSED:
        gate_up, down = (tensors[prefix + name][expert] for name in FUSED[model])
        return [*np.split(gate_up, 2), down]
    return [tensors[f"{prefix}mlp.experts.{expert}.{name}_proj.weight"] for name in ("gate", "up", "down")]


@pytest.mark.parametrize("model", MOE_LAYERS)
def test_each_device_reads_exactly_the_experts_that_the_placement_gives_it(model, monkeypatch):
    tensors = read_tensors(MODELS / model)
    layers = MOE_LAYERS[model]
    random = np.random.default_rng(0)
    count = {"granitemoe": 10, "qwen3_moe": 8, "qwen3_moe_fused": 6}[model]
    table = np.array([random.permutation([*range(count), 0, 0, 3, *[-1] * (13 - count)]) for _ in layers])
    reads = []
    read = Checkpoint.read
    allocate = loader.aligned_zeros
    monkeypatch.setattr(Checkpoint, "read", lambda self, *args: (reads.append(args), read(self, *args)))
    monkeypatch.setattr(loader, "aligned_zeros", lambda *args: allocate(*args) + np.float32("nan").astype(args[1]))

    with load_tiny(model, devices=4, dtype="bfloat16", placement=Placement(table)) as engine:
        experts = engine.model.feed_forwards[-1].experts
        stacks = [np.asarray(matrix.stacks[0].arrays) for matrix in (*experts.inward, experts.down_proj)]
        bytes_read = engine.stats().expert_bytes_read

    for (entry, slot), expert in np.ndenumerate(table):
        if expert >= 0:
            for stack, want in zip(stacks, published_expert(tensors, model, layers[entry], expert), strict=True):
                assert stack[entry, slot].tobytes() == want.tobytes()
    one_expert = sum(matrix.nbytes for matrix in published_expert(tensors, model, layers[0], 0))
    assert bytes_read == (one_expert * experts_held(table, 4)).tolist()
    assert sum(into.nbytes for name, _, into in reads if "experts" in name or "_linear" in name) == sum(bytes_read)


@pytest.mark.parametrize("model", ["gpt_oss", "gpt_oss_bf16"])
def test_matrices_that_lie_between_each_other_are_read_once(model, monkeypatch):
    monkeypatch.setattr(shards, "ELEMENTS_PER_READ", 200)
    stored = sum(tensor.nbytes for name, tensor in read_tensors(MODELS / model).items() if ".experts." in name)
    reads = []
    read = Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda self, *args: (reads.append(args), read(self, *args)))
    with load_tiny(model, devices=2) as engine:
        assert engine.stats().expert_bytes_read == [stored / 2] * 2
    assert sum(into.nbytes for name, _, into in reads if ".experts." in name) == stored


def test_small_reads_and_a_small_window_load_the_same_model(monkeypatch):
    monkeypatch.setattr(shards, "ELEMENTS_PER_READ", 100)
    monkeypatch.setattr(loader, "WINDOW_BYTES", 1000)
    with load_tiny(devices=4, tp=2) as engine:
        assert_matches_reference(engine, "granitemoe")


def test_other_spellings_types_and_skipped_tensors(tmp_path):
    renames = {
        "input_linear.weight": "experts.gate_up_proj",
        "output_linear.weight": "experts.down_proj",
        "router.layer.": "router.",
        "model.embed_tokens": "lm_head",
    }
    tensors = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(5, np.float32)}
    for name, tensor in read_tensors(MODELS / "granitemoe").items():
        for old, new in renames.items():
            name = name.replace(old, new)
        tensors[name] = tensor.astype(np.float32)
    write_tensors(copy_model(tmp_path), tensors)
    with load_tiny(tmp_path) as engine:
        assert_matches_reference(engine, "granitemoe")


def test_symlinks_a_byte_order_mark_and_other_scripts(tmp_path):
    folder = tmp_path / "模型 {layer}"
    folder.mkdir()
    (folder / "model.safetensors").symlink_to(MODELS / "granitemoe" / "model.safetensors")
    config = (MODELS / "granitemoe" / "config.json").read_text()
    (folder / "config.json").write_bytes(config.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    with load_tiny(folder) as engine:
        assert_matches_reference(engine, "granitemoe")


def test_random_weights_need_only_a_config_and_are_the_same_on_every_mesh(tmp_path):
    (tmp_path / "config.json").write_text((MODELS / "qwen3_moe" / "config.json").read_text())
    logits = []
    for mesh in ({}, {"devices": 4, "tp": 2}):
        with load_tiny(tmp_path, random_weights=True, **mesh) as engine:
            logits.append(engine.logits(range(70)))
    assert logits[0].std() > 0.05
    assert_close(*logits)


@pytest.mark.parametrize("drop", [False, True])
def test_dropping_the_page_cache(monkeypatch, drop):
    calls = []
    monkeypatch.setattr(os, "posix_fadvise", lambda *args: calls.append(args[1:]))
    load_tiny("qwen3_moe", drop_page_cache=drop).close()
    assert calls == [(0, 0, os.POSIX_FADV_DONTNEED)] * (2 if drop else 0)


def test_the_hub_is_asked_for_weights_last_and_only_for_safetensors(tmp_path, monkeypatch):
    import huggingface_hub

    requests = []
    snapshot = tmp_path / "0123abc"
    snapshot.mkdir()

    def snapshot_download(hub_id, revision, allow_patterns, **_):
        requests.append((revision, allow_patterns))
        for path in (MODELS / "qwen3_moe").iterdir():
            if path.name in allow_patterns and not (snapshot / path.name).exists():
                (snapshot / path.name).symlink_to(path)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    with pytest.raises(moemesh.InputError):
        moemesh.load("owner/name", devices=3, tp=3)
    assert not list(snapshot.glob("*.safetensors"))
    moemesh.load("owner/name", devices=1).close()
    assert requests[-1] == ("0123abc", [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)])
