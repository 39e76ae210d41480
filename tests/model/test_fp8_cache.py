"""`cache_dtype="fp8"`, against transformers with a cache that rounds alike: see scripts/fixtures/fp8_cache.py."""

import json
import logging

import jax
import numpy as np
import pytest

from moemesh import CheckpointError
from moemesh.convert.conversion import convert_checkpoint
from moemesh.convert.matching import bind_weights, check_tensors, expected_tensors, is_quantized_as_stored
from moemesh.engine.planning.plan import plan
from moemesh.engine.planning.roofline import Traffic, decode_bytes
from moemesh.engine.step.inputs import Bucket
from moemesh.engine.step.programs import Programs
from moemesh.kernels.selection import select_kernels
from moemesh.model.cache import Capacity
from moemesh.model.config import Config
from moemesh.model.families import build_model
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape
from tests.support import (
    FIXTURES,
    MODELS,
    assert_close,
    copy_model,
    expected,
    load_tiny,
    log_softmax,
    read_tensors,
    weight_bits,
    write_tensors,
)

COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": {"num_bits": 8}}
MODELOPT = {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"}
SETTINGS = {"cache_dtype": "fp8", "max_batch_tokens": 16, "one_bucket": True}  # so a prompt takes several chunks
ATTENTION = "model.layers.{}.self_attn."

matrix = pytest.mark.matrix("fp8 cache")


def reference_of(model):
    """The tokens, their logits, and the scales by their names."""
    stored = dict(np.load(FIXTURES / "fp8_cache" / f"{model}.npz"))
    return stored.pop("token_ids").tolist(), stored.pop("logits"), stored


def write_model(folder, model):
    _, _, scales = reference_of(model)
    if not scales:
        return MODELS / model
    settings = {"gpt_oss_bf16": MODELOPT, "granitemoe": COMPRESSED, "deepseek_v3": COMPRESSED}  # or it has its own
    copy_model(folder, model, **{"quantization_config": settings[model]} if model in settings else {})
    write_tensors(folder, read_tensors(folder) | scales)
    return folder


def assert_every_path_matches(engine, model):
    """Chunks of a prefill, a decode, and a hit of the prefix cache. A single new token runs as a decode."""
    tokens, logits, _ = reference_of(model)
    assert_close(engine.logits(tokens), logits)
    engine.flush_cache()
    for length, cached in ((33, 0), (40, 32), (33, 32)):
        completion = engine.generate(tokens[:length], max_tokens=1, logprobs=20)
        top = completion.logprobs[0].top
        assert_close(list(top.values()), log_softmax(logits)[length - 1, list(top)])
        assert completion.cached_tokens == cached


def build(model, tensors=None, settings=COMPRESSED, cache_dtype="fp8", **target):
    fields = json.loads((MODELS / model / "config.json").read_bytes())
    described = {} if tensors is None else {"quantization_config": settings}
    return build_model(Config(fields | described), Target(cache_dtype=cache_dtype, **target), tensors)


def scale_names(decoder, tensors):
    return {name for name in expected_tensors(bind_weights(decoder, tensors)) if name.endswith("scale")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("scaled"), "granitemoe")


@pytest.fixture(scope="module")
def engine(folder):
    with load_tiny(folder, **SETTINGS) as engine:
        yield engine


def test_scales_for_each_layer_and_head_reach_every_path(engine):
    assert_every_path_matches(engine, "granitemoe")
    assert engine.stats().kernels["fp8_attention"] == "xla"


@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        pytest.param("mixtral", {}, marks=pytest.mark.slow),
        *(
            pytest.param(model, {}, marks=matrix)
            for model in ("gpt_oss_bf16", "deepseek_v3", "deepseek_v32", "deepseek_v4")
        ),
        *(pytest.param("granitemoe", {"devices": 4, "tp": tp}, marks=matrix) for tp in (2, 4)),
    ],
)
def test_each_kind_of_attention_and_mesh(model, mesh, tmp_path):
    with load_tiny(write_model(tmp_path, model), **SETTINGS, **mesh) as engine:
        assert_every_path_matches(engine, model)


@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
def test_an_update_replaces_the_scales_and_saving_keeps_them(engine, folder, place, tmp_path):
    tokens, logits, scales = reference_of("granitemoe")
    loaded = weight_bits(engine)
    others = {name: 3 * scale for name, scale in scales.items()}
    try:
        engine.update_weights({name: place(scale) for name, scale in others.items()})
        assert np.abs(engine.logits(tokens) - logits).max() > 0.01
        saved = read_tensors(engine.save_model(tmp_path / "saved"))
    finally:
        engine.update_weights(folder)
    assert weight_bits(engine) == loaded
    for name, scale in others.items():
        np.testing.assert_array_equal(saved[name], scale, strict=True)


def test_a_scale_that_is_not_positive_counts_as_one(engine, folder):
    tokens, _, scales = reference_of("granitemoe")
    logits = []
    try:
        for value in (0, 1):
            engine.update_weights({name: np.full_like(scale, value) for name, scale in scales.items()})
            logits.append(engine.logits(tokens))
    finally:
        engine.update_weights(folder)
    assert_close(*logits)


@matrix
def test_the_model_as_a_function_rounds_nothing(engine):
    reference = expected("granitemoe")
    assert_close(engine.model(reference["token_ids"][None]).logits[0], reference["logits"])


@matrix
def test_a_converted_checkpoint_has_the_scales(engine, folder, tmp_path):
    with load_tiny(convert_checkpoint(folder, tmp_path / "orbax"), **SETTINGS) as converted:
        assert weight_bits(converted) == weight_bits(engine)


@matrix
def test_an_update_that_would_add_scales_warns(tmp_path, caplog):
    with load_tiny(write_model(tmp_path, "deepseek_v3"), **SETTINGS) as engine, caplog.at_level(logging.WARNING):
        engine.update_weights({ATTENTION.format(layer) + "k_scale": np.ones((), np.float32) for layer in (0, 1)})
    assert "layers.1.self_attn.k_scale and 0 more scales of the cache go unused" in caplog.text


@pytest.mark.parametrize(
    "spellings",
    [("k_cache.scale", "v_cache.scale"), ("k_proj.output_scale", "v_proj.output_scale"), ("kv_scale",), ("k_scale",)],
)
def test_each_spelling_is_read_and_only_for_an_fp8_cache_of_its_own_kind(spellings):
    scales = {ATTENTION.format(layer) + name: np.ones(1, np.float32) for layer in (0, 1) for name in spellings}
    tensors = read_tensors(MODELS / "granitemoe") | scales
    assert scale_names(build("granitemoe", tensors), tensors) == scales.keys()
    assert not scale_names(build("granitemoe", tensors, cache_dtype="auto"), tensors)
    for_four_bits = COMPRESSED | {"kv_cache_scheme": {"num_bits": 4}}
    assert not scale_names(build("granitemoe", tensors, for_four_bits), tensors)


def test_a_model_is_built_again_if_its_files_show_other_scales_than_their_list(folder):
    tensors = read_tensors(folder)
    assert is_quantized_as_stored(build("granitemoe", tensors), tensors)
    assert not is_quantized_as_stored(build("granitemoe", dict.fromkeys(tensors)), tensors)  # an index has no shapes
    assert not is_quantized_as_stored(build("granitemoe", {}), tensors)


def test_a_scale_of_another_shape_is_refused(folder):
    tensors = read_tensors(folder) | {ATTENTION.format(0) + "v_scale": np.ones(3, np.float32)}
    decoder = build("granitemoe", tensors)
    with pytest.raises(CheckpointError, match=r"layers.0.self_attn.v_scale has shape \[3\]"):
        check_tensors(bind_weights(decoder, tensors), tensors, decoder.skipped)


@pytest.mark.parametrize(
    ("model", "narrow", "wide"),  # arrays: what stays wide is recurrent states, indexers' keys and compressors' rows
    [("gpt_oss", 2, 0), ("deepseek_v32", 1, 1), ("qwen3_next", 1, 2), ("deepseek_v4", 6, 3)],
)
def test_only_attentions_entries_are_narrowed(model, narrow, wide):
    buffers = jax.tree.leaves(build(model).cache_buffers(Capacity(4, 16, 1, 64)))
    is_narrow = [buffer.dtype.itemsize == 1 for buffer in buffers]
    assert (sum(is_narrow), len(is_narrow) - sum(is_narrow)) == (narrow, wide)


def test_plan_and_the_roofline_count_a_byte_for_each_channel():
    channels = 2 * 2 * 2 * 10  # of a token: layers, KV heads, a key and a value, and their width
    traffic = Traffic(sequences=3, context=64)
    saved = decode_bytes(build("granitemoe", cache_dtype="auto"), traffic) - decode_bytes(build("granitemoe"), traffic)
    assert saved == 3 * 64 * channels

    plans = [plan(MODELS / "granitemoe", sequences=3, context=64, cache_dtype=name) for name in ("auto", "fp8")]
    assert plans[0]["needed_cache_bytes_per_device"] - plans[1]["needed_cache_bytes_per_device"] == saved


@pytest.mark.parametrize("kernels", [pytest.param("auto", marks=pytest.mark.slow), pytest.param("xla", marks=matrix)])
def test_a_step_neither_copies_nor_widens_the_cache(kernels):
    device = jax.devices()[0]
    model = build("granitemoe", kernels=select_kernels(device, "bfloat16", kernels))
    programs = Programs(model, MeshShape().build([device]), Capacity(2**16, 16, 4, 64), model.vocab_size)
    memory = programs.compile(programs.lower_forward(Bucket(16, 4))).memory_analysis()
    assert memory.temp_size_in_bytes < 2**22  # one layer's entries take 2**25
