"""Whole recurrent models through runs of guesses, with every number of them kept."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moemesh.engine.planning.step_counts import count_program
from moemesh.engine.planning.xla_dump import compile_and_dump
from moemesh.engine.runtime.gpus import absent_gpus
from moemesh.engine.step.inputs import Bucket
from moemesh.engine.step.programs import Programs, shardings_of, weight_arrays
from moemesh.engine.step.run_programs import RunPrograms
from moemesh.kernels.selection import select_kernels
from moemesh.model.batch import Batch
from moemesh.model.cache import PAGE_SIZE, CacheKind, Capacity
from moemesh.model.config import Config
from moemesh.model.families import build_model
from moemesh.model.runs import begin_runs, commit_runs, end_runs, pending_buffers
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape
from tests import k3_oracle
from tests.engine.planning import published_shapes
from tests.runs import sequences_of
from tests.support import assert_close, expected, load_tiny, random_prompts

GUESSES = 3
ENTRIES = 8
TOKENS = 16
PAGES = 4  # of each request slot
CAPACITY = Capacity(pages=3 * PAGES, page_size=PAGE_SIZE, request_slots=3, context=PAGES * PAGE_SIZE)
# How many guesses each step keeps, or None for a step without any. Each count is followed by both kinds of step.
SCRIPT = [count for kept in range(GUESSES + 1) for count in (kept, kept, None)]


class Stepper:
    """Runs steps of one text in three request slots, with the forward pass and the commit as separate programs."""

    def __init__(self, model, text):
        self.model = model
        self.text = text
        self.weights = weight_arrays(model)
        self.programs = Programs(model, model.mesh, CAPACITY, model.vocab_size)
        self.cache_shapes = self.programs.state.cache
        self.pending_shapes = jax.tree.map(self.programs.abstract, pending_buffers(model, ENTRIES))
        self.forward = {has_runs: self.compile_forward(has_runs) for has_runs in (False, True)}
        arguments = (self.cache_shapes, self.pending_shapes, self.replicated(np.zeros(ENTRIES, np.int32)))
        self.commit = self.compile(lambda *given: commit_runs(model, *given), arguments, self.cache_shapes)

    def replicated(self, tree):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.programs.replicated), tree)

    def compile(self, function, arguments, results):
        return self.programs.compile(self.programs.lower(function, arguments, shardings_of(results)))

    def compile_forward(self, has_runs):
        def forward(weights, cache, fields):
            model = self.programs.model(weights)
            batch = Batch(*fields)
            output = model.forward(batch, begin_runs(model, cache, batch.sequences) if has_runs else cache)
            cache, pending = end_runs(output.cache)
            return model.logits(output.hidden, batch.size), cache, pending if has_runs else None

        arguments = (self.programs.weights, self.cache_shapes, self.replicated(self.batch([], [])))
        results = (self.replicated(np.zeros(())), self.cache_shapes, self.pending_shapes if has_runs else None)
        return self.compile(forward, arguments, results)

    def batch(self, decodes, chunks):
        sequences = sequences_of(decodes, chunks, ENTRIES, TOKENS)
        page_table = np.int32(np.maximum(sequences.request_slots, 0)[:, None] * PAGES + np.arange(PAGES))
        listed = [(slot, first + offset) for slot, first, count in decodes + chunks for offset in range(count)]
        slots, positions = np.array(listed + [(-1, 0)] * (TOKENS - len(listed)), np.int32).T
        places = np.where(slots < 0, -1, slots * CAPACITY.context + positions)
        token_ids = np.int32(self.text)[positions]
        return np.int32(len(listed)), token_ids, positions, places, sequences._replace(page_table=page_table)

    def dirty_cache(self):
        return jax.tree.map(lambda x: jax.device_put(np.ones(x.shape, x.dtype), x.sharding), self.cache_shapes)

    def states(self, cache, request_slot):
        pairs = zip(jax.tree.leaves(self.model.cache_buffers(CAPACITY)), jax.tree.leaves(cache), strict=True)
        return [np.float32(array)[:, request_slot] for buffer, array in pairs if buffer.kind is CacheKind.STATE]

    def step(self, cache, decodes, chunks=(), kept=None):
        """With `kept`, the first decode is a run that has so many right guesses, and then wrong ones."""
        batch = self.batch(decodes, list(chunks))
        if kept is not None:
            wrong = slice(1 + kept, 1 + GUESSES)
            batch[1][wrong] = (batch[1][wrong] + 1) % self.model.vocab_size
        logits, cache, pending = self.forward[kept is not None](self.weights, cache, batch)
        if kept is not None:
            cache = self.commit(cache, pending, np.full(ENTRIES, 1 + kept, np.int32))
        return np.asarray(logits), cache


def assert_runs_equal_plain_decoding(model, text, reference):
    """Slot 1 guesses from its first token on. Beside it, slot 0 only decodes, and slot 2 takes chunks."""
    stepper = Stepper(model, text)
    plain_logits = []
    plain_states = []
    cache = stepper.dirty_cache()
    for position in range(2 * len(SCRIPT)):
        logits, cache = stepper.step(cache, [(1, position, 1)])
        plain_logits.append(logits[0])
        plain_states.append(stepper.states(cache, 1))

    cache = stepper.dirty_cache()
    position = 0
    for index, kept in enumerate(SCRIPT):
        entries = 1 if kept is None else 1 + GUESSES
        logits, cache = stepper.step(cache, [(1, position, entries), (0, index, 1)], [(2, 2 * index, 2)], kept)

        stop = position + 1 + (kept or 0)
        rows = [*range(stop - position), entries, entries + 1, entries + 2]
        positions = [*range(position, stop), index, 2 * index, 2 * index + 1]
        if reference is not None:
            assert_close(logits[rows], reference[positions])
        np.testing.assert_array_equal(logits[rows[:-2]], np.array(plain_logits)[positions[:-2]])
        for request_slot, length in ((1, stop), (0, index + 1)):
            jax.tree.map(np.testing.assert_array_equal, stepper.states(cache, request_slot), plain_states[length - 1])
        position = stop
    assert position == len(plain_logits)


@pytest.mark.matrix("runs")
@pytest.mark.parametrize(
    ("name", "tp", "dtype"),
    [
        ("kimi_linear", 1, "bfloat16"),
        ("glm5_next", 2, "float32"),
        ("qwen3_next", 2, "float32"),
        ("qwen3_5_moe", 1, "bfloat16"),
        ("nemotron_h", 4, "float32"),  # each group of heads is on two devices
        ("nemotron_h", 1, "bfloat16"),
    ],
)
def test_each_recurrent_family(name, tp, dtype):
    reference = expected(name)
    with load_tiny(name, devices=tp, tp=tp, dtype=dtype) as engine:
        logits = reference["logits"] if engine.model.target.dtype == jnp.float32 else None
        assert_runs_equal_plain_decoding(engine.model, reference["token_ids"], logits)


@pytest.mark.matrix("runs")
@pytest.mark.optimised
def test_kimi_k3_on_two_devices_against_its_oracle(tmp_path):
    k3_oracle.write_checkpoint(tmp_path, num_layers=4)
    (text,) = random_prompts([32], vocab=512)
    with load_tiny(tmp_path, devices=2, tp=2) as engine:
        assert_runs_equal_plain_decoding(engine.model, text, k3_oracle.logits(tmp_path, text))


@pytest.mark.matrix("runs")
@pytest.mark.gpu_compile
@pytest.mark.parametrize(
    ("shapes", "commits"), [(published_shapes.kimi_k3, 2), (published_shapes.glm_5_3_flash, 3)], ids=["k3", "glm"]
)
def test_on_h100s_a_commit_is_a_launch_for_each_array_and_no_state_is_copied(shapes, commits):
    devices = absent_gpus(8)
    shape = MeshShape(8, tp=8)
    model = build_model(Config(shapes(12)), Target(jnp.bfloat16, shape, select_kernels(devices[0], jnp.bfloat16)))
    programs = Programs(model, shape.build(devices), Capacity(4096, PAGE_SIZE, 80, 8192), model.vocab_size)
    log_bytes = sum(buffer.shard_bytes(shape) for buffer in jax.tree.leaves(pending_buffers(model, 64)))

    def costs(lowered):
        compiled, dump = compile_and_dump(lowered)
        counts = count_program(dump, shape.devices)
        memory = compiled.memory_analysis()
        assert counts.host_syncs == counts.loops_of_unknown_length == 0
        return np.array([counts.launches, memory.temp_size_in_bytes])

    plain = Bucket(64, 64)
    runs = replace(plain, has_runs=True)
    accept = RunPrograms(programs, GUESSES).lower_accept
    forward_launches, forward_bytes = costs(programs.lower_forward(runs)) - costs(programs.lower_forward(plain))
    commit_launches, commit_bytes = costs(accept(runs)) - costs(accept(plain))
    print(f"runs add {forward_launches} + {commit_launches} launches, and logs of {log_bytes} bytes")
    assert forward_launches < 9  # the recurrent layers
    assert commit_launches == commits
    assert forward_bytes + commit_bytes < log_bytes / 4
