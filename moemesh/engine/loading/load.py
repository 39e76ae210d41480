"""`moemesh.load`: from a model's name to a running engine, in stages that each take what earlier ones returned."""

import os
from typing import Unpack

from moemesh.declarations import shows_keywords
from moemesh.defaults import DEFAULT_MODEL
from moemesh.engine.arguments import LOAD_DEFAULTS, EngineArgs
from moemesh.engine.engine import Engine
from moemesh.engine.hosts.cluster import Cluster
from moemesh.engine.hosts.job import outlasting_sigterm
from moemesh.engine.loading.adapters import check_adapters, load_adapters
from moemesh.engine.loading.assembly import make_runner, start_engine
from moemesh.engine.loading.blueprint import check_model, make_blueprint
from moemesh.engine.loading.drafter import check_tokenizer, corrected_drafter, find_drafter, open_drafter
from moemesh.engine.loading.engine_config import EngineConfig
from moemesh.engine.loading.layout import Devices, first_placement, measure_memory, start_devices
from moemesh.engine.loading.source import find_model, read_text_settings
from moemesh.engine.loading.verification import check_hosts_agree, corrected_blueprint, try_kernels
from moemesh.engine.loading.weights import LoadedWeights, open_checkpoint, read_weights
from moemesh.engine.planning.expert_placement import read_placement
from moemesh.engine.step.programs import weight_arrays
from moemesh.errors import InputError
from moemesh.keywords import LoadKeywords
from moemesh.model.function import Model
from moemesh.phases import FOLLOWING, begin_phase, phase
from moemesh.sharding.placement import Placement
from moemesh.type_aliases import JsonObject

_ONLY_FOR_SERVING = (
    *("max_context", "cache_tokens", "max_batch_tokens", "max_sequences", "prefix_cache"),
    *("speculate", "lora_rank", "enable_eplb", "tool_format", "chat_template", "memory_fraction", "adapters"),
    *("draft_model", "draft_tokens", "cache_dtype", "host_cache_tokens"),
)


@shows_keywords(LOAD_DEFAULTS)
def load(model: str | os.PathLike[str] = DEFAULT_MODEL, **arguments: Unpack[LoadKeywords]) -> Engine:
    """Loads a model from the Hugging Face hub, a folder or a URL. docs/api.md describes each argument.

    On many hosts it returns only in process 0. The others follow that engine until it closes, and then exit.
    """
    args = EngineArgs.from_keywords(model, arguments)
    given_placement = read_placement(args.placement)
    devices = start_devices(args)

    with Cluster.connect() as cluster:
        config, weights = _load_weights(args, given_placement, devices, cluster)
        with phase("making the cache"):
            runner = make_runner(config, weights, cluster)
        if cluster.process:
            begin_phase(FOLLOWING)
            with outlasting_sigterm():
                runner.follow()

    if cluster.process:  # out here, since the cluster would take it for a failure
        raise SystemExit(0)
    engine = start_engine(config, weights, runner, cluster)
    load_adapters(args, engine)
    return engine


@shows_keywords(LOAD_DEFAULTS)
def load_model(model: str | os.PathLike[str] = DEFAULT_MODEL, **arguments: Unpack[LoadKeywords]) -> Model:
    """Loads what would be `engine.model`, with no engine and no cache. On many hosts it returns in every process."""
    args = EngineArgs.from_keywords(model, arguments)
    for name in arguments:
        if name in _ONLY_FOR_SERVING or name.startswith("eplb_"):
            raise InputError(f"{name} is a setting of an engine, which load_model does not start; use load")
    given_placement = read_placement(args.placement)
    devices = start_devices(args)

    with Cluster.connect() as cluster:
        config, _ = _load_weights(args, given_placement, devices, cluster)
        cluster.close()
    return Model(config.decoder, devices.mesh, weight_arrays(config.decoder), config.text.sampled_vocab)


def _load_weights(
    args: EngineArgs, given_placement: Placement | JsonObject | None, devices: Devices, cluster: Cluster
) -> tuple[EngineConfig, LoadedWeights]:
    # The quick stages come first, so a model that cannot run is refused before its weights are downloaded.
    with phase("finding the model"):
        source = find_model(args, cluster)
    with phase("building the model"):
        blueprint = make_blueprint(args, source, devices, given_placement)
        decoder = blueprint.build()
        check_model(decoder, source, args)
        drafter = find_drafter(args, source, decoder)
    adapters_rank = check_adapters(args, source.access, decoder)
    with phase("planning the placement and the memory"):
        placement = first_placement(given_placement, decoder, devices)
        memory = measure_memory(devices, cluster, args.memory_fraction)
        sizes = memory.choose_sizes(decoder, args, adapters_rank, drafter.module if drafter else None)
    with phase("reading the tokenizer"):
        text = read_text_settings(source, decoder, args)
        if drafter is not None:
            check_tokenizer(drafter, text.processor)

    # The slow stages: trials of the GPU kernels, and the download of the files that this process needs.
    with phase("trying the kernels"):
        kernels = try_kernels(decoder, drafter.module if drafter else None, devices, cluster)
    with phase("fetching the weights"):
        checkpoint = None if args.random_weights else open_checkpoint(source, decoder, devices, placement)
        drafter_checkpoint = open_drafter(drafter, checkpoint, devices) if drafter and checkpoint else None

    # Seldom, those show that the blueprint was wrong. Only then does loading repeat a stage.
    corrected = corrected_blueprint(blueprint, decoder, kernels, checkpoint)
    if corrected is not None:
        decoder = corrected.build()
    if drafter is not None:
        drafter = corrected_drafter(drafter, decoder, drafter_checkpoint)
    if corrected is not None or drafter is not None:
        sizes = memory.choose_sizes(decoder, args, adapters_rank, drafter.module if drafter else None)

    config = EngineConfig(args, devices, source, decoder, placement, sizes, text, drafter)
    with phase("reading the weights"):
        check_hosts_agree(config, cluster)
        return config, read_weights(config, checkpoint, drafter_checkpoint, cluster)
