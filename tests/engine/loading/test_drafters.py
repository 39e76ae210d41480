"""How a drafter is found, refused, sized, updated and saved. Nothing here runs a step."""

import json
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import moemesh
from moemesh import CheckpointError
from moemesh.cli import main
from moemesh.convert.conversion import convert_checkpoint
from moemesh.engine.planning.plan import plan
from tests.model.heads import HEADS, PLAIN_HEAD, with_head
from tests.support import MODELS, copy_model, load_tiny, other_weights, read_tensors, write_tensors

HEAD = read_tensors(HEADS / "deepseek_v3")
PROJECTION = next(name for name in HEAD if name.endswith("eh_proj.weight"))
NORM = "model.norm.weight"


def without_weights(folder):
    """Leaves only an index of the tensors, as a model from the hub has before its download."""
    index = {"weight_map": dict.fromkeys(read_tensors(folder), "absent.safetensors")}
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def saved_tensors(engine, folder):
    return read_tensors(engine.save_model(folder))


def assert_has(saved, tensors):
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(saved[name].astype(np.float32), tensor.astype(np.float32), name)


@pytest.mark.parametrize(
    ("model", "arguments", "problem"),
    [
        ("granitemoe", {"speculate": "mtp"}, "needs a draft head, but .* is a granitemoe model"),
        ("deepseek_v3", {"speculate": "mtp"}, "needs a draft head, but .* was saved without its multi-token"),
        ("deepseek_v3", {"speculate": "mtp", "draft_model": MODELS / "llama"}, "draft_model: .* holds no draft head"),
        ("llama", {"speculate": "mtp", "draft_model": PLAIN_HEAD}, "draft_model: .* the head has"),
        ("granitemoe", {"speculate": "draft", "draft_model": PLAIN_HEAD}, 'draft_model: .* use speculate="mtp"'),
        ("granitemoe", {"speculate": "draft", "draft_model": MODELS / "llama"}, "another vocabulary .* 64 tokens"),
        ("llama", {"speculate": "draft", "draft_model": MODELS / "absent"}, "draft_model: .* is not a folder"),
    ],
)
def test_a_drafter_that_cannot_work_is_refused_before_any_weight_is_read(model, arguments, problem, tmp_path):
    folder = without_weights(copy_model(tmp_path, model, num_nextn_predict_layers=1))
    with pytest.raises(CheckpointError, match=problem):
        load_tiny(folder, **arguments)


def test_a_draft_model_is_judged_by_its_tokenizer_and_not_by_its_padding(tmp_path):
    model = copy_model(tmp_path / "model", tokenizer="byte_level")
    draft_model = copy_model(tmp_path / "draft", tokenizer="byte_level", vocab_size=336)
    arguments = {"speculate": "draft", "draft_model": draft_model, "random_weights": True}
    load_tiny(model, **arguments).close()

    tokenizer = json.loads((draft_model / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (draft_model / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(
        CheckpointError, match=r"another vocabulary than the model: its token \d+ is b'b', and not b'a'"
    ):
        load_tiny(model, **arguments)


def test_a_head_that_lacks_a_tensor_is_refused(tmp_path):
    tensors = read_tensors(with_head("deepseek_v3", tmp_path))
    del tensors[PROJECTION]
    write_tensors(tmp_path, tensors)
    with pytest.raises(CheckpointError, match=f"{PROJECTION} is missing"):
        load_tiny(tmp_path, speculate="mtp")


def test_a_heads_tensors_need_no_config_and_no_count(tmp_path):
    (tmp_path / "head").mkdir()
    write_tensors(tmp_path / "head", HEAD)
    load_tiny("deepseek_v3", speculate="mtp", draft_model=tmp_path / "head").close()

    folder = with_head("deepseek_v3", tmp_path / "whole")
    with load_tiny(folder, speculate="mtp", hf_overrides={"num_nextn_predict_layers": 0}) as engine:
        assert_has(saved_tensors(engine, tmp_path / "saved"), HEAD)


def test_an_update_reaches_the_head_only_if_it_has_its_tensors_and_saving_keeps_it(tmp_path):
    changed = other_weights({name: HEAD[name] for name in HEAD if "embed" not in name and ".head." not in name}, 0)
    own = read_tensors(MODELS / "deepseek_v3")
    with load_tiny(with_head("deepseek_v3", tmp_path / "model"), speculate="mtp", devices=2) as engine:
        engine.update_weights(changed)
        engine.update_weights(MODELS / "deepseek_v3")
        assert_has(saved_tensors(engine, tmp_path / "first"), own | changed)

        on_devices = {PROJECTION: jnp.asarray(2 * HEAD[PROJECTION]), NORM: jnp.asarray(2 * own[NORM])}
        engine.update_weights(on_devices)
        with pytest.raises(CheckpointError, match=f"{PROJECTION} has shape"):
            engine.update_weights({NORM: own[NORM], PROJECTION: HEAD[PROJECTION].T})
        with pytest.raises(CheckpointError, match=PROJECTION):
            engine.update_weights({PROJECTION: jnp.asarray(HEAD[PROJECTION]) * np.nan})
        engine.sleep(offload_weights=True)
        engine.wake()
        assert_has(saved_tensors(engine, tmp_path / "second"), own | changed | on_devices)

        engine.update_weights(tmp_path / "model")
        assert_has(saved_tensors(engine, tmp_path / "third"), own | HEAD)


def test_a_head_that_came_apart_is_saved_and_converted_beside_its_model(tmp_path, caplog):
    changed = other_weights(read_tensors(PLAIN_HEAD), 0)
    with load_tiny(speculate="mtp", draft_model=PLAIN_HEAD) as engine:
        engine.update_weights(changed)
        saved = engine.save_model(tmp_path / "saved")

    (saved / "stray.safetensors").write_bytes(b"")
    converted = convert_checkpoint(saved, tmp_path / "converted", to="safetensors")
    assert "stray.safetensors is left out" in caplog.text
    assert_has(read_tensors(converted / "draft_head"), changed)

    assert plan(converted, speculate="mtp", devices=1)["drafter_bytes_per_device"] > 0
    with load_tiny(converted) as engine:  # which does not use it
        assert_has(read_tensors(engine.save_model(tmp_path / "plain") / "draft_head"), changed)
    with load_tiny(converted, speculate="mtp") as engine:
        engine.update_weights(PLAIN_HEAD)
        engine.update_weights(converted)
        assert "draft_head, whose draft head needs an update of its own" in caplog.text
        assert_has(read_tensors(engine.save_model(tmp_path / "again") / "draft_head"), read_tensors(PLAIN_HEAD))


def test_a_head_in_a_file_that_the_checkpoint_does_not_list_is_found_and_kept(tmp_path):
    folder = copy_model(tmp_path / "model", "deepseek_v3")
    shutil.copyfile(HEADS / "deepseek_v3" / "model.safetensors", folder / "mtp.safetensors")
    converted = convert_checkpoint(folder, tmp_path / "converted", to="safetensors")
    with load_tiny(converted, speculate="mtp") as engine:
        assert_has(read_tensors(engine.save_model(tmp_path / "saved") / "draft_head"), HEAD)


def test_an_update_of_the_first_layer_spares_a_head_that_sglang_exported_under_its_names(tmp_path):
    folder = copy_model(tmp_path / "head", "deepseek_v3", architectures=["DeepseekV3ForCausalLMNextN"])
    exported = {name.replace("layers.3.", "layers.0."): tensor for name, tensor in HEAD.items()}
    write_tensors(folder, exported)
    name = "model.layers.0.input_layernorm.weight"
    changed = {name: 2 * exported[name]}
    with load_tiny("deepseek_v3", speculate="mtp", draft_model=folder) as engine:
        engine.update_weights(MODELS / "deepseek_v3")
        engine.update_weights(changed)
        saved = engine.save_model(tmp_path / "saved")
    assert_has(read_tensors(saved), changed)
    assert_has(read_tensors(saved / "draft_head"), exported)


def test_no_update_reaches_a_draft_model():
    with load_tiny("llama", speculate="draft", draft_model=MODELS / "llama") as engine:
        norm = read_tensors(MODELS / "llama")[NORM]
        engine.update_weights({NORM: 2 * norm})
        drafter = engine._core._worker.weights.drafter.module
        np.testing.assert_array_equal(drafter.norm.weight[0], norm.astype(np.float32))


def test_a_plan_counts_a_drafters_weights_and_cache():
    limits = {"devices": 1, "sequences": 2, "context": 64, "dtype": "float32"}
    plain = plan(MODELS / "granitemoe", **limits)
    with_drafter = plan(MODELS / "granitemoe", speculate="mtp", draft_model=PLAIN_HEAD, **limits)
    more = {key: with_drafter[key] - plain[key] for key in plain if key.endswith("bytes_per_device")}

    config = json.loads((PLAIN_HEAD / "config.json").read_text())
    head_bytes = 4 * sum(tensor.size for tensor in read_tensors(PLAIN_HEAD).values())
    assert more["weight_bytes_per_device"] == more["drafter_bytes_per_device"] == head_bytes
    assert more["needed_cache_bytes_per_device"] == 2 * 64 * config["num_key_value_heads"] * 2 * config["head_dim"] * 4


def test_int8_rounds_the_models_experts_and_leaves_a_quantised_draft_model_as_it_is():
    drafter = {"speculate": "draft", "draft_model": MODELS / "qwen3_moe_fp8", "devices": 1}
    plain = plan(MODELS / "mixtral", **drafter)
    rounded = plan(MODELS / "mixtral", quantize="int8", **drafter)
    assert rounded["weight_bytes_per_device"] < plain["weight_bytes_per_device"]
    assert rounded["drafter_bytes_per_device"] == plain["drafter_bytes_per_device"]


def test_a_drafter_that_does_not_fit_is_refused(tmp_path):
    draft_model = copy_model(tmp_path, "llama", intermediate_size=2**24, num_hidden_layers=1024)
    with pytest.raises(moemesh.CapacityError, match="with its drafter, the model needs"):
        load_tiny("llama", speculate="draft", draft_model=draft_model, random_weights=True)


@pytest.mark.gpu_compile
@pytest.mark.matrix("compiled steps")
@pytest.mark.parametrize("flags", [["--speculate=mtp"], ["--speculate=draft", f"--draft-model={MODELS / 'mixtral'}"]])
def test_a_gpu_guesses_without_asking_its_host(flags, capsys):
    assert main(["plan", str(MODELS / "glm4_moe"), "--devices=2", "--tp=2", "--compile", *flags]) == 0
    figures = re.findall(
        r"drafter +(\d+) more launches .* (\d+) for each guess, with (\d+) host", capsys.readouterr().out
    )
    (fill, guess, host_syncs), _ = figures
    assert host_syncs == "0"
    assert 2 * int(fill) < int(guess)  # so the head's attention and experts are not in it
