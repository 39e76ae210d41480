"""The stages that find, check and read the drafter of `speculate="mtp"` or `"draft"`, beside those of the model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from moemesh.convert.checkpoint import Checkpoint, check_same_copies
from moemesh.convert.config_file import read_config
from moemesh.convert.listing import Listing
from moemesh.convert.loader import held_experts, load_weights
from moemesh.convert.matching import (
    bind_weights,
    check_tensors,
    expected_tensors,
    is_quantized_as_stored,
    needed_tensors,
)
from moemesh.convert.model_files import ModelFiles
from moemesh.convert.random_checkpoint import load_random_weights
from moemesh.convert.safetensors import Tensor
from moemesh.engine.arguments import EngineArgs
from moemesh.engine.hosts.cluster import Cluster
from moemesh.engine.live.drafter import LiveDrafter
from moemesh.engine.loading.layout import Devices
from moemesh.engine.loading.source import ModelSource
from moemesh.engine.planning.drafter import DrafterBlueprint, about_draft_model
from moemesh.errors import CheckpointError, brief
from moemesh.model.decoder import Decoder
from moemesh.model.drafter import Drafter
from moemesh.model.heads.head import DraftHead
from moemesh.sharding.placement import Placement, checkpoint_order
from moemesh.text.loading import load_processor
from moemesh.text.processor import TextProcessor


@dataclass(frozen=True)
class DrafterConfig:
    """A drafter whose weights are yet to be read."""

    blueprint: DrafterBlueprint
    module: Drafter
    files: ModelFiles
    listing: Listing

    @property
    def placement(self) -> Placement:
        """Its experts stay in the checkpoint's order."""
        layers, experts = self.module.moe_shape
        return checkpoint_order(layers, experts, self.module.target.mesh.devices, 0)


def find_drafter(args: EngineArgs, source: ModelSource, decoder: Decoder, cluster: Cluster) -> DrafterConfig | None:
    """Builds the abstract drafter, if the arguments ask for one. It downloads no weights."""
    if args.speculation == "ngram":
        return None
    is_head = args.speculation == "mtp"
    if args.draft_model is None:
        files = source.files
        listing = source.listing
        config = source.config
        tensors = None if args.random_weights else listing.tensors_before_download()
    else:
        with about_draft_model():
            files = _find_files(args, source, cluster)
            listing = Listing(files)
            config = read_config(files, optional=is_head)
            tensors = None if args.random_weights else listing.tensors_before_download()
        if is_head and not config.fields:  # a head's tensors alone
            config = source.config

    is_apart = args.draft_model is not None
    blueprint = DrafterBlueprint(config, files.name, is_head, is_apart, tensors)
    return DrafterConfig(blueprint, blueprint.build(decoder), files, listing)


def _find_files(args: EngineArgs, source: ModelSource, cluster: Cluster) -> ModelFiles:
    """Process 0 alone resolves a hub id, as it does the model's."""
    assert args.draft_model is not None
    if cluster.process:
        commit = cluster.gather([None])[0][0]
        return source.access.find(args.draft_model, commit=commit)
    files = source.access.find(args.draft_model)
    cluster.gather([files.commit])
    return files


def check_tokenizer(drafter: DrafterConfig, processor: TextProcessor | None) -> None:
    """Refuses a drafter whose tokenizer gives an id to other text than the model's does.

    Added tokens are left out, since fine-tuning often renames them.
    """
    if processor is None or not drafter.blueprint.is_apart:
        return
    with about_draft_model():
        other = load_processor(drafter.files.folder)
        if other is None:
            return
        ours = processor.backend
        theirs = other.backend
        added = {*ours.added_tokens.values(), *theirs.added_tokens.values()}
        for token in range(min(ours.vocab_size, theirs.vocab_size)):
            if token not in added and ours.token_bytes(token) != theirs.token_bytes(token):
                raise CheckpointError(
                    f"{drafter.files.name} has another vocabulary than the model: its token {token} is "
                    f"{brief(theirs.token_bytes(token))}, and not {brief(ours.token_bytes(token))}"
                )


def open_drafter(drafter: DrafterConfig, of_model: Checkpoint, devices: Devices) -> Checkpoint:
    """Fetches only the files that this process needs of the drafter, and reads their headers."""
    with drafter.blueprint.naming_errors():
        checkpoint = Checkpoint(drafter.files, listing=drafter.listing) if drafter.blueprint.is_apart else of_model
        held = held_experts(devices.mesh, drafter.placement)
        checkpoint.open(needed_tensors(drafter.module, checkpoint.tensors, held))
    return checkpoint


def corrected_drafter(drafter: DrafterConfig, decoder: Decoder, checkpoint: Checkpoint | None) -> DrafterConfig:
    """Builds it again if the model's kernels have changed, or if the open files show more than was known."""
    is_as_stored = checkpoint is None or (
        drafter.blueprint.tensors is not None and is_quantized_as_stored(drafter.module, checkpoint.tensors)
    )
    if is_as_stored and drafter.module.target.kernels == decoder.target.kernels:
        return drafter
    blueprint = replace(drafter.blueprint, tensors=checkpoint.tensors if checkpoint else None)
    return replace(drafter, blueprint=blueprint, module=blueprint.build(decoder))


def read_drafter(
    drafter: DrafterConfig, checkpoint: Checkpoint | None, args: EngineArgs, devices: Devices, cluster: Cluster
) -> LiveDrafter:
    """Fills the drafter from its checkpoint, or at random if there is none."""
    module = drafter.module
    placement = drafter.placement
    is_apart = drafter.blueprint.is_apart
    own_config = dict(drafter.blueprint.config.fields) if is_apart else None
    if checkpoint is None:
        bindings = bind_weights(module)
        load_random_weights(module, bindings, devices.mesh, placement, args.progress)
        return LiveDrafter(module, bindings, placement, expected_tensors(bindings), own_config)

    with drafter.blueprint.naming_errors():
        bindings = bind_weights(module, checkpoint.tensors)
        tensors = _own_tensors(module, checkpoint.tensors)
        check_tensors(bindings, tensors, module.skipped)
        load_weights(module, bindings, checkpoint, devices.mesh, placement, args.progress)
        if is_apart:  # the model's own files get all this after its weights
            drafter.files.check_unchanged()
            check_same_copies(cluster.gather(checkpoint.samples))
            if args.drop_page_cache:
                checkpoint.drop_from_page_cache()
    return LiveDrafter(module, bindings, placement, tensors, own_config)


def _own_tensors(module: Drafter, tensors: Mapping[str, Tensor | None]) -> Mapping[str, Tensor | None]:
    """A head's checkpoint may hold a whole model besides."""
    if not isinstance(module, DraftHead):
        return tensors
    return {name: tensor for name, tensor in tensors.items() if module.owns(name)}
