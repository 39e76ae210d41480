"""The stages that decide what goes where: the mesh of devices, the experts' first placement, and the memory."""

import logging
from dataclasses import dataclass, replace

import jax
from jax.sharding import Mesh

from moemesh.defaults import PADDED
from moemesh.engine.arguments import EngineArgs, HostCacheSize
from moemesh.engine.hosts.cluster import Cluster
from moemesh.engine.hosts.job import Hosts
from moemesh.engine.planning.expert_placement import PlacementPlanner
from moemesh.engine.planning.host_cache_size import host_cache_tokens
from moemesh.engine.planning.memory_budget import note_on_fraction
from moemesh.engine.planning.sizing import Limits, Sizes, cache_bytes, choose_sizes, weight_bytes
from moemesh.engine.runtime.compile_cache import enable_compilation_cache
from moemesh.engine.runtime.devices import find_devices
from moemesh.engine.runtime.memory import free_host_memory, free_memory, total_memory
from moemesh.errors import InputError
from moemesh.model.decoder import Decoder
from moemesh.model.drafter import Drafter
from moemesh.phases import phase
from moemesh.sharding.load_record import read_record
from moemesh.sharding.mesh import MeshShape
from moemesh.sharding.placement import Placement, check_placement, checkpoint_order
from moemesh.sharding.wire import has_ragged_collective
from moemesh.type_aliases import JsonObject

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Devices:
    """The devices of all processes."""

    mesh: Mesh
    shape: MeshShape

    @property
    def first_local(self) -> jax.Device:
        """The device that stands for all of this process's, which are of one kind."""
        return self.mesh.local_devices[0]


@phase("starting the devices")
def start_devices(args: EngineArgs) -> Devices:
    """Joins any other processes, starts JAX with its compilation cache, and makes the mesh."""
    processes = Hosts(args.coordinator, args.num_processes, args.process_id, args.detect_cluster).join()
    devices = find_devices(args.devices, processes, args.memory_fraction)
    hosts = len({device.process_index for device in devices})
    shape = MeshShape(len(devices), args.tp, hosts=hosts)
    if args.exchange != PADDED and not has_ragged_collective(devices[0]):
        raise InputError(f"exchange={args.exchange!r} needs GPUs; on {devices[0].platform} use {PADDED!r}")

    enable_compilation_cache()
    return Devices(shape.build(devices), shape)


def first_placement(given: Placement | JsonObject | None, decoder: Decoder, devices: Devices) -> Placement:
    """The placement that the user gave, or one planned from their load record, or else the checkpoint's order."""
    layers, experts = decoder.moe_shape
    redundant_experts = decoder.target.redundant_experts
    if given is None:
        placement = checkpoint_order(layers, experts, devices.shape.devices, redundant_experts)
    elif isinstance(given, Placement):
        placement = given
    else:
        expert_load = read_record(given, decoder.moe_layers, decoder.depth, experts)
        planner = PlacementPlanner.of(decoder, devices.mesh)
        placement = planner.plan(expert_load, redundant_experts)

    check_placement(placement, layers, experts, devices.shape.devices)
    return placement


@dataclass(frozen=True)
class FreeMemory:
    """What the fullest GPU of the job has free, or with CPU devices the fullest host."""

    free_bytes: int
    on_cpu: bool
    allowed_bytes: int | None  # by `memory_fraction`, for the weights and the cache

    def choose_sizes(
        self, decoder: Decoder, args: EngineArgs, adapters_rank: int, drafter: Drafter | None = None
    ) -> Sizes:
        """Sizes the cache and the steps. Raises `CapacityError` if the model does not fit."""
        limits = Limits(
            max_context=args.max_context,
            cache_tokens=args.cache_tokens,
            max_batch_tokens=args.max_batch_tokens,
            max_sequences=args.max_sequences,
            lora_rank=args.lora_rank,
            least_lora_rank=adapters_rank,
            memory_bytes=self.allowed_bytes,
            draft_tokens=args.most_draft_tokens,
        )
        host_tokens = args.host_cache_tokens
        if isinstance(host_tokens, HostCacheSize):
            without = choose_sizes(decoder, limits, self.free_bytes, on_cpu=self.on_cpu, drafter=drafter)
            host_tokens = host_cache_tokens(host_tokens, decoder, drafter, without)
        limits = replace(limits, host_cache_tokens=host_tokens)
        sizes = choose_sizes(decoder, limits, self.free_bytes, on_cpu=self.on_cpu, drafter=drafter)
        if sizes.host_cache is not None:
            sizes.host_cache.check_fits(self._left_on_host(decoder, drafter, sizes))
        return sizes

    def _left_on_host(self, decoder: Decoder, drafter: Drafter | None, sizes: Sizes) -> int:
        if not self.on_cpu:
            return free_host_memory()
        weights = sum(weight_bytes(model, on_cpu=True) for model in (decoder, drafter) if model is not None)
        return self.free_bytes - weights - decoder.target.mesh.devices * cache_bytes(decoder, sizes.capacity, drafter)


def measure_memory(devices: Devices, cluster: Cluster, memory_fraction: float | None) -> FreeMemory:
    """Every process gets the same answer, so that all of them choose the same sizes."""
    local_devices = devices.mesh.local_devices
    on_cpu = devices.first_local.platform == "cpu"
    own_total_bytes = total_memory(local_devices) if memory_fraction else 0
    measured = cluster.gather([free_memory(local_devices), own_total_bytes])
    free_bytes = min(free for free, _ in measured)
    if memory_fraction is None:
        return FreeMemory(free_bytes, on_cpu, allowed_bytes=None)

    total_bytes = min(total for _, total in measured if total)
    note = None if on_cpu else note_on_fraction(memory_fraction, free_bytes, total_bytes)
    if note:
        logger.warning("%s", note)
    return FreeMemory(free_bytes, on_cpu, int(memory_fraction * total_bytes))
