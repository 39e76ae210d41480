"""The stages that decide what goes where: the mesh of devices, the experts' first placement, and the memory."""

from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from moemesh.defaults import PADDED
from moemesh.engine.arguments import EngineArgs
from moemesh.engine.hosts.cluster import Cluster
from moemesh.engine.hosts.job import Hosts
from moemesh.engine.planning.expert_placement import PlacementPlanner
from moemesh.engine.planning.sizing import Limits, Sizes, choose_sizes
from moemesh.engine.runtime.compile_cache import enable_compilation_cache
from moemesh.engine.runtime.devices import find_devices
from moemesh.engine.runtime.memory import free_memory
from moemesh.errors import InputError
from moemesh.model.decoder import Decoder
from moemesh.sharding.load_record import read_record
from moemesh.sharding.mesh import MeshShape
from moemesh.sharding.placement import Placement, check_placement, checkpoint_order
from moemesh.sharding.wire import has_ragged_collective
from moemesh.type_aliases import JsonObject


@dataclass(frozen=True)
class Devices:
    """The devices of all processes."""

    mesh: Mesh
    shape: MeshShape

    @property
    def first_local(self) -> jax.Device:
        """The device that stands for all of this process's, which are of one kind."""
        return self.mesh.local_devices[0]


def start_devices(args: EngineArgs) -> Devices:
    """Joins any other processes, starts JAX with its compilation cache, and makes the mesh."""
    processes = Hosts(args.coordinator, args.num_processes, args.process_id, args.detect_cluster).join()
    devices = find_devices(args.devices, processes)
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

    def choose_sizes(self, decoder: Decoder, args: EngineArgs) -> Sizes:
        """Sizes the cache and the steps. Raises `CapacityError` if the model does not fit."""
        limits = Limits(args.max_context, args.cache_tokens, args.max_batch_tokens, args.max_sequences, args.lora_rank)
        return choose_sizes(decoder, limits, self.free_bytes, on_cpu=self.on_cpu)


def measure_memory(devices: Devices, cluster: Cluster) -> FreeMemory:
    """Every process gets the same answer, so that all of them choose the same sizes."""
    own_free_bytes = free_memory(devices.mesh.local_devices)
    least_free_bytes = min(cluster.gather(own_free_bytes))
    return FreeMemory(least_free_bytes, on_cpu=devices.first_local.platform == "cpu")
