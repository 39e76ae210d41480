"""Finds and registers the x86 kernels, which the package's build compiles into this folder."""

import ctypes
import functools
import logging
from pathlib import Path
from typing import Final, Literal

import jax

type InstructionSet = Literal["native_avx512_bf16", "native_avx512", "native_avx2"]

LIBRARY = Path(__file__).with_name("libmoemesh_cpu.so")
GROUPED_MATMUL = "moemesh_grouped_matmul"
SUM_OF_PRODUCTS = "moemesh_sum_of_products"
OUTER_PRODUCTS = "moemesh_outer_products"
PAGED_ATTENTION = "moemesh_paged_attention"
CONVOLUTION = "moemesh_convolution"
DELTA_RULE = "moemesh_delta_rule"
ZEROS = "moemesh_zeros"
AVX512_BF16: Final = "native_avx512_bf16"
AVX512: Final = "native_avx512"  # F, BW, DQ and VL
AVX2: Final = "native_avx2"
VERSIONS: tuple[InstructionSet, ...] = (AVX512_BF16, AVX512, AVX2)  # best first: InstructionSet in processor.h
INPUT_ALIGNMENT = 32  # kInputAlignment in matmul.h
CODES = ("bfloat16", "fp8", "mxfp4", "nvfp4", "int4", "int8")  # Code in matmul.h

logger = logging.getLogger(__name__)


@functools.cache
def instruction_sets() -> tuple[InstructionSet, ...]:
    """The versions that run here, best first. The first call loads the library and starts JAX."""
    # Once the backend runs, a jaxlib that refuses the library says so here and not while it starts.
    jax.devices("cpu")
    try:
        library = ctypes.CDLL(str(LIBRARY))
        for name in (GROUPED_MATMUL, SUM_OF_PRODUCTS, OUTER_PRODUCTS, PAGED_ATTENTION, CONVOLUTION, DELTA_RULE, ZEROS):
            handler = jax.ffi.pycapsule(getattr(library, name))
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
        best = library.moemesh_best_instruction_set()
    except (OSError, AttributeError, RuntimeError) as error:
        logger.warning(
            "The native CPU kernels are unavailable, so everything runs on XLA, more slowly. On x86-64, "
            "reinstall moemesh with a C++ compiler present. (%s)",
            error,
        )
        return ()
    return VERSIONS[best:]


def float_lanes() -> int:
    """The floats in this processor's widest vector, if there are `instruction_sets`. Training's matmuls use those."""
    return 16 if AVX512 in instruction_sets() else 8
