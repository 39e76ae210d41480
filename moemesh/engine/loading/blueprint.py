"""The stages that build the abstract model, and refuse one that cannot do what was asked."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp

from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.matching import bind_weights, check_tensors, is_quantized_as_stored
from moemesh.convert.safetensors import Tensor
from moemesh.engine.arguments import EngineArgs
from moemesh.engine.loading.layout import Devices
from moemesh.engine.loading.source import ModelSource
from moemesh.errors import CheckpointError
from moemesh.kernels.selection import select_kernels
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families import build_model
from moemesh.model.quantization import check_quantization_files, read_quantization
from moemesh.model.weights import Target
from moemesh.sharding.placement import Placement
from moemesh.type_aliases import JsonObject

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    """The arguments of `build_model`. They are kept together, since a later stage may correct any of them."""

    config: Config
    target: Target
    tensors: Mapping[str, Tensor | None] | None  # they say which weights are quantised; without them the config does

    def build(self) -> Decoder:
        """The model with abstract weights, which take no memory."""
        return build_model(self.config, self.target, self.tensors)


def make_blueprint(
    args: EngineArgs, source: ModelSource, devices: Devices, given_placement: Placement | JsonObject | None
) -> Blueprint:
    """Chooses the kernels, and describes the model as far as it is known before any weights are downloaded."""
    dtype = jnp.dtype(args.dtype)
    placed_slots = None
    if isinstance(given_placement, Placement):
        placed_slots = given_placement.physical_to_logical.shape[1]

    target = Target(
        dtype=dtype,
        mesh=devices.shape,
        kernels=select_kernels(devices.first_local, dtype, args.kernels),
        redundant_experts=args.redundant_experts,
        placed_slots=placed_slots,
        exchange=args.exchange,
        quantize=args.quantize,
        cache_dtype=args.cache_dtype,
    )
    tensors = None if args.random_weights else _known_tensors_if_quantized(source)
    return Blueprint(source.config, target, tensors)


def _known_tensors_if_quantized(source: ModelSource) -> Mapping[str, Tensor | None] | None:
    try:
        if read_quantization(source.config) is None:
            return None
        return source.listing.known_tensors()
    except CheckpointError:  # building the model reports a bad config, and opening the checkpoint a bad list
        return None


def check_model(decoder: Decoder, source: ModelSource, args: EngineArgs) -> None:
    """Refuses a format that cannot be read, and warns of ignored windows."""
    try:
        check_quantization_files(source.files.folder, source.files.label)
    except CheckpointError:
        # A quantiser's file may be left beside weights that were merged or converted, so the tensors decide.
        if args.random_weights or _has_other_tensors(source, decoder):
            raise

    if decoder.window is None:
        _warn_of_windows(source.config, decoder.max_context)


def _has_other_tensors(source: ModelSource, decoder: Decoder) -> bool:
    """Whether the checkpoint's tensors are not those that the model expects."""
    try:
        tensors = Checkpoint(source.files, listing=source.listing).tensors
        if not is_quantized_as_stored(decoder, tensors):  # then judge by the model that loading would correct it to
            decoder = build_model(source.config, decoder.target, tensors)
        check_tensors(bind_weights(decoder, tensors), tensors, decoder.skipped)
    except CheckpointError:
        return True
    return False


def _warn_of_windows(config: Config, context: int) -> None:
    """A family that has no window ignores these fields, as its layers in transformers do."""
    fields = config.text_model().fields
    if not fields.get("use_sliding_window", True):
        return
    for name in ("sliding_window", "attention_chunk_size"):
        window = fields.get(name)
        if isinstance(window, int) and 0 < window < context:
            logger.warning("%s: %s=%d is ignored; this family attends to all tokens", config.origin, name, window)
