"""What runs add to a step on GPUs."""

import jax.numpy as jnp
import pytest

from moemesh.engine.planning.step_counts import count_program
from moemesh.engine.planning.xla_dump import compile_and_dump
from moemesh.engine.runtime.gpus import absent_gpus
from moemesh.engine.step.inputs import Bucket
from moemesh.engine.step.programs import Programs
from moemesh.engine.step.run_programs import RunPrograms
from moemesh.kernels.selection import select_kernels
from moemesh.model.cache import Capacity
from moemesh.model.config import Config
from moemesh.model.families import build_model
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape
from tests.kernels.test_gpu_programs import WIDE_MODEL


@pytest.mark.gpu_compile
def test_resolving_and_accepting_take_a_few_launches_and_never_wait_for_the_host():
    devices = absent_gpus(8)
    shape = MeshShape(8, tp=2)
    model = build_model(Config(WIDE_MODEL), Target(jnp.bfloat16, shape, select_kernels(devices[0], jnp.bfloat16)))
    programs = Programs(model, shape.build(devices), Capacity(16384, 16, 256, 131072), model.vocab_size)
    run_programs = RunPrograms(programs, most_guesses=3)

    for lower, most in (run_programs.lower_resolve, 3), (run_programs.lower_accept, 8):
        compiled, dump = compile_and_dump(lower(Bucket(256, 256)))
        counts = count_program(dump, 8)
        assert (counts.host_syncs, counts.collectives, counts.loops_of_unknown_length) == (0, 0, 0)
        assert 0 < counts.launches <= most
        assert compiled.memory_analysis().temp_size_in_bytes < 2**20  # the page table has 8 MB, and is not copied
