"""Finds and registers the x86 kernels, which the package's build compiles into this folder."""

import ctypes
import functools
import logging
from pathlib import Path

import jax

LIBRARY = Path(__file__).with_name("libmoemesh_cpu.so")
GROUPED_MATMUL = "moemesh_grouped_matmul"
INPUT_ALIGNMENT = 32  # kInputAlignment in matmul.h
# Each instruction set, best first, with the type in which it takes activations.
INPUT_TYPES = {"native_avx512_bf16": "bfloat16", "native_avx2": "float32"}

logger = logging.getLogger(__name__)


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """The versions that run here, best first. The first call loads the library and starts JAX."""
    # Once the backend runs, a jaxlib that refuses the library says so here and not while it starts.
    jax.devices("cpu")
    try:
        library = ctypes.CDLL(str(LIBRARY))
        handler = jax.ffi.pycapsule(getattr(library, GROUPED_MATMUL))
        jax.ffi.register_ffi_target(GROUPED_MATMUL, handler, platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        logger.warning(
            "The native CPU kernels are unavailable, so matmuls run on XLA, more slowly. On x86-64, "
            "reinstall moemesh with a C++ compiler present. (%s)",
            error,
        )
        return ()
    return tuple(name for name in INPUT_TYPES if getattr(library, name.replace("native", "moemesh_has"))())
