"""Published checkpoints against transformers: `pytest -m real_model`."""

import numpy as np
import pytest

import moemesh
from moemesh.convert.hub import ModelFiles
from moemesh.defaults import DEFAULT_MODEL
from moemesh.text.loading import load_tokenizer
from tests.support import FIXTURES, run_script
from tests.text.test_tokenizer import assert_same_as_transformers

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1800)]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE_EXPERT_BYTES = 24 * 32 * 3 * 512 * 1024 * 2
TOLERANCE = 3e-4  # of float32 logits


@pytest.mark.parametrize(("devices", "tp"), [(1, 1), (4, 1), (4, 2)])
def test_granite_in_float32(devices, tp):
    reference = np.load(FIXTURES / "real" / "granite.npz")
    with moemesh.load(devices=devices, tp=tp, dtype="float32", cache_tokens=4096, max_sequences=1) as engine:
        logits = np.take_along_axis(engine.logits(reference["token_ids"]), reference["columns"], axis=1)
        assert engine.stats().expert_bytes_read == [GRANITE_EXPERT_BYTES // devices] * devices
    print("largest difference:", np.abs(logits - reference["logits"]).max())
    np.testing.assert_allclose(logits, reference["logits"], atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(("devices", "kernels"), [(1, "auto"), (4, "auto"), (1, "xla")])
def test_granite_in_bfloat16_keeps_the_top_token(devices, kernels):
    reference = np.load(FIXTURES / "real" / "granite.npz")
    with moemesh.load(devices=devices, kernels=kernels, max_sequences=1) as engine:
        agreement = np.mean(engine.logits(reference["token_ids"]).argmax(1) == reference["columns"][:, 0])
    print("agreement:", agreement)
    assert agreement >= 0.96


def test_smollm2_in_float32():
    reference = np.load(FIXTURES / "real" / "smollm2.npz")
    with moemesh.load(SMOLLM2, devices=3, tp=3, dtype="float32", max_sequences=1) as engine:
        logits = np.take_along_axis(engine.logits(reference["token_ids"]), reference["columns"], axis=1)
    print("largest difference:", np.abs(logits - reference["logits"]).max())
    np.testing.assert_allclose(logits, reference["logits"], atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(("name", "model"), [("granite", DEFAULT_MODEL), ("smollm2", SMOLLM2)])
def test_tokenizers_and_templates(name, model):
    assert_same_as_transformers(load_tokenizer(ModelFiles.find(model).folder), FIXTURES / "real" / f"{name}.json")


def test_granites_peak_memory():
    # VmHWM starts afresh in a new program; getrusage would report this process's own peak.
    script = """
import pathlib, re, moemesh
engine = moemesh.load()
engine.generate([[7] * 600, [8] * 9], max_tokens=4)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    peak = run_script(script) * 1024
    checkpoint = sum(path.stat().st_size for path in ModelFiles.find(DEFAULT_MODEL).folder.glob("*.safetensors"))
    print("peak, in checkpoints:", peak / checkpoint)  # with the part of the cache that is in use
    assert peak <= 1.5 * checkpoint
