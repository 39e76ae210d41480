"""The stages that open a checkpoint's files and read its weights onto the devices."""

from dataclasses import dataclass

import numpy as np

from moemesh.convert.checkpoint import Checkpoint, check_same_copies
from moemesh.convert.loader import held_experts, load_weights
from moemesh.convert.matching import Binding, bind_weights, check_tensors, needed_tensors, without
from moemesh.convert.random_checkpoint import load_random_weights
from moemesh.convert.tying import tied_pair
from moemesh.engine.hosts.cluster import Cluster
from moemesh.engine.live.drafter import LiveDrafter
from moemesh.engine.loading.drafter import read_drafter
from moemesh.engine.loading.engine_config import EngineConfig
from moemesh.engine.loading.layout import Devices
from moemesh.engine.loading.source import ModelSource
from moemesh.model.decoder import Decoder
from moemesh.sharding.placement import Placement


@dataclass(frozen=True)
class LoadedWeights:
    """The weights that were put on the devices."""

    bindings: list[Binding]  # each weight, with its name in the checkpoint
    expert_bytes_read: list[int]  # for each device of the job
    checkpoint: Checkpoint | None  # None for random weights
    drafter: LiveDrafter | None


def open_checkpoint(source: ModelSource, decoder: Decoder, devices: Devices, placement: Placement) -> Checkpoint:
    """Fetches only the files that this process needs, and reads their headers."""
    checkpoint = Checkpoint(source.files, listing=source.listing)
    pair = tied_pair(decoder, checkpoint.tensors)
    if pair is not None:  # a stored head is compared with the embedding that it is tied to
        checkpoint.open(pair)

    held = held_experts(devices.mesh, placement)
    checkpoint.open(needed_tensors(decoder, checkpoint.tensors, held))
    return checkpoint


def read_weights(
    config: EngineConfig, checkpoint: Checkpoint | None, drafter_checkpoint: Checkpoint | None, cluster: Cluster
) -> LoadedWeights:
    """Fills the model and any drafter, each from its checkpoint, or at random if there is none.

    Raises if a file changed meanwhile, or if the hosts read different copies of one.
    """
    args = config.args
    decoder = config.decoder
    mesh = config.devices.mesh
    drafter = None
    if config.drafter is not None:  # first, since it is small, so that any fault in it is reported soon
        drafter = read_drafter(config.drafter, drafter_checkpoint, args, config.devices, cluster)

    if checkpoint is None:
        bindings = bind_weights(decoder)
        load_random_weights(decoder, bindings, mesh, config.placement, args.progress)
        bytes_read_here = [0] * mesh.size
    else:
        bindings = bind_weights(decoder, checkpoint.tensors)
        # A head that is found is not the model's, whatever the config says of heads.
        of_head = drafter.tensors if drafter is not None and drafter.own_config is None else {}
        check_tensors(bindings, without(checkpoint.tensors, of_head), decoder.skipped)
        bytes_read_here = load_weights(decoder, bindings, checkpoint, mesh, config.placement, args.progress)
    bytes_read = cluster.gather(bytes_read_here)  # [processes][devices]

    config.source.files.check_unchanged()
    samples = checkpoint.samples if checkpoint else {}
    check_same_copies(cluster.gather(samples))
    if checkpoint and args.drop_page_cache:
        checkpoint.drop_from_page_cache()
    return LoadedWeights(bindings, np.sum(bytes_read, axis=0).tolist(), checkpoint, drafter)
