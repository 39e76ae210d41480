"""A layer in Kimi-K3's widths, compiled for 4 hosts of 8 H100s: what travels, and what runs meanwhile."""

import functools
import math
import re
from typing import NamedTuple

import jax.numpy as jnp
import pytest
from jax import lax

from moemesh.engine.runtime.gpus import absent_gpus
from moemesh.engine.step.programs import Programs
from moemesh.kernels.selection import select_kernels
from moemesh.model.batch import Batch, LayerContext
from moemesh.model.cache import Capacity
from moemesh.model.config import Config
from moemesh.model.families import build_model
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape
from tests.support import without_dead_computations

pytestmark = [pytest.mark.gpu_compile, pytest.mark.slow]

DECODE, PREFILL = 16, 2048  # tokens in each data row
HIDDEN = 7168
HEADS = 96
HEAD_WIDTH = 128
LATENT = 3584
MESH = MeshShape(32, tp=8, hosts=4)
CONFIG = {
    "model_type": "deepseek_v3",
    "vocab_size": 1024,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "v_head_dim": HEAD_WIDTH,
    "qk_nope_head_dim": HEAD_WIDTH,
    "qk_rope_head_dim": 64,
    "kv_lora_rank": 512,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "n_routed_experts": 896,
    "num_experts_per_tok": 16,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 2,
    "intermediate_size": 33792,
    "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": LATENT,
    "latent_moe_use_norm": True,
}


class Collective(NamedTuple):
    kind: str
    dtype: str
    bytes: int  # of its result
    group: list[int]  # of device 0


@functools.cache
def compiled_layers(tokens):
    """The scheduled HLO of a loop over the mixer's output projection and the MoE layer."""
    devices = absent_gpus(MESH.devices)
    model = build_model(Config(CONFIG), Target(jnp.bfloat16, MESH, select_kernels(devices[0], jnp.bfloat16)))
    programs = Programs(model, MESH.build(devices), Capacity(64, 16, 16, 512), model.vocab_size)

    def run(weights, x, size):
        model = programs.model(weights)

        def run_layer(layer, x):
            context = LayerContext(Batch(size[0], None, None, None, None), layer)
            x += model.mixers[0].o_proj(x[:, : HEADS * HEAD_WIDTH // MESH.tp], context)
            return x + model.moe(x, context).hidden

        return lax.fori_loop(0, 2, run_layer, x[0])[None]

    arguments = programs.weights, programs.rows_of((tokens, HIDDEN), jnp.float32), programs.rows_of(())
    return programs.compile(programs.lower(run, arguments, programs.by_row)).as_text()


def collectives(text):
    found = []
    pattern = r"= \(*(\w+)\[([\d,]*)\].* (all-(?:reduce|gather|to-all))(?:-start)?\(.*replica_groups=.*?\{+(.*?)\}"
    for dtype, dims, kind, group in re.findall(pattern, without_dead_computations(text)):
        size = math.prod(map(int, dims.split(","))) * int(re.sub(r"\D", "", dtype)) // 8
        devices = range(MESH.tp) if group == "'tensor'" else map(int, group.split(","))
        found.append(Collective(kind, dtype, size, list(devices)))
    return found


@pytest.mark.parametrize("tokens", [DECODE, PREFILL])
def test_a_layer_has_eight_collectives_and_all_carry_16_bits(tokens):
    found = collectives(compiled_layers(tokens))
    assert sorted(one.kind for one in found) == 2 * ["all-gather"] + 2 * ["all-reduce"] + 4 * ["all-to-all"]
    assert {one.dtype for one in found} <= {"bf16", "u16"}


def test_a_device_sends_under_15_mb_to_other_hosts_in_a_prefill_layer():
    crossing = [one for one in collectives(compiled_layers(PREFILL)) if max(one.group) >= 8]
    assert [(one.kind, one.group) for one in crossing] == 2 * [("all-to-all", [0, 8, 16, 24])]
    hidden_states = 2 * 3 * (PREFILL // MESH.tp) * LATENT * 2  # each way, to three hosts, in bfloat16
    assert hidden_states < sum(one.bytes * 3 // 4 for one in crossing) < 15e6


@pytest.mark.parametrize("tokens", [DECODE, PREFILL])
def test_the_shared_expert_runs_while_tokens_cross_the_network(tokens):
    lines = compiled_layers(tokens).splitlines()  # in the order of their launches
    start, done = (
        next(number for number, line in enumerate(lines) if re.search(rf"%all-to-all-{end}\S* = .*/dispatch/", line))
        for end in ("start", "done")
    )
    matmuls = [number for number, line in enumerate(lines) if "/shared_expert/" in line and "mosaic_gpu" in line]
    assert matmuls and all(start < number < done for number in matmuls)
