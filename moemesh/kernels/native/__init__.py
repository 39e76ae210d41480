"""Finds and registers the x86 kernels, which the package's build compiles into this folder."""

import ctypes
import functools
import logging
from pathlib import Path

import jax

LIBRARY = Path(__file__).with_name("libmoemesh_cpu.so")
GROUPED_MATMUL = "moemesh_grouped_matmul"
PAGED_ATTENTION = "moemesh_paged_attention"
ZEROS = "moemesh_zeros"
AVX512 = "native_avx512_bf16"
AVX2 = "native_avx2"
INPUT_ALIGNMENT = 32  # kInputAlignment in matmul.h
CODES = ("bfloat16", "fp8", "mxfp4", "int4", "int8")  # Code in matmul.h
# Each instruction set, best first, with the type in which its matmul takes activations.
INPUT_TYPES = {AVX512: "bfloat16", AVX2: "float32"}

logger = logging.getLogger(__name__)


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """The versions that run here, best first. The first call loads the library and starts JAX."""
    # Once the backend runs, a jaxlib that refuses the library says so here and not while it starts.
    jax.devices("cpu")
    try:
        library = ctypes.CDLL(str(LIBRARY))
        for name in (GROUPED_MATMUL, PAGED_ATTENTION, ZEROS):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        logger.warning(
            "The native CPU kernels are unavailable, so everything runs on XLA, more slowly. On x86-64, "
            "reinstall moemesh with a C++ compiler present. (%s)",
            error,
        )
        return ()
    return tuple(name for name in INPUT_TYPES if getattr(library, name.replace("native", "moemesh_has"))())
