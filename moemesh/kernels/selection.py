"""Which version of each operation runs on a device."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Final, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moemesh import checks
from moemesh.errors import InputError
from moemesh.kernels import native

type KernelVersion = Literal["xla", "differentiable", "mosaic_gpu", "mosaic_gpu_interpreted"] | native.InstructionSet

XLA: Final = "xla"
DIFFERENTIABLE: Final = "differentiable"  # XLA, for a batch of one whole sequence, in loops whose lengths are fixed
MOSAIC: Final = "mosaic_gpu"
MOSAIC_INTERPRETED: Final = "mosaic_gpu_interpreted"  # the GPU kernel, simulated on CPU with race detection
MOSAIC_VERSIONS: Final = (MOSAIC, MOSAIC_INTERPRETED)
CHOICES = ("auto", XLA, MOSAIC_INTERPRETED, *native.VERSIONS)  # for the `kernels` argument of `load`


@dataclass(frozen=True)
class Kernels:
    """The version chosen for each operation. An operation still runs on XLA where that version refuses a shape."""

    grouped_matmul: KernelVersion = XLA
    route: KernelVersion = XLA
    plan: KernelVersion = XLA  # of the exchange, with its unpacking and its sum
    attention: KernelVersion = XLA
    quantized_matmul: KernelVersion = XLA
    delta_rule: KernelVersion = XLA
    sparse_attention: KernelVersion = XLA
    fp8_attention: KernelVersion = XLA  # paged or sparse, over a cache of E4M3
    residual: KernelVersion = XLA
    sampler: KernelVersion = XLA
    static_loops: bool = False  # a GPU would wait for its host to test each condition that depends on data

    @property
    def versions(self) -> dict[str, str]:
        """The version of each operation, by the operation's name."""
        return {name: value for name, value in asdict(self).items() if name in OPERATIONS}

    @classmethod
    def mosaic(cls, version: KernelVersion) -> "Kernels":
        """Every operation as a Mosaic GPU kernel, compiled or interpreted."""
        return cls(**dict.fromkeys(OPERATIONS, version), static_loops=True)


OPERATIONS = tuple(field.name for field in fields(Kernels) if field.type is KernelVersion)


def select_kernels(device: jax.Device, dtype: DTypeLike, wanted: str = "auto") -> Kernels:
    """The fastest kernels for a device, or with `wanted` those that one of `CHOICES` names."""
    checks.choice("kernels", wanted, CHOICES)
    is_gpu = device.platform == "gpu"
    if wanted == XLA:
        return Kernels(static_loops=is_gpu)

    is_bfloat16 = jnp.dtype(dtype) == jnp.bfloat16
    if wanted == MOSAIC_INTERPRETED:
        return _mosaic_kernels(MOSAIC_INTERPRETED, is_bfloat16)
    if wanted == "auto" and is_gpu and _is_hopper(device):
        return _mosaic_kernels(MOSAIC, is_bfloat16)

    usable = native.instruction_sets() if device.platform == "cpu" and is_bfloat16 else ()
    for version in usable:  # the best comes first
        if wanted in ("auto", version):
            return Kernels(
                grouped_matmul=version,
                quantized_matmul=version,
                attention=version,
                sparse_attention=version,
                fp8_attention=version,
                delta_rule=version,
            )
    if wanted != "auto":
        raise InputError(f"kernels={wanted!r} needs bfloat16, the native library and a CPU that runs it")
    return Kernels(static_loops=is_gpu)


def _is_hopper(gpu: jax.Device) -> bool:
    capability = str(getattr(gpu, "compute_capability", ""))
    return capability.startswith("9.")


def _mosaic_kernels(version: KernelVersion, is_bfloat16: bool) -> Kernels:
    """The kernels that use tensor cores take only bfloat16."""
    kernels = Kernels.mosaic(version)
    if is_bfloat16:
        return kernels
    return replace(
        kernels, grouped_matmul=XLA, quantized_matmul=XLA, attention=XLA, sparse_attention=XLA, fp8_attention=XLA
    )
