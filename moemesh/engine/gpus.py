"""The GPUs that moemesh can plan for, and stand-ins for them that exist only for the compiler."""

from dataclasses import dataclass
from typing import Any

from moemesh.engine.runtime import GPU_MEMORY_FRACTION
from moemesh.errors import MoemeshError

GPUS_PER_HOST = 8
XLA_MEMORY_FRACTION = 0.8  # of an absent card, that XLA plans for; on a real one it follows the allocator


@dataclass(frozen=True)
class Gpu:
    """NVIDIA's published figures for the SXM card. Rates are per second."""

    name: str
    memory: int  # the bytes that CUDA offers a program
    bandwidth: float
    flops: float  # in bfloat16, dense


GPUS = {
    "h100": Gpu("NVIDIA H100 80GB HBM3", 84_900_000_000, 3.35e12, 989e12),
    "h200": Gpu("NVIDIA H200", 150_000_000_000, 4.8e12, 989e12),
}

# XLA's GpuTargetConfigProto. The two cards differ only in their memory.
_TARGET = """
platform_name: "CUDA"  device_description_str: "{gpu.name}"
dnn_version_info {{ major: 9 minor: 10 }}  runtime_version {{ major: 12 minor: 9 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: {memory:.0f}  memory_bandwidth: {gpu.bandwidth:.0f}
}}"""


def absent_gpus(count: int, gpu: Gpu = GPUS["h100"]) -> list[Any]:
    """Devices that programs can be compiled for, but not run on. They need no driver."""
    from jax.experimental import topologies

    topology = f"1x{-(-count // GPUS_PER_HOST)}x{min(count, GPUS_PER_HOST)}"  # partitions, hosts, GPUs
    target = _TARGET.format(gpu=gpu, memory=gpu.memory * GPU_MEMORY_FRACTION / XLA_MEMORY_FRACTION)
    try:
        found = topologies.get_topology_desc(platform="cuda", target_config=target, topology=topology)
    except (RuntimeError, NotImplementedError) as error:
        raise MoemeshError(
            f"compiling for GPUs needs JAX's CUDA plugin: install moemesh with the extra [gpu-compile] ({error})"
        ) from error
    return found.devices[:count]
