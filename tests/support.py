"""Tiny checkpoints, and ways to change and run them."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import jax
import ml_dtypes  # noqa: F401 (lets NumPy, and so safetensors, name bfloat16)
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

import moemesh
from moemesh.convert.safetensors import DTYPES
from moemesh.engine.step.inputs import make_buckets
from moemesh.engine.step.programs import weight_arrays

FIXTURES = Path(__file__).with_name("fixtures")
MODELS = FIXTURES / "models"
ADAPTERS = FIXTURES / "adapters"
TOLERANCE = 1e-4  # of float32 logits, against the reference
PROGRAM_EVENTS = ("jaxpr_to_mlir_module_duration", "traced_program_load_duration")
WIDE_MESH = {"devices": 8, "tp": 2, "max_batch_tokens": 4, "max_sequences": 2}

needs_wgmma_interpreter = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX 0.11 cannot interpret it")


def published_file(name, folder="kimi"):
    """Others' files are not ours to distribute. docs/development.md says where tests look for them."""
    path = Path(os.environ.get("MOEMESH_TEST_FILES") or Path(__file__).parents[2] / "shared", folder, name)
    if not path.exists():
        pytest.skip(f"needs the published files of {folder}/, in the folder that MOEMESH_TEST_FILES names")
    return path


def load_tiny(model="granitemoe", *, one_bucket=False, **arguments):
    """With `one_bucket` every step is padded to `max_batch_tokens`, so one step and one sampler are compiled."""

    def largest_buckets(step_tokens, request_slots, **options):
        return make_buckets(step_tokens, request_slots, **options | {"smallest": step_tokens})

    defaults = {"devices": 1, "dtype": "float32", "cache_tokens": 2048, "max_sequences": 8, "lora_rank": 0}
    with patch("moemesh.engine.loop.model_runner.make_buckets", largest_buckets) if one_bucket else nullcontext():
        return moemesh.load(MODELS / model, **defaults | arguments)


def expected(model):
    return np.load(MODELS / model / "expected.npz")


def assert_close(logits, reference):
    np.testing.assert_allclose(logits, reference, atol=TOLERANCE, rtol=0, equal_nan=False)


def assert_matches_reference(engine, model):
    reference = expected(model)
    assert_close(engine.logits(reference["token_ids"]), reference["logits"])


def assert_matches_peft(engine, name, folder):
    reference = np.load(folder / "expected.npz")
    logits = engine.logits(reference["token_ids"], adapter=name)
    assert_close(logits[-len(reference["logits"]) :], reference["logits"])


def bfloat16_errors(logits, reference):
    """The quartiles over the positions, as rounding sends a few tokens to another expert, of the error's size."""
    return np.quantile(np.sqrt(np.mean((logits - reference) ** 2, axis=1)), [0.25, 0.5, 0.75])


def bfloat16_errors_of(folder, model):
    reference = expected(model)
    with load_tiny(folder, dtype="bfloat16", max_batch_tokens=16, one_bucket=True) as engine:
        return bfloat16_errors(engine.logits(reference["token_ids"]), reference["logits"])


def reference_bfloat16_errors(model):
    return json.loads((FIXTURES / "bfloat16_errors" / f"{model}.json").read_text())


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def assert_decoding_equals_full_pass(engine, prompts, new_tokens):
    """Each step of batched, cached decoding gives the distribution that one pass over the whole text gives."""
    completions = engine.generate(prompts, max_tokens=new_tokens, ignore_eos=True, logprobs=20, temperature=1, seed=0)
    for prompt, completion in zip(prompts, completions, strict=True):
        full = log_softmax(engine.logits(prompt + completion.token_ids))[len(prompt) - 1 : -1]
        assert len(full) == new_tokens
        for row, step in zip(full, completion.logprobs, strict=True):
            assert_close([step.logprob, *step.top.values()], row[[step.token_id, *step.top]])


def random_prompts(lengths, vocab=60):
    random = np.random.default_rng(0)
    return [random.integers(vocab, size=length).tolist() for length in lengths]


def copy_model(folder, model="granitemoe", tokenizer=None, **config_changes):
    """None removes a field from the config."""
    shutil.copytree(MODELS / model, folder, dirs_exist_ok=True)
    if tokenizer:
        shutil.copytree(FIXTURES / "tokenizers" / tokenizer, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | config_changes
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if config_changes.get(k, 0) is not None})
    )
    return folder


def read_tensors(folder):
    tensors = {}
    for path in folder.glob("*.safetensors"):
        for name, stored in sorted(safetensors.deserialize(path.read_bytes())):
            tensors[name] = np.frombuffer(stored["data"], DTYPES[stored["dtype"]]).reshape(stored["shape"])
    return tensors


def write_tensors(folder, tensors):
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    save_file({name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}, folder / "model.safetensors")


def folder_contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def weight_bits(engine):
    return [np.asarray(array).tobytes() for array in weight_arrays(engine.model)]


def fresh_environment(**changes):
    """As a user's shell has it, without the suite's virtual devices."""
    return {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"} | changes


def run_python(*arguments, input=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, input=input, capture_output=True, text=True, env=fresh_environment(**environment))


def run_script(script, *arguments, **environment):
    """What a new process prints as its last line, read as JSON."""
    result = run_python("-c", script, *arguments, **environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def two_processes(script, *arguments):
    """Each gets the coordinator's address and its own number as its last two arguments."""
    command = [sys.executable, "-c", script, *map(str, arguments), f"127.0.0.1:{free_port()}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": fresh_environment()}
    processes = [subprocess.Popen([*command, number], **pipes) for number in "01"]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def experts_held(table, devices):
    """How many different experts each device holds, summed over the layers of a placement's table."""
    by_device = table.reshape(len(table), devices, -1).swapaxes(0, 1)
    return np.array([sum(len(set(slots) - {-1}) for slots in layers) for layers in by_device])


def printed(output):
    """The lists that a process printed as JSON, among gloo's own lines."""
    return [json.loads(line) for line in output.splitlines() if line.startswith(('["', "[["))]


def random_lora(lora, seed):
    """Parameters that change the model, as those of `init` do not."""
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda x: random.normal(0, 0.1, x.shape).astype(np.float32), lora.init())


def random_adapter(engine, folder, seed):
    lora = moemesh.Lora(engine, rank=2, targets=["experts", "o_proj"])
    return lora.export(random_lora(lora, seed), folder)


def random_placement(engine, seed):
    """With replicas and empty slots."""
    random = np.random.default_rng(seed)
    layers, slots = engine.placement.physical_to_logical.shape
    experts = engine.model.moe_shape[1]
    rows = [[*range(experts), *random.integers(-1, experts, slots - experts)] for _ in range(layers)]
    return moemesh.Placement(random.permuted(rows, axis=1))


def full_placement(engine, seed):
    """An empty slot keeps whatever it last held, so comparisons of bits leave none."""
    return moemesh.Placement(np.maximum(random_placement(engine, seed).physical_to_logical, 0))


def other_weights(tensors, seed):
    """Each tensor with its own values in another order, which is valid in every format."""
    random = np.random.default_rng(seed)
    shuffled = {name: random.permutation(x.ravel()).reshape(x.shape) for name, x in tensors.items()}
    return {name: x for name, x in shuffled.items() if not name.endswith("weight_shape")}


@contextmanager
def no_compilations():
    """JAX reports each program that it lowers, on any thread, and the compiler each that it finds already traced."""
    lowered = []

    def listen(event, seconds, **details):
        lowered.extend([details] if event.endswith(PROGRAM_EVENTS) else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not lowered


def assert_any_request_compiles_nothing(engine):
    compilations = engine.stats().compilations
    with no_compilations():
        for lengths in ([1], [3, 2], [200], [5] * 30, [40, 1, 90]):
            prompts = random_prompts(lengths)
            engine.generate(prompts, max_tokens=3)
            engine.generate(
                prompts, max_tokens=3, top_p=0.5, top_k=9, logprobs=2, logit_bias={1: 1}, presence_penalty=1
            )
            engine.logits(prompts[0])
    assert engine.stats().compilations == compilations > 0


def wait_until(is_true, seconds=60):
    deadline = time.monotonic() + seconds
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def without_dead_computations(hlo):
    """XLA makes a collective synchronous if nothing can run beside it, and may still print its asynchronous form."""

    def if_called(computation):
        return computation[0] if re.search(rf"calls={re.escape(computation[1])}[,\s]", hlo) else ""

    return re.sub(r"^(%async_computation\S*) .*?^\}", if_called, hlo, flags=re.M | re.S)
