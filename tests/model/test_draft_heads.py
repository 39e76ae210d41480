"""Draft heads against transformers' layers: through a cache, at three depths, and under their published names."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from moemesh import CheckpointError
from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.config_file import read_config
from moemesh.convert.loader import load_weights
from moemesh.convert.matching import bind_weights, check_tensors, expected_tensors
from moemesh.convert.model_files import ModelFiles
from moemesh.model.cache import PAGE_SIZE, Capacity
from moemesh.model.families import DRAFT_HEADS, FAMILIES, build_head, build_model, model_type_of
from moemesh.model.heads.head import check_fit
from moemesh.model.heads.plain import plain_head_config
from moemesh.model.weights import Target
from moemesh.model.whole_sequences import whole_sequences
from moemesh.sharding.mesh import MeshShape
from moemesh.sharding.placement import checkpoint_order
from tests.model.heads import DEEPER, HEADS, PLAIN_HEAD, expected_of_head, with_head
from tests.support import MODELS, assert_close, read_tensors

SHIPPED = sorted(path.name for path in HEADS.iterdir())
ONE_DEVICE = MeshShape()
TWO_BY_TWO = MeshShape(4, 2)
ROOM = Capacity(pages=3, page_size=PAGE_SIZE, request_slots=1, context=3 * PAGE_SIZE)


def config_of(folder):
    return read_config(ModelFiles(folder))


def loaded(build, folder, shape):
    checkpoint = Checkpoint(ModelFiles(folder))
    checkpoint.open()
    module = build(config_of(folder), Target(jnp.float32, shape), checkpoint.tensors)
    tensors = {name: x for name, x in checkpoint.tensors.items() if build is build_model or module.owns(name)}
    bindings = bind_weights(module, tensors)
    check_tensors(bindings, tensors, module.skipped)
    placement = checkpoint_order(*module.moe_shape, shape.devices, 0)
    load_weights(module, bindings, checkpoint, shape.build(jax.devices()[: shape.devices]), placement, progress=False)
    return module


def chunk(token_ids, start, count):
    """A step that runs `count` of a sequence's tokens from `start` on."""
    batch = whole_sequences(token_ids[None], None, None)
    sequences = batch.sequences._replace(query_lens=count[None], seq_lens=(start + count)[None])
    positions = start + batch.positions
    places = jnp.where(batch.positions < count, positions, -1)
    changes = {"positions": positions, "places": places, "sequences": sequences, "is_training": False}
    return batch._replace(size=count, token_ids=jnp.roll(token_ids, -start), **changes)


def drafted_logits(model, head, token_ids, shape):
    """Fills the head's cache from the model's states, and then feeds it its own. Every data row does the same."""
    prefill = len(token_ids) - DEEPER - 1
    padded = jnp.pad(token_ids, (0, ROOM.context - len(token_ids)))
    graph, variables = nnx.split((model, head))
    arrays, structure = jax.tree.flatten(variables)

    def on_each_device(shards):
        model, head = nnx.merge(graph, jax.tree.unflatten(structure, shards))
        model_cache, head_cache = jax.tree.map(
            lambda buffer: jnp.zeros(buffer.shard_shape(shape), buffer.dtype),
            (model.cache_buffers(ROOM), head.cache_buffers(ROOM)),
        )
        output, stream = model.forward_with_stream(chunk(padded, jnp.int32(0), jnp.int32(prefill)), model_cache)

        def draft(carry, span):
            state, cache = carry
            start, count = span
            drafted = head.forward(model, chunk(jnp.roll(padded, -1), start, count), state, cache)
            return (jnp.roll(drafted.state, 1 - count, axis=0), drafted.cache), model.logits(drafted.hidden, count)

        spans = jnp.int32([0, *range(prefill, prefill + DEEPER)]), jnp.int32([prefill] + [1] * DEEPER)
        _, logits = jax.lax.scan(draft, (head.state_of(output.hidden, stream), head_cache), spans)
        return jnp.concatenate([logits[0, :prefill], logits[1:, 0]])

    specs = [variable.buffer.spec for _, variable in nnx.to_flat_state(variables)]
    mesh = shape.build(jax.devices()[: shape.devices])
    return jax.jit(jax.shard_map(on_each_device, mesh=mesh, in_specs=(specs,), out_specs=jax.P(), check_vma=False))(
        arrays
    )


def assert_matches_reference(name, folder, head_folder, shape):
    model = loaded(build_model, folder, shape)
    head = loaded(build_head, head_folder, shape)
    reference = expected_of_head(name)
    assert_close(drafted_logits(model, head, reference["token_ids"], shape), reference["logits"])


def test_deepseeks_head(tmp_path):
    assert_matches_reference("deepseek_v3", with_head("deepseek_v3", tmp_path), tmp_path, ONE_DEVICE)


def test_the_first_format_of_a_head_in_its_own_folder():
    assert_matches_reference("granitemoe", MODELS / "granitemoe", PLAIN_HEAD, ONE_DEVICE)


@pytest.mark.matrix("draft heads")
@pytest.mark.parametrize("shape", [ONE_DEVICE, TWO_BY_TWO], ids=["one_device", "mesh"])
@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_head(tmp_path, name, shape):
    assert_matches_reference(name, with_head(name, tmp_path), tmp_path, shape)


def test_every_kind_of_head_has_a_reference():
    def builders(model_types):
        return {(FAMILIES[model_type], DRAFT_HEADS[model_type]) for model_type in model_types}

    assert builders(model_type_of(config_of(MODELS / name)) for name in SHIPPED) == builders(DRAFT_HEADS)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_head_is_found_by_its_tensors(name):
    config = config_of(MODELS / name)
    of_head = dict.fromkeys(read_tensors(HEADS / name))
    without = dict.fromkeys(name for name in read_tensors(MODELS / name) if "mtp" not in name)
    head = build_head(config, Target(), without | of_head)

    assert {name for name in without | of_head if head.owns(name)} == of_head.keys()
    assert expected_tensors(bind_weights(head, of_head)).keys() == of_head.keys()
    assert build_head(config, Target(), without) is None


def test_a_family_that_ships_no_head_has_none():
    assert build_head(config_of(MODELS / "mixtral"), Target()) is None


def test_a_head_that_sglang_exported_is_the_first_layer():
    config = config_of(MODELS / "deepseek_v3")
    config = config.overriding(architectures=["DeepseekV3ForCausalLMNextN"], num_hidden_layers=1)
    names = {name.replace("layers.3.", "layers.0.") for name in read_tensors(HEADS / "deepseek_v3")}
    head = build_head(config, Target(), dict.fromkeys(names))
    assert expected_tensors(bind_weights(head)).keys() == names


@pytest.mark.parametrize("name", ["granitemoe", "gemma4", "kimi_linear", "deepseek_v4"])
def test_a_plain_head_fits_any_model(name):
    target = Target(mesh=TWO_BY_TWO)
    model = build_model(config_of(MODELS / name), target)
    config = plain_head_config(model)
    head = build_head(config, target)
    check_fit(head, model, config)
    assert (head.state_width, head.moe, head.window, head.is_recurrent) == (model.hidden_size, None, None, False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "format_version=2 is not supported"),
        ({"format_version": None}, "format_version is missing"),
        ({"rope_theta": None}, "rope_theta is missing"),
        ({"vocab_size": 7}, "the head has vocab_size=7, but the model has"),
        ({"hidden_size": 48}, "the head has hidden_size=48, but the model has 40"),
    ],
)
def test_a_folder_of_another_format_or_model_is_refused(changes, message):
    model = build_model(config_of(MODELS / "granitemoe"), Target())
    config = config_of(PLAIN_HEAD).overriding(**changes)
    with pytest.raises(CheckpointError, match=message):
        check_fit(build_head(config, Target()), model, config)


def test_a_head_that_reads_several_streams_is_refused_for_a_model_with_one():
    config = config_of(MODELS / "deepseek_v4")
    head = build_head(config, Target())
    sizes = {"hidden_size": head.hidden_size, "vocab_size": head.vocab_size}
    model = build_model(config_of(MODELS / "deepseek_v3").overriding(**sizes), Target())
    with pytest.raises(CheckpointError, match="residual streams, but the model has 1"):
        check_fit(head, model, config)


def test_a_config_that_counts_no_head_leaves_it_to_the_tensors():
    config = config_of(MODELS / "qwen3_next").overriding(mtp_num_hidden_layers=0)
    assert build_head(config, Target(), {}) is None


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("nemotron_h", {"mtp_hybrid_override_pattern": "ME"}, "a draft head with Mamba layers is not supported"),
        ("qwen3_next", {"mtp_num_hidden_layers": 2}, "mtp_num_hidden_layers=2 is not supported"),
    ],
)
def test_a_head_of_an_unknown_form_is_refused(name, changes, message):
    with pytest.raises(CheckpointError, match=message):
        build_head(config_of(MODELS / name).overriding(**changes), Target())
