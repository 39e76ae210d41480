"""Runs of guesses and their commit, against the same kernels decoding one token at a time."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moemesh.kernels import native
from moemesh.kernels.convolution import Filters, Part, commit_rows, convolve
from moemesh.kernels.delta_rule import (
    DeltaInputs,
    DeltaLog,
    DeltaProjections,
    DeltaWeights,
    commit_states,
    delta_inputs,
    delta_rule,
)
from moemesh.kernels.runs import Logged, find_runs, join_runs
from moemesh.kernels.selection import MOSAIC, MOSAIC_INTERPRETED, XLA
from moemesh.kernels.trials.delta_rule import convolution_trial, delta_trial, grouped_trial, inputs_trial, with_runs
from moemesh.kernels.usage import recording
from tests.kernels.test_gpu_programs import compile_for_h100
from tests.runs import sequences_of
from tests.support import needs_wgmma_interpreter

ENTRIES = 14
TOKENS = 16
LAYER = 1
# (request slot, first position, tokens): runs that start a sequence and follow one token, a lone decode, a short run.
DECODES = [(4, 0, 5), (2, 1, 4), (0, 30, 1), (5, 9, 2)]
CHUNK = (1, 7, 3)
STARTS = np.cumsum([0, *(tokens for _, _, tokens in DECODES)])


class Layer:
    """A convolution and the rule, as one of the three recurrent layers has them."""

    def __init__(self, kind, version, width):
        self.version = version
        self.is_kda = kind == "kda"
        self.corrects = kind != "mamba"
        self.width = width
        self.heads = 1 if self.is_kda else 2
        self.value = self.width // self.heads
        self.row = (3, 1, self.width) if self.is_kda else (3 * self.width,)
        random = np.random.default_rng(0)
        self.taps = random.standard_normal((3, 2, self.width, 1, 4), np.float32)
        self.bias = random.standard_normal((2, 3 * self.width), np.float32)

    def dirty_state(self, random):
        histories = random.standard_normal((2, 6, 3, *self.row), np.float32).astype(jnp.bfloat16)
        states = random.standard_normal((2, 6, self.heads, self.width, self.value), np.float32)
        histories[LAYER, 4] = histories[LAYER, 2, :2] = states[LAYER, 4] = np.nan  # what earlier occupants left
        return histories, states

    def run(self, x, state, sequences):
        """x is [tokens, 4, width]: q, k and v, and then the gates."""
        histories, states = state
        gates = x[:, 3]
        if self.is_kda:
            projections = DeltaProjections((x[:, 0], x[:, 1], x[:, 2]), gates, gates[:, :1])
            weights = DeltaWeights(tuple(map(jnp.asarray, self.taps)), *map(jnp.asarray, self.kda_biases()))
            inputs, histories = delta_inputs(
                projections, weights, histories, LAYER, sequences, floor=-1.0, version=self.version
            )
        else:
            filters = Filters(jnp.concatenate(list(self.taps), axis=1), jnp.asarray(self.bias))
            parts = (Part(self.width, 0.5), Part(self.width, 1.0), Part(self.width))
            qkv = x[:, :3].reshape(len(x), -1)
            (q, k, v), histories = convolve(
                qkv, filters, histories, LAYER, sequences, parts=parts, version=self.version
            )
            gates = jax.nn.sigmoid(gates[:, :, None])
            inputs = DeltaInputs(q, k, v.reshape(-1, 2, self.value), -gates[:, :2], gates[:, 2:4])
        outputs, states = delta_rule(inputs, states, LAYER, sequences, corrects=self.corrects, version=self.version)
        return outputs, (histories, states)

    def kda_biases(self):
        return self.bias[:, : self.width], self.bias[:, :1]

    def run_with_guesses(self, x, state, sequences):
        def blank(*row, dtype=jnp.float32):
            return jnp.full((2, ENTRIES, *row), jnp.nan, dtype)

        joined = join_runs(sequences)
        decay = self.width if self.is_kda else 1
        heads = self.heads
        rule_log = DeltaLog(blank(1, self.width), blank(heads, self.value), blank(heads, decay), blank(heads, 1))
        logged = (Logged(state[0], blank(*self.row, dtype=jnp.bfloat16), joined), Logged(state[1], rule_log, joined))
        outputs, (histories, states) = self.run(x, logged, sequences)
        return outputs, (histories.array, states.array), (histories.log, states.log, find_runs(joined))

    def commit(self, state, pending, kept):
        rows_log, rule_log, runs = pending
        histories = commit_rows(state[0], rows_log, runs, kept, version=self.version)
        return histories, commit_states(state[1], rule_log, runs, kept, corrects=self.corrects, version=self.version)


def decode_plainly(layer, x, state):
    """The outputs, and the state after no step, after one and so on. The first step also has the chunk."""
    run = jax.jit(layer.run)
    outputs = np.zeros((TOKENS, layer.heads, layer.value), np.float32)
    states = [state]
    for depth in range(5):
        running = [(start, decode) for start, decode in zip(STARTS, DECODES, strict=False) if depth < decode[2]]
        tokens = [start + depth for start, _ in running]
        chunks = [CHUNK] if depth == 0 else []
        tokens += range(STARTS[-1], STARTS[-1] + CHUNK[2]) if chunks else []
        decodes = [(request_slot, position + depth, 1) for _, (request_slot, position, _) in running]
        own_outputs, state = run(x[np.resize(tokens, TOKENS)], state, sequences_of(decodes, chunks, ENTRIES, TOKENS))
        outputs[tokens] = own_outputs[: len(tokens)]
        states.append(state)
    return outputs, states


INTERPRETED = [needs_wgmma_interpreter, pytest.mark.matrix("kernels")]


@pytest.mark.parametrize(
    ("version", "kind"),
    [
        (native.AVX2, "kda"),
        (native.AVX2, "mamba"),
        pytest.param("tiles", "gated deltanet", marks=pytest.mark.matrix("kernels")),
        *(pytest.param(XLA, kind, marks=pytest.mark.matrix("kernels")) for kind in ("kda", "gated deltanet", "mamba")),
        *(pytest.param(MOSAIC_INTERPRETED, kind, marks=INTERPRETED) for kind in ("kda", "gated deltanet", "mamba")),
    ],
)
def test_a_commit_leaves_the_bits_of_plain_decoding_for_every_count(version, kind, monkeypatch, no_races):
    if version == native.AVX2 and version not in native.instruction_sets():
        pytest.skip("this processor, or this build, lacks the kernel")
    assert_same = np.testing.assert_array_equal
    if version in ("tiles", MOSAIC_INTERPRETED):  # a GPU's versions promise no bits
        assert_same = partial(np.testing.assert_allclose, atol=2e-6)
    if version == "tiles":
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arguments, cpu, default: default(*arguments))
        version = XLA
    is_interpreted = version == MOSAIC_INTERPRETED  # which is slow, so XLA decodes for it
    width = 128 if is_interpreted else 16
    layer = Layer(kind, version, width)
    random = np.random.default_rng(0)
    x = random.standard_normal((TOKENS, 4, layer.width), np.float32)
    before = layer.dirty_state(random)
    want_outputs, plain_states = decode_plainly(Layer(kind, XLA, width) if is_interpreted else layer, x, before)

    used = {}
    with recording(used):
        sequences = sequences_of(DECODES, [CHUNK], ENTRIES, TOKENS)
        outputs, uncommitted, pending = jax.jit(layer.run_with_guesses)(x, before, sequences)
        commit = jax.jit(layer.commit).lower(uncommitted, pending, np.zeros(ENTRIES, np.int32)).compile()
    assert used == {"delta_rule": {version}}
    assert np.isfinite(outputs).all()
    assert_same(outputs, want_outputs)

    for turn in range(0, 6, 2 if is_interpreted else 1):
        counts = (turn + np.arange(len(DECODES))) % 6  # some exceed their run's length
        kept = np.full(ENTRIES, 3, np.int32)
        kept[STARTS[:-1]] = counts
        steps = {
            slot: min(n, tokens) if tokens > 1 else 1 for (slot, _, tokens), n in zip(DECODES, counts, strict=True)
        }
        steps |= {CHUNK[0]: 1, 3: 0}
        for index, got in enumerate(commit(uncommitted, pending, kept)):
            for slot, count in steps.items():
                assert_same(np.float32(got[LAYER, slot]), np.float32(plain_states[count][index][LAYER, slot]))
    if is_interpreted:
        no_races()


@pytest.mark.parametrize(
    ("decodes", "chunks"),
    [(DECODES, [CHUNK]), ([], []), ([], [CHUNK]), ([(3, 5, ENTRIES)], []), ([(n, n, 2) for n in range(7)], [])],
)
def test_runs_are_joined_and_listed(decodes, chunks):
    joined = jax.jit(join_runs)(sequences_of(decodes, chunks, ENTRIES, TOKENS))
    runs = jax.jit(find_runs)(joined)

    want = sequences_of([], decodes + chunks, ENTRIES, TOKENS)._replace(decode_count=len(decodes))
    jax.tree.map(np.testing.assert_array_equal, joined, want)
    listed = np.stack([runs.request_slots, runs.earlier_tokens, runs.lengths], axis=1).tolist()
    assert [tuple(run) for run in listed if run[2]] == [decode for decode in decodes if decode[2] > 1]


REAL_WIDTHS = {
    "kimi-k3, rule": partial(delta_trial, 5, 12),
    "kimi-k3, rule beside a chunk": partial(delta_trial, 5, 12, chunk=40),
    "kimi-k3, inputs": partial(inputs_trial, 5, 12, chunk=6),
    "qwen3-next, rule": partial(grouped_trial, "gated deltanet", 5, 1, 2, chunk=0),
    "nemotron, rule": partial(grouped_trial, "mamba", 5, 1, 2, chunk=19),
    "nemotron ultra, convolution": partial(convolution_trial, 5, 1, 2048, chunk=6),
}


@pytest.mark.gpu_compile
@pytest.mark.matrix("kernels")
@pytest.mark.parametrize("case", REAL_WIDTHS)
def test_real_widths_compile_without_spills(case, spilled_bytes):
    trial = with_runs(REAL_WIDTHS[case]())
    compile_for_h100(partial(trial.function, version=MOSAIC), *trial.arguments)
    assert spilled_bytes() == [0, 0]  # the step's kernel and the commit's


@needs_wgmma_interpreter
@pytest.mark.matrix("kernels")
@pytest.mark.parametrize(
    "make", [partial(delta_trial, 20, 1, width=64), partial(inputs_trial, 20, 1, chunk=0)], ids=["rule", "inputs"]
)
def test_a_run_longer_than_a_tile_interprets_as_xla_computes(make, no_races):
    trial = with_runs(make(), length=19)
    assert trial.error(MOSAIC_INTERPRETED) <= trial.tolerance
    no_races()
