"""Published checkpoints against transformers: `pytest -m real_model`."""

import huggingface_hub
import numpy as np
import pytest

import moemesh
from moemesh.convert.finding import find_files
from moemesh.defaults import DEFAULT_MODEL
from moemesh.text.loading import load_tokenizer
from tests.support import FIXTURES, run_script
from tests.text.test_tokenizer import assert_same_as_transformers

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1800)]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
GRANITE_EXPERT_BYTES = 24 * 32 * 3 * 512 * 1024 * 2
TOLERANCE = 3e-4  # of float32 logits


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """Fetched file by file: a mirror of the hub may have a model's files and no listing of them."""
    folder = tmp_path_factory.mktemp("smollm2")
    for name in SMOLLM2_FILES:
        (folder / name).symlink_to(huggingface_hub.hf_hub_download(SMOLLM2, name))
    return folder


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


def test_smollm2_in_float32(smollm2):
    reference = np.load(FIXTURES / "real" / "smollm2.npz")
    with moemesh.load(smollm2, devices=3, tp=3, dtype="float32", max_sequences=1) as engine:
        logits = np.take_along_axis(engine.logits(reference["token_ids"]), reference["columns"], axis=1)
    print("largest difference:", np.abs(logits - reference["logits"]).max())
    np.testing.assert_allclose(logits, reference["logits"], atol=TOLERANCE, rtol=0)


def test_granites_tokenizer_and_template():
    folder = find_files(DEFAULT_MODEL).folder
    assert_same_as_transformers(load_tokenizer(folder), FIXTURES / "real" / "granite.json")


def test_smollm2s_tokenizer_and_template(smollm2):
    assert_same_as_transformers(load_tokenizer(smollm2), FIXTURES / "real" / "smollm2.json")


def test_granites_peak_memory():
    # VmHWM starts afresh in a new program; getrusage would report this process's own peak.
    script = """
import pathlib, re, moemesh
engine = moemesh.load()
engine.generate([[7] * 600, [8] * 9], max_tokens=4)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    peak = run_script(script) * 1024
    checkpoint = sum(path.stat().st_size for path in find_files(DEFAULT_MODEL).folder.glob("*.safetensors"))
    print("peak, in checkpoints:", peak / checkpoint)  # with the part of the cache that is in use
    assert peak <= 1.5 * checkpoint
