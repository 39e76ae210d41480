"""The fast versions at the heads of published models, as one device has them."""

from functools import partial

import pytest

from moemesh.kernels import native
from moemesh.kernels.attention import EntryLayout
from moemesh.kernels.selection import MOSAIC, MOSAIC_INTERPRETED
from moemesh.kernels.trials.attention import attention_trial
from moemesh.kernels.trials.trial import TOLERANCE
from tests.kernels.test_gpu_programs import compile_for_h100
from tests.support import needs_wgmma_interpreter

HEADS = {  # KV heads, query heads for each, key width, value width, window, and whether there are sinks
    "gpt-oss window": (8, 8, 64, 64, 128, True),
    "gpt-oss full, tp=16": (1, 4, 64, 64, None, True),
    "mimo window, tp=4": (2, 8, 192, 128, 129, True),
    "mimo full, tp=4": (1, 16, 192, 128, None, False),
    "gemma window, tp=4": (2, 2, 256, 256, 1024, False),
    "gemma window, tp=16": (1, 1, 256, 256, 1024, False),
    "gemma full": (2, 8, 512, 512, None, False),
    "gemma full, tp=8": (1, 2, 512, 512, None, False),
    "qwen3-next": (2, 8, 256, 256, None, False),
    "nemotron": (2, 16, 128, 128, None, False),
}
MOST_DEMANDING = ("gemma window, tp=4", "gemma full")  # of registers, and of shared memory

in_both_types = pytest.mark.parametrize("is_fp8", [False, True], ids=["bfloat16", "fp8"])


def make_trial(case, context=300, is_fp8=False):
    kv_heads, heads, key_width, value_width, window, has_sinks = HEADS[case]
    lengths = [(1, context), (1, 3), (11, 140)]
    layout = EntryLayout(key_width, value_width)
    return attention_trial(case, lengths, kv_heads, heads, key_width, layout, window, has_sinks, is_fp8)


@pytest.mark.parametrize("version_and_dtype", [(name, "bfloat16") for name in native.VERSIONS], indirect=True)
@pytest.mark.matrix("kernels")
@pytest.mark.parametrize("case", HEADS)
@in_both_types
def test_natively_as_xla_computes(case, is_fp8, version_and_dtype):
    assert make_trial(case, context=1200, is_fp8=is_fp8).error(version_and_dtype[0]) <= TOLERANCE


@needs_wgmma_interpreter
@pytest.mark.matrix("kernels")
@pytest.mark.parametrize("case", HEADS)
@in_both_types
def test_interpreted_as_xla_computes(case, is_fp8, no_races):
    trial = make_trial(case, context=1100 if "gemma window" in case else 300, is_fp8=is_fp8)
    assert 0 < trial.error(MOSAIC_INTERPRETED) <= trial.tolerance  # XLA in its place would differ by nothing
    no_races()


@pytest.mark.gpu_compile
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=pytest.mark.slow if case in MOST_DEMANDING else pytest.mark.matrix("kernels"))
        for case in HEADS
    ],
)
@in_both_types
def test_both_kernels_compile_without_spills(case, is_fp8, spilled_bytes):
    trial = make_trial(case, context=1200, is_fp8=is_fp8)
    compile_for_h100(partial(trial.function, version=MOSAIC), *trial.arguments)
    assert spilled_bytes() and not any(spilled_bytes())
