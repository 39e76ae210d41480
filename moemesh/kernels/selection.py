"""Which version of each operation runs on a device."""

from dataclasses import dataclass, fields, replace
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from moemesh import checks
from moemesh.errors import InputError
from moemesh.kernels import native

XLA = "xla"
DIFFERENTIABLE = "differentiable"  # XLA, for a batch of one whole sequence, in loops whose lengths are fixed
MOSAIC = "mosaic_gpu"
MOSAIC_INTERPRETED = "mosaic_gpu_interpreted"  # the GPU kernel, simulated on CPU with race detection
MOSAIC_VERSIONS = (MOSAIC, MOSAIC_INTERPRETED)
CHOICES = ("auto", XLA, MOSAIC_INTERPRETED, *native.INPUT_TYPES)


@dataclass(frozen=True)
class Kernels:
    grouped_matmul: str = XLA
    route: str = XLA
    plan: str = XLA
    attention: str = XLA
    quantized_matmul: str = XLA
    delta_rule: str = XLA
    sparse_attention: str = XLA
    residual: str = XLA
    sampler: str = XLA
    static_loops: bool = False  # a GPU would wait for its host to test each condition that depends on data

    @property
    def versions(self) -> dict[str, str]:
        """By operation."""
        return {name: getattr(self, name) for name in OPERATIONS}

    @classmethod
    def mosaic(cls, version: str) -> "Kernels":
        return cls(**dict.fromkeys(OPERATIONS, version), static_loops=True)


OPERATIONS = tuple(field.name for field in fields(Kernels) if field.type is str)


def select_kernels(device: Any, dtype: DTypeLike, wanted: str = "auto") -> Kernels:
    """The fastest kernels for a device, or with `wanted` those that one of `CHOICES` names."""
    is_gpu = device.platform == "gpu"
    if checks.choice("kernels", wanted, CHOICES) == XLA:
        return Kernels(static_loops=is_gpu)
    dtype = jnp.dtype(dtype)
    is_hopper = is_gpu and str(getattr(device, "compute_capability", "")).startswith("9.")
    if wanted == MOSAIC_INTERPRETED or (wanted == "auto" and is_hopper):
        kernels = Kernels.mosaic(MOSAIC if wanted == "auto" else wanted)
        in_float32 = replace(kernels, grouped_matmul=XLA, quantized_matmul=XLA, attention=XLA, sparse_attention=XLA)
        return kernels if dtype == jnp.bfloat16 else in_float32
    usable = native.instruction_sets() if device.platform == "cpu" and dtype == jnp.bfloat16 else ()
    if wanted != "auto" and wanted not in usable:
        raise InputError(f"kernels={wanted!r} needs bfloat16, the native library and a CPU that runs it")
    version = wanted if wanted != "auto" else next(iter(usable), XLA)
    return Kernels(grouped_matmul=version, quantized_matmul=version, attention=version, static_loops=is_gpu)
