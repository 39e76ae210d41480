"""The start-up trials of a cache of E4M3, which cover GQA, MLA, windows, wide heads and sparse attention."""

from functools import partial

import pytest

from moemesh.kernels import native
from moemesh.kernels.selection import MOSAIC, MOSAIC_INTERPRETED, XLA
from moemesh.kernels.trials import attention, sparse_attention
from moemesh.kernels.trials.trial import TOLERANCE, difference
from moemesh.kernels.usage import recording
from tests.kernels.test_gpu_programs import compile_for_h100
from tests.support import needs_wgmma_interpreter

CASES = ["GQA mixed", "MLA mixed", "window and sinks mixed", "wide mixed", "pools", "tokens"]


def find_trial(case):
    trials = (trial for module in (attention, sparse_attention) for trial in module.trials(1))
    return next(trial for trial in trials if (trial.operation, trial.case) == ("fp8_attention", case))


def error_of(trial, version):
    with recording(usage := {}):
        got = trial.run(version)
    assert usage["fp8_attention"] == {version}
    return difference(got, trial.run(XLA))


@pytest.mark.parametrize("case", [pytest.param("MLA mixed", marks=pytest.mark.matrix("kernels")), "pools"])
def test_natively_as_xla_computes(case):
    if not native.instruction_sets():
        pytest.skip("this processor, or this build, lacks the kernel")
    assert error_of(find_trial(case), native.instruction_sets()[0]) <= TOLERANCE


@needs_wgmma_interpreter
@pytest.mark.matrix("kernels")
@pytest.mark.parametrize("case", CASES)
def test_interpreted_as_xla_computes(case, no_races):
    trial = find_trial(case)
    assert error_of(trial, MOSAIC_INTERPRETED) <= trial.tolerance
    no_races()


@pytest.mark.gpu_compile
@pytest.mark.matrix("kernels")
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_compile_with_almost_no_spills(case, spilled_bytes):
    trial = find_trial(case)
    with recording(usage := {}):
        compile_for_h100(partial(trial.function, version=MOSAIC), *trial.arguments)
    assert usage["fp8_attention"] == {MOSAIC}
    assert max(spilled_bytes()) <= (64 if case == "tokens" else 0)  # as in bfloat16
