import jax
import numpy as np
import psutil
import pytest

from moemesh.kernels import native
from moemesh.kernels.zeros import zeros


@pytest.mark.parametrize("size", [0, 5, 2**20 + 3, 3 * 2**20 + 7])  # the last spans whole huge pages
def test_memory_that_held_other_values_is_cleared(version_and_dtype, size):
    version, dtype = version_and_dtype
    overwrite = jax.jit(lambda old: zeros((size,), dtype, version=version), donate_argnums=0, keep_unused=True)
    old = jax.numpy.ones(size, dtype)
    place = old.unsafe_buffer_pointer()
    new = overwrite(old)
    assert new.unsafe_buffer_pointer() == place or not size
    np.testing.assert_array_equal(new, np.zeros(size, dtype), strict=True)


def test_native_zeros_take_no_memory():
    if not native.instruction_sets():
        pytest.skip("this processor, or this build, lacks the kernels")
    make = jax.jit(lambda: zeros((2**30,), np.uint8, version=native.instruction_sets()[0])).lower().compile()
    before = psutil.Process().memory_info().rss
    array = make().block_until_ready()
    assert psutil.Process().memory_info().rss - before < array.nbytes / 10
