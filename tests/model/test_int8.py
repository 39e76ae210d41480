import jax
import numpy as np
import pytest

from moemesh import InputError
from tests.support import (
    MODELS,
    assert_close,
    copy_model,
    expected,
    load_tiny,
    other_weights,
    read_tensors,
    write_tensors,
)


def rounded(tensor):
    """To 255 even steps, from minus to plus each row's largest weight."""
    step = np.abs(tensor.astype(np.float32)).max(-1, keepdims=True) * np.float32(1 / 127)
    return np.rint(tensor.astype(np.float32) / step) * step


@pytest.mark.parametrize(("model", "part"), [("granitemoe", "_linear."), ("mixtral", ".experts.")])
@pytest.mark.slow
def test_it_equals_floats_that_are_rounded_alike_after_a_load_and_after_an_update(tmp_path, model, part):
    tensors = read_tensors(copy_model(tmp_path, model))
    tokens = expected(model)["token_ids"]
    write_tensors(tmp_path, {name: rounded(x) if part in name else x for name, x in tensors.items()})
    with load_tiny(tmp_path) as plain, load_tiny(model, devices=2, quantize="int8") as engine:
        want = plain.logits(tokens)
        assert_close(engine.logits(tokens), want)
        assert engine.model.moe.experts.up_proj.stacks[0].weight.dtype == np.uint8
        for source in (jax.device_put(tensors), MODELS / model):
            engine.update_weights(other_weights(tensors, 0))
            assert np.abs(engine.logits(tokens) - want).max() > 0.1
            engine.update_weights(source)
            assert_close(engine.logits(tokens), want)


def is_rounded_by_int8_all(name, tensor):
    return tensor.ndim > 1 and "router" not in name and not name.endswith(".gate.weight")


@pytest.mark.parametrize("model", ["granitemoe", pytest.param("mixtral", marks=pytest.mark.matrix)])
@pytest.mark.slow
def test_int8_all_equals_floats_that_are_rounded_alike_on_a_mesh(tmp_path, model):
    """With `tp`, a device holds part of each row of `o_proj`, but the row's scale is that of the whole."""
    tensors = read_tensors(copy_model(tmp_path / "rounded", model))
    tokens = expected(model)["token_ids"]
    alike = {name: rounded(x) if is_rounded_by_int8_all(name, x) else x for name, x in tensors.items()}
    write_tensors(tmp_path / "rounded", alike)
    with load_tiny(tmp_path / "rounded") as plain, load_tiny(model, devices=2, tp=2, quantize="int8_all") as engine:
        want = plain.logits(tokens)
        assert_close(engine.logits(tokens), want)
        engine.update_weights(other_weights(tensors, 0))
        engine.update_weights(jax.device_put(tensors))
        assert_close(engine.logits(tokens), want)

        saved = read_tensors(engine.save_model(tmp_path / "saved"))
    for name, tensor in alike.items():
        assert_close(saved[name], tensor)


@pytest.mark.parametrize("model", sorted(folder.name for folder in MODELS.iterdir()))
@pytest.mark.matrix("pool")
def test_int8_all_runs_every_family_as_the_floats_that_it_saves(tmp_path, model):
    tokens = expected(model)["token_ids"]
    with load_tiny(model, quantize="int8_all", one_bucket=True) as engine:
        logits = engine.logits(tokens)
        engine.save_model(tmp_path / "saved")
    with load_tiny(tmp_path / "saved", one_bucket=True) as plain:
        assert_close(logits, plain.logits(tokens))


def test_experts_that_are_quantised_already_are_refused():
    with pytest.raises(InputError, match="quantised already"):
        load_tiny("deepseek_v3_fp8", quantize="int8")
