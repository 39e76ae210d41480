import pytest

from moemesh.kernels import native

VERSIONS = [("xla", "float32"), ("xla", "bfloat16"), *((name, "bfloat16") for name in native.VERSIONS)]


@pytest.fixture(params=VERSIONS, ids="-".join)
def version_and_dtype(request):
    if request.param[0] not in ("xla", *native.instruction_sets()):
        pytest.skip("this processor, or this build, lacks the kernel")
    return request.param
