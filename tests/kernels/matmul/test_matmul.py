from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moemesh.kernels import hopper, mosaic, native
from moemesh.kernels.matmul import grouped_matmul
from moemesh.kernels.packed import Encoding, Packed, int8_codes, int8_scales
from moemesh.kernels.selection import MOSAIC, MOSAIC_INTERPRETED
from tests.support import needs_wgmma_interpreter

CASES = {
    "one row": (1, [1], 64, [64]),
    "dense, with padding": (9, [7], 96, [33, 4, 70]),
    "ragged widths": (20, [3, 0, 13, 1], 37, [1, 35]),
    "narrower than a vector": (5, [2, 3], 3, [6]),
    "every tile height": (28, [1, 2, 3, 4, 5, 6, 7], 40, [9]),
    "many passes": (300, [0, 170, 0, 101], 128, [67]),
    "more rows than are widened at once": (1101, [1, 1100], 128, [5, 33]),
    "no rows": (4, [0, 0], 32, [8]),
}
GPU_CASES = {
    "dense, and small enough for a reduction": (9, [7], 128, [64, 128]),
    "dense, split along the depth": (30, [27], 512, [64, 12, 256]),
    "dense, with a tile of padding": (256, [100], 192, [128]),
    "groups of several sizes": (30, [3, 0, 17, 1, 9], 128, [64]),
    "tall tiles": (300, [0, 170, 101], 128, [128]),
    "no rows": (4, [0, 0], 64, [64]),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_numpy(version_and_dtype, case):
    assert_matches_numpy(*version_and_dtype, *CASES[case])


@needs_wgmma_interpreter
@pytest.mark.parametrize("case", GPU_CASES)
def test_matches_numpy_on_the_interpreted_gpu(case):
    assert_matches_numpy(MOSAIC_INTERPRETED, "bfloat16", *GPU_CASES[case])


@pytest.mark.parametrize(
    ("depth", "outs"),
    [(2048, [4096, 512, 512]), (4096, [2048]), (7168, [896, 448]), (7168, [768, 768]), (1536, [2304])],
    ids=["qwen3 qkv", "qwen3 output", "k3 router and bottleneck", "k3 shared expert", "k3 queries"],
)
def test_a_dense_decode_is_one_launch_that_fills_the_gpu(depth, outs, monkeypatch):
    grids = []
    launch = mosaic.launch
    monkeypatch.setattr(mosaic, "launch", lambda *args, **how: grids.append(how["blocks"]) or launch(*args, **how))
    stacks = [jax.ShapeDtypeStruct((3, out, depth), jnp.bfloat16) for out in outs]
    jax.eval_shape(partial(grouped_matmul, version=MOSAIC), np.ones((8, depth), np.float32), stacks, 1, np.int32([1]))
    assert len(grids) == 1 and grids[0] >= hopper.CORES


def assert_matches_numpy(version, dtype, rows, sizes, depth, widths):
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, depth), np.float32)
    x[sum(sizes) :] = np.nan
    stacks = [random.standard_normal((3, len(sizes), width, depth)).astype(dtype) for width in widths]
    for stack in stacks:
        stack[[0, 2]] = stack[1, np.equal(sizes, 0)] = np.nan  # nothing else may be read

    given = [stack[:, 0] for stack in stacks] if len(sizes) == 1 else stacks
    results = jax.jit(partial(grouped_matmul, version=version))(x, given, 1, jnp.array(sizes))

    group = np.repeat(np.arange(len(sizes)), sizes)
    for y, stack in zip(results, stacks, strict=True):
        want = np.einsum("ri,roi->ro", x[: len(group)].astype(dtype).astype(float), stack[1, group].astype(float))
        np.testing.assert_allclose(y, np.pad(want, ((0, rows - len(group)), (0, 0))), atol=3e-5, equal_nan=False)


@pytest.mark.parametrize("code", ["bfloat16", "int8"])
@pytest.mark.parametrize("version", native.instruction_sets())
def test_a_row_has_the_same_bits_alone_as_in_a_batch(version, code):
    """A single row of a large matrix goes to any of several kernels, which take turns until the quickest is known."""
    random = np.random.default_rng(0)
    x = random.standard_normal((7, 1056), np.float32)
    matrix = random.standard_normal((1001, 1056), np.float32)
    stack = matrix.astype("bfloat16")[None]
    if code == "int8":
        encoding = Encoding("int8", (1, 1), 1056, jnp.dtype("bfloat16"))
        stack = Packed(int8_codes(matrix)[None], None, encoding, int8_scales(matrix)[None])
    stack = jax.device_put(stack)
    multiply = jax.jit(lambda x, stack: grouped_matmul(x, [stack], 0, jnp.array([len(x)]), version=version)[0])

    in_batch = np.asarray(multiply(x, stack))
    for turn in range(1200):
        row = turn % len(x)
        assert np.array_equal(np.asarray(multiply(x[row : row + 1], stack))[0], in_batch[row])


def test_copies_no_stack(version_and_dtype):
    version, dtype = version_and_dtype
    stack = jax.ShapeDtypeStruct((8, 16, 256, 256), dtype)
    lowered = jax.jit(partial(grouped_matmul, version=version)).lower(
        jnp.zeros((8, 256)), [stack], 1, jnp.ones(16, int)
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * 256 * 256 * 4


@pytest.mark.parametrize(("layer", "sizes"), [(2, [1, 1]), (-1, [1, 1]), (0, [3, 2]), (0, [-1, 2])])
def test_native_kernel_refuses_to_read_out_of_bounds(layer, sizes):
    if not native.instruction_sets():
        pytest.skip("this processor, or this build, lacks the kernel")
    multiply = jax.jit(partial(grouped_matmul, version=native.instruction_sets()[0]))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"out of range|exceed"):
        np.asarray(multiply(jnp.ones((4, 32)), [jnp.ones((2, 2, 4, 32), "bfloat16")], layer, jnp.array(sizes))[0])
