"""The stages that test what the model was built on: its kernels, its checkpoint, and the other hosts' settings."""

import hashlib
import json
import logging
from dataclasses import replace

import moemesh
from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.matching import is_quantized_as_stored
from moemesh.convert.tying import are_equal, tied_pair
from moemesh.engine.hosts.cluster import Cluster, check_agreement
from moemesh.engine.loading.blueprint import Blueprint
from moemesh.engine.loading.engine_config import EngineConfig
from moemesh.engine.loading.layout import Devices
from moemesh.engine.trials.startup import failing_kernels, without_kernels
from moemesh.kernels.selection import MOSAIC, Kernels
from moemesh.model.decoder import Decoder, LayeredModel
from moemesh.model.drafter import Drafter
from moemesh.model.mixers.recurrent import RecurrentMixer
from moemesh.model.weights import weight_buffers

logger = logging.getLogger(__name__)


def try_kernels(decoder: Decoder, drafter: Drafter | None, devices: Devices, cluster: Cluster) -> Kernels:
    """Compares the model's GPU kernels with their XLA versions. XLA replaces any that fails, on every host."""
    kernels = decoder.target.kernels
    models = [decoder] if drafter is None else [decoder, drafter]
    to_try = {}
    for operation, version in kernels.versions.items():
        if version == MOSAIC and any(_can_use(model, operation) for model in models):
            to_try[operation] = MOSAIC
    failed_here = failing_kernels(to_try, devices.first_local) if to_try else []

    for failed in cluster.gather(failed_here):
        kernels = without_kernels(kernels, failed)
    return kernels


def _can_use(model: LayeredModel, operation: str) -> bool:
    match operation:
        case "quantized_matmul":
            return bool(model.target.quantization or model.target.quantize)
        case "fp8_attention":
            return model.target.cache_dtype == "fp8"
        case "delta_rule":
            return any(isinstance(mixer, RecurrentMixer) for mixer in model.mixers)
        case "sparse_attention":
            return model.has_indexer
    return True


def corrected_blueprint(
    blueprint: Blueprint, decoder: Decoder, kernels: Kernels, checkpoint: Checkpoint | None
) -> Blueprint | None:
    """Returns None if the model can run as it was built, which is usual. It must be built again in three cases.

    - A kernel failed its trial.
    - The config ties the head to the embedding, but the checkpoint has a head that differs.
    - The files' headers show other quantised weights, or finer scales, than was known before they were opened.
    """
    kernels_passed = kernels == blueprint.target.kernels
    has_own_head = checkpoint is not None and _has_own_head(decoder, checkpoint)
    is_as_stored = checkpoint is None or is_quantized_as_stored(decoder, checkpoint.tensors)
    if kernels_passed and is_as_stored and not has_own_head:
        return None

    config = blueprint.config
    if has_own_head:
        logger.warning("%s ties the head to the embedding, but they differ, so each is loaded", config.origin)
        config = config.overriding(tie_word_embeddings=False)
    target = replace(blueprint.target, kernels=kernels)
    tensors = checkpoint.tensors if checkpoint else None
    return Blueprint(config, target, tensors)


def _has_own_head(decoder: Decoder, checkpoint: Checkpoint) -> bool:
    pair = tied_pair(decoder, checkpoint.tensors)
    return pair is not None and not are_equal(checkpoint, *pair)


def check_hosts_agree(config: EngineConfig, cluster: Cluster) -> None:
    """Refuses a job whose processes would run different programs, and so hang."""
    args = config.args
    fields = json.dumps(config.source.config.fields, sort_keys=True)
    model = (fields, weight_buffers(config.decoder), config.text.sampled_vocab)
    drafter = None
    if config.drafter is not None:
        drafter = (
            json.dumps(config.drafter.blueprint.config.fields, sort_keys=True),
            weight_buffers(config.drafter.module),
        )
    settings = {
        "their release of moemesh": moemesh.__version__,
        "the model or mesh": (model, config.devices.shape, args.random_weights),
        "hf_overrides": json.dumps(args.hf_overrides or {}, sort_keys=True),
        "speculate, draft_tokens or draft_model": (args.speculation, args.most_draft_tokens, drafter),
        "the revision": args.revision or "main",
        "the placement": config.placement.physical_to_logical.tobytes(),
        "the limits or the exchange": (config.sizes, args.exchange),
    }
    check_agreement(cluster, {name: _digest(value) for name, value in settings.items()})


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
