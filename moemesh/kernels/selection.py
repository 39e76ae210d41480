"""Which version of each operation runs on a device."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from moemesh import checks
from moemesh.errors import InputError
from moemesh.kernels import native

XLA = "xla"
MOSAIC = "mosaic_gpu"
MOSAIC_INTERPRETED = "mosaic_gpu_interpreted"  # the GPU kernel, simulated on CPU with race detection
CHOICES = ("auto", XLA, MOSAIC_INTERPRETED, *native.INPUT_TYPES)


@dataclass(frozen=True)
class Kernels:
    grouped_matmul: str = XLA
    route: str = XLA
    plan: str = XLA
    attention: str = XLA
    # These have only their XLA versions.
    quantized_matmul: str = XLA
    sparse_attention: str = XLA
    delta_rule: str = XLA


def select_kernels(device: Any, dtype: DTypeLike, wanted: str = "auto") -> Kernels:
    """The fastest kernels for a device, or with `wanted` those that one of `CHOICES` names."""
    if checks.choice("kernels", wanted, CHOICES) == XLA:
        return Kernels()
    if wanted == MOSAIC_INTERPRETED:
        return Kernels(route=wanted, plan=wanted)
    usable = native.instruction_sets() if device.platform == "cpu" and dtype == jnp.bfloat16 else ()
    if wanted != "auto":
        if wanted not in usable:
            raise InputError(f"kernels={wanted!r} needs bfloat16, the native library and a CPU that runs it")
        return Kernels(grouped_matmul=wanted, attention=wanted)
    if device.platform == "gpu" and str(getattr(device, "compute_capability", "")).startswith("9."):
        return Kernels(route=MOSAIC, plan=MOSAIC)
    return Kernels(grouped_matmul=usable[0], attention=usable[0]) if usable else Kernels()
