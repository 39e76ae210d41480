"""H100s that exist only for the compiler, so that GPU programs can be checked on a machine with no GPU."""

from typing import Any

from jax.experimental import topologies

GPUS_PER_HOST = 8
# The published figures of the H100 SXM, as XLA's GpuTargetConfigProto.
TARGET = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }  runtime_version { major: 12 minor: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: 84900000000  memory_bandwidth: 3350000000000
}"""


def absent_h100s(count: int) -> list[Any]:
    """Needs JAX's CUDA plugin and `ptxas`, but no driver."""
    topology = f"1x{-(-count // GPUS_PER_HOST)}x{min(count, GPUS_PER_HOST)}"  # partitions, hosts, GPUs
    return topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology=topology).devices[:count]
