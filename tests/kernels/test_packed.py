from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from moemesh.kernels.matmul import gpu as matmul_gpu
from moemesh.kernels.matmul import grouped_matmul, x86, xla
from moemesh.kernels.packed import STORAGE, Encoding, Packed, int8_codes, int8_scales
from moemesh.kernels.selection import MOSAIC_INTERPRETED
from tests.support import needs_wgmma_interpreter

BLOCKS = {"fp8": (16, 32), "mxfp4": (1, 32), "int4": (1, 32), "int8": (1, 8192)}


def random_packed(code, groups, out, depth, dtype, block=None):
    """A packed stack of two layers in which every code occurs, and its values by way of ml_dtypes."""
    random = np.random.default_rng(0)
    height, width = block or BLOCKS[code]
    grid = 2, groups, -(-out // height), -(-depth // width)
    stored = scales = random.uniform(0.5, 2, grid).astype(np.float32) / 256
    if code == "fp8":
        codes = random.choice([*range(0x7F), *range(0x80, 0xFF)], (2, groups, out, depth)).astype(np.uint8)
        values = codes.view(ml_dtypes.float8_e4m3fn)
    elif code == "int8":
        values = random.integers(-127, 128, (2, groups, out, depth), dtype=np.int8)
        codes = values.view(np.uint8)
        stored = (scales := np.float32(2) ** random.integers(-12, -8, grid).astype(np.float32))
    else:
        nibbles = random.integers(16, size=(2, groups, out, depth), dtype=np.uint8)
        codes = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(STORAGE[code][0])
        values = nibbles - 8.0 if code == "int4" else nibbles.view(ml_dtypes.float4_e2m1fn)
    if code == "mxfp4":
        stored = random.integers(120, 126, grid, dtype=np.uint8)
        scales = stored.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    decoded = values.astype(np.float32) * scales.repeat(height, 2).repeat(width, 3)[..., :out, :depth]
    return Packed(codes, stored, Encoding(code, (height, width), depth, jnp.dtype(dtype))), decoded.astype(dtype)


@pytest.mark.parametrize("sizes", [[9], [3, 0, 6]], ids=["dense", "grouped"])
@pytest.mark.parametrize("code", BLOCKS)
def test_matches_numpy_beside_a_plain_stack(version_and_dtype, code, sizes, monkeypatch):
    monkeypatch.setattr(xla, "DECODED_AT_ONCE", 16 * 72)  # two whole tiles and a part
    assert_matches_numpy(version_and_dtype[0], sizes, *random_packed(code, len(sizes), 37, 72, version_and_dtype[1]))


@pytest.mark.parametrize("sizes", [[9], [3, 0, 6], [1] * 9], ids=["dense", "grouped", "one each"])
@pytest.mark.parametrize("code", BLOCKS)
def test_matches_numpy_at_a_depth_that_the_native_kernel_takes(version_and_dtype, code, sizes):
    packed, decoded = random_packed(
        code, len(sizes), 37, 160, version_and_dtype[1], (16, 64) if code == "fp8" else None
    )
    assert x86.supports(packed) == (version_and_dtype[1] == "bfloat16")
    assert_matches_numpy(version_and_dtype[0], sizes, packed, decoded)


@needs_wgmma_interpreter
@pytest.mark.parametrize("code", BLOCKS)
def test_matches_numpy_on_the_interpreted_gpu(code):
    packed, decoded = random_packed(code, 3, 64, 512, "bfloat16", (128, 128) if code == "fp8" else None)
    assert matmul_gpu.supports(packed)
    assert_matches_numpy(MOSAIC_INTERPRETED, [3, 0, 6], packed, decoded)


def assert_matches_numpy(version, sizes, packed, decoded):
    x = np.random.default_rng(1).standard_normal((9, decoded.shape[-1]), np.float32)
    dtype = decoded.dtype

    results = jax.jit(partial(grouped_matmul, version=version))(x, [packed, -decoded], 1, jnp.array(sizes))

    matrices = decoded[1, np.repeat(np.arange(len(sizes)), sizes)].astype(float)
    want = np.einsum("ri,roi->ro", x.astype(dtype).astype(float), matrices)
    np.testing.assert_allclose(results, [want, -want], atol=3e-5)


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("code", BLOCKS)
def test_not_even_one_matrix_is_decoded_whole(code, groups):
    height, width = BLOCKS[code]
    storage, per_element = STORAGE[code]
    size = 8192
    codes = jax.ShapeDtypeStruct((4, groups, size, size // per_element), storage)
    scales = jax.ShapeDtypeStruct((4, groups, size // height, size // width), "uint8" if code == "mxfp4" else "float32")
    stack = Packed(codes, scales, Encoding(code, (height, width), size, jnp.dtype("bfloat16")))
    lowered = jax.jit(grouped_matmul).lower(jnp.zeros((8, size)), [stack], 1, jnp.ones(groups, int))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < size * size


@pytest.mark.parametrize("function", [int8_scales, int8_codes])
def test_int8_is_rounded_alike_on_the_host_and_on_a_device(function):
    matrix = np.random.default_rng(0).normal(size=(2000, 64)).astype(jnp.bfloat16)  # few digits make many ties
    matrix[0] = 0
    optimised = jax.jit(function, compiler_options={"xla_backend_optimization_level": 3})  # as outside the tests
    np.testing.assert_array_equal(optimised(matrix), function(matrix))
