"""The stages that find, check and read the drafter of `speculate="mtp"` or `"draft"`, beside those of the model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from moemesh.convert.checkpoint import Checkpoint, check_same_copies
from moemesh.convert.config_file import read_config
from moemesh.convert.finding import find_files
from moemesh.convert.head_files import HEAD_FILE, HEAD_FOLDER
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
from moemesh.engine.planning.drafter import DrafterBlueprint, NoHeadError, Place, about_draft_model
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
    only_file: str | None = None  # as for a `Checkpoint`

    @property
    def placement(self) -> Placement:
        """Its experts stay in the checkpoint's order."""
        layers, experts = self.module.moe_shape
        return checkpoint_order(layers, experts, self.module.target.mesh.devices, 0)


def find_drafter(args: EngineArgs, source: ModelSource, decoder: Decoder) -> DrafterConfig | None:
    """Builds the abstract drafter, if the arguments ask for one. It downloads no weights."""
    if args.speculation == "ngram":
        return None
    files, place = _find_files(source)
    is_head = args.speculation == "mtp"
    listing = source.listing if files is source.files else Listing(files)

    with place.naming_errors():
        config = source.config if files is source.files else read_config(files, optional=is_head)
        tensors = None if args.random_weights else listing.tensors_before_download()
    if is_head and not config.fields:  # a head's tensors alone
        config = source.config
    blueprint = DrafterBlueprint(config, files.name, is_head, place, tensors)

    try:
        return DrafterConfig(blueprint, blueprint.build(decoder), files, listing)
    except NoHeadError:
        with place.naming_errors():
            unlisted = listing.tensors_in(HEAD_FILE)
        if unlisted is None:
            raise
    place = Place.BESIDE_MODEL if place is Place.IN_MODEL else place
    blueprint = replace(blueprint, place=place, tensors=unlisted)
    return DrafterConfig(blueprint, blueprint.build(decoder), files, listing, only_file=HEAD_FILE)


def _find_files(source: ModelSource) -> tuple[ModelFiles, Place]:
    if source.draft_files is not None:
        return source.draft_files, Place.DRAFT_MODEL
    # A model is saved with this folder if its engine used that head, whether or not it has one of its own.
    saved_head = source.files.folder / HEAD_FOLDER
    if saved_head.is_dir():
        return find_files(saved_head), Place.BESIDE_MODEL
    return source.files, Place.IN_MODEL


def check_tokenizer(drafter: DrafterConfig, processor: TextProcessor | None) -> None:
    """Refuses a drafter whose tokenizer gives an id to other text than the model's does.

    Added tokens are left out, since fine-tuning often renames them.
    """
    if processor is None or drafter.blueprint.place is not Place.DRAFT_MODEL:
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
    with drafter.blueprint.place.naming_errors():
        is_apart = drafter.blueprint.is_apart
        checkpoint = Checkpoint(drafter.files, drafter.only_file, drafter.listing) if is_apart else of_model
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

    with drafter.blueprint.place.naming_errors():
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
