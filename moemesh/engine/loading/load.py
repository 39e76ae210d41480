"""`moemesh.load`: from a model's name to a running engine. Every quick check comes before any weight is read."""

import hashlib
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import moemesh
from moemesh import checks
from moemesh.convert.access import Access
from moemesh.convert.checkpoint import Checkpoint, check_same_copies
from moemesh.convert.config_file import read_config
from moemesh.convert.loader import held_experts, load_weights
from moemesh.convert.matching import Binding, bind_weights, check_tensors
from moemesh.convert.model_files import ADAPTER_CONFIG_FILE, ModelFiles
from moemesh.convert.random_checkpoint import load_random_weights
from moemesh.convert.tying import are_equal, tied_pair
from moemesh.defaults import DEFAULT_MODEL, DTYPES, EXCHANGES, MAX_SLOTS, PADDED
from moemesh.engine.core import EngineCore
from moemesh.engine.engine import Engine
from moemesh.engine.hosts.cluster import Cluster, check_agreement
from moemesh.engine.hosts.job import Hosts, outlasting_sigterm
from moemesh.engine.live.weights import LiveWeights
from moemesh.engine.loop.expert_load import ExpertLoad
from moemesh.engine.loop.model_runner import ModelRunner
from moemesh.engine.loop.worker import Worker
from moemesh.engine.operations.rebalancer import Planner, Policy, Rebalancer, planner, read_placement
from moemesh.engine.planning.sizing import Limits, choose_sizes
from moemesh.engine.requests.admission import Admission
from moemesh.engine.requests.generation_config import GenerationConfig
from moemesh.engine.requests.options import NO_SPECULATION, check_options
from moemesh.engine.requests.prompts import PromptEncoder
from moemesh.engine.runtime.compile_cache import enable_compilation_cache
from moemesh.engine.runtime.devices import find_devices
from moemesh.engine.runtime.memory import free_memory
from moemesh.engine.scheduling.scheduler import Scheduler
from moemesh.engine.step.batch_invariance import has_indexer
from moemesh.engine.step.compiler import Compiler
from moemesh.engine.step.programs import Programs
from moemesh.errors import CheckpointError, InputError
from moemesh.kernels.selection import MOSAIC, XLA, select_kernels
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families import build_model
from moemesh.model.quantization import check_quantization_files
from moemesh.model.weights import Target, weight_buffers
from moemesh.sharding.load_record import read_record
from moemesh.sharding.mesh import MeshShape
from moemesh.sharding.placement import Placement, check_placement, checkpoint_order
from moemesh.sharding.wire import has_ragged_collective
from moemesh.text.loading import load_processor

logger = logging.getLogger(__name__)


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    revision: str | None = None,
    devices: int | None = None,
    tp: int = 1,
    dtype: str = "bfloat16",
    quantize: str | None = None,
    speculate: bool | int = False,
    redundant_experts: int = 0,
    placement: Placement | str | os.PathLike[str] | None = None,
    max_context: int | None = None,
    cache_tokens: int | None = None,
    max_batch_tokens: int | None = None,
    max_sequences: int | None = None,
    lora_rank: int | None = None,
    enable_eplb: bool = False,
    eplb_rebalance_num_iterations: int = 1000,
    eplb_rebalance_layers_per_chunk: int = 1,
    eplb_min_rebalancing_utilization_threshold: float = 1.0,
    prefix_cache: bool = True,
    tool_format: str | None = None,
    random_weights: bool = False,
    drop_page_cache: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    kernels: str = "auto",
    exchange: str = PADDED,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    detect_cluster: bool = False,
    progress: bool | None = None,
    **misspelt: Any,
) -> Engine:
    """Loads a model from the Hugging Face hub, a folder or a URL. docs/api.md describes each argument.

    On many hosts it returns only in process 0. The others follow that engine until it closes, and then exit.
    """
    checks.known_names("argument", misspelt, load.__kwdefaults__ or ())
    limits = Limits(max_context, cache_tokens, max_batch_tokens, max_sequences, lora_rank)
    pace = eplb_rebalance_num_iterations, eplb_rebalance_layers_per_chunk
    policy = Policy(enable_eplb, *pace, eplb_min_rebalancing_utilization_threshold)
    given = read_placement(placement)
    weight_type = _read_dtype(dtype)
    checks.flag("random_weights", random_weights)
    checks.flag("prefix_cache", prefix_cache)
    if quantize is not None:
        checks.choice("quantize", quantize, ["int8"])
    checks.integer("redundant_experts", redundant_experts, 0, MAX_SLOTS // 2)
    found = find_devices(devices, Hosts(coordinator, num_processes, process_id, detect_cluster).join())
    shape = MeshShape(len(found), checks.integer("tp", tp, 1), hosts=len({d.process_index for d in found}))
    if checks.choice("exchange", exchange, EXCHANGES) != PADDED and not has_ragged_collective(found[0]):
        raise InputError(f"exchange={exchange!r} needs GPUs; on {found[0].platform} use {PADDED!r}")
    mesh = shape.build(found)
    enable_compilation_cache()

    with Cluster.connect() as cluster:
        access = Access(model, revision, storage_options, progress)
        files = _find_model(access, cluster)
        config = read_config(files)
        slots = given.physical_to_logical.shape[1] if isinstance(given, Placement) else None
        chosen = select_kernels(mesh.local_devices[0], weight_type, kernels)
        target = Target(weight_type, shape, chosen, redundant_experts, slots, exchange, quantize=quantize)
        decoder = build_model(config, target)
        _check_quantization_files(config, decoder, files, random_weights)
        _warn_of_windows(config, decoder.max_context)
        if (drafts := check_options({"speculate": speculate or 0}, 0))["speculate"] and decoder.is_recurrent:
            raise InputError(NO_SPECULATION)
        plan = planner(decoder, mesh)
        placed = _first_placement(given, decoder, plan)
        check_placement(placed, *decoder.moe_shape, shape.devices)
        free_bytes = min(cluster.gather(free_memory(mesh.local_devices)))
        on_cpu = found[0].platform == "cpu"
        choose_sizes(decoder, limits, free_bytes, on_cpu=on_cpu)
        processor = load_processor(files.folder, tool_format)
        tokenizer = processor.tokenizer if processor else None
        generation = GenerationConfig.read(files, config, tokenizer)

        decoder = _with_checked_kernels(config, decoder, mesh.local_devices[0], cluster)
        checkpoint = None if random_weights else Checkpoint(files)
        if checkpoint:
            decoder = _fit_to_checkpoint(config, decoder, checkpoint, held_experts(mesh, placed))
        sizes = choose_sizes(decoder, limits, free_bytes, on_cpu=on_cpu)
        # Models pad their vocabulary. Ids that the tokenizer lacks are never sampled.
        sampled_vocab = min(decoder.vocab_size, tokenizer.vocab_size) if tokenizer else decoder.vocab_size
        settings = {
            "their release of moemesh": moemesh.__version__,
            "the model or mesh": (config.fields, weight_buffers(decoder), sampled_vocab, shape, random_weights),
            "the revision": revision or "main",
            "the placement": placed.physical_to_logical.tobytes(),
            "the limits or the exchange": (sizes, exchange),
        }
        check_agreement(cluster, {name: hashlib.sha256(repr(x).encode()).hexdigest() for name, x in settings.items()})

        bindings = bind_weights(decoder, checkpoint.tensors if checkpoint else None)
        bytes_read = cluster.gather(_fill_weights(decoder, bindings, checkpoint, mesh, placed, progress))
        files.check_unchanged()
        check_same_copies(cluster.gather(checkpoint.samples if checkpoint else {}))
        if checkpoint and drop_page_cache:
            checkpoint.drop_from_page_cache()
        compiler = Compiler(Programs(decoder, mesh, sizes.capacity, sampled_vocab, sizes.lora_rank), progress)
        weights = LiveWeights(decoder, bindings, placed, compiler, cluster, access)
        runner = ModelRunner(weights, compiler, sizes)
        if cluster.process:
            with outlasting_sigterm():
                runner.follow()
    if cluster.process:
        raise SystemExit(0)

    capacity = sizes.capacity
    scheduler: Scheduler[Any] = Scheduler(
        rows=shape.rows,
        pages=capacity.pages,
        page_size=capacity.page_size,
        request_slots=sizes.sequences,
        saved_states=capacity.request_slots - sizes.sequences,
        step_tokens=sizes.step_tokens,
    )
    worker = Worker(runner, scheduler, ExpertLoad(placed, decoder.moe_shape[1], shape.devices))
    cluster.on_loss = worker.abort
    prompts = PromptEncoder(processor, decoder.vocab_size, capacity.context)
    admission = Admission(
        prompts,
        generation.options | drafts,
        generation.eos_token_ids,
        generation.refusal,
        sampled_vocab,
        prefix_cache,
        bool(decoder.moe),
        decoder.is_recurrent,
        lambda: weights.adapter_pool.adapters,
    )
    core = EngineCore(
        decoder,
        worker,
        admission,
        Rebalancer(worker, policy, plan, shape.devices),
        files=files,
        model_type=config.fields["model_type"],
        expert_bytes_read=np.sum(bytes_read, 0).tolist(),
    )
    return Engine(core)


def _find_model(access: Access, cluster: Cluster) -> ModelFiles:
    """Process 0 alone resolves a hub id, since a branch can move between two look-ups."""
    if cluster.process:
        return access.find(access.model, commit=cluster.gather(None)[0])
    files = access.find(access.model)
    cluster.gather(files.commit)
    if files.exists(ADAPTER_CONFIG_FILE):  # transformers would apply it
        logger.warning("%s also holds an adapter, which is not applied; load it with load_adapter", files.name)
    return files


def _check_quantization_files(config: Config, decoder: Decoder, files: ModelFiles, random_weights: bool) -> None:
    """A quantiser's file may be left beside weights that were merged or converted, so their names decide."""
    try:
        check_quantization_files(files.folder, files.label)
    except CheckpointError:
        if random_weights or not _has_expected_tensors(config, decoder.target, files):
            raise


def _has_expected_tensors(config: Config, target: Target, files: ModelFiles) -> bool:
    try:
        tensors = Checkpoint(files).tensors
        decoder = build_model(config, target, tensors)
        check_tensors(bind_weights(decoder, tensors), tensors, decoder.skipped)
    except CheckpointError:
        return False
    return True


def _warn_of_windows(config: Config, context: int) -> None:
    """A family that has no window ignores these, as its layers in transformers do."""
    fields = config.text_model().fields
    for name in ("sliding_window", "attention_chunk_size"):
        window = fields.get(name)
        if isinstance(window, int) and 0 < window < context and fields.get("use_sliding_window", True):
            logger.warning("%s: %s=%d is ignored; this family attends to all tokens", config.origin, name, window)


def _with_checked_kernels(config: Config, decoder: Decoder, device: Any, cluster: Cluster) -> Decoder:
    """GPU kernels must first match their XLA versions, on every host."""
    target = decoder.target
    is_used = {
        "quantized_matmul": bool(target.quantization or target.quantize),
        "delta_rule": decoder.is_recurrent,
        "sparse_attention": has_indexer(decoder),
    }
    versions = target.kernels.versions
    to_try = {name: MOSAIC for name in versions if versions[name] == MOSAIC and is_used.get(name, True)}
    failed = []
    if to_try:
        from moemesh.engine.trials.startup import failing_kernels

        failed = failing_kernels(to_try, device)
    replaced: dict[str, Any] = {name: XLA for names in cluster.gather(failed) for name in names}
    return build_model(config, replace(target, kernels=replace(target.kernels, **replaced))) if replaced else decoder


def _fit_to_checkpoint(config: Config, decoder: Decoder, checkpoint: Checkpoint, held: list[set[int]]) -> Decoder:
    """Opens the files that this process needs. Only the checkpoint tells for sure which weights are packed or tied."""
    if _has_own_head(decoder, checkpoint):
        logger.warning("%s ties the head to the embedding, but they differ, so each is loaded", config.origin)
        config = config.overriding(tie_word_embeddings=False)
        decoder = build_model(config, decoder.target)

    def rebuild() -> Decoder:
        return build_model(config, decoder.target, checkpoint.tensors) if decoder.target.quantization else decoder

    checkpoint.open([name for binding in bind_weights(rebuild(), checkpoint.tensors) for name in binding.names(held)])
    return rebuild()


def _has_own_head(decoder: Decoder, checkpoint: Checkpoint) -> bool:
    checkpoint.open(tied_pair(decoder, checkpoint.tensors) or ())
    pair = tied_pair(decoder, checkpoint.tensors)  # of those that the files really have
    return pair is not None and not are_equal(checkpoint, *pair)


def _fill_weights(
    decoder: Decoder,
    bindings: list[Binding],
    checkpoint: Checkpoint | None,
    mesh: Mesh,
    placement: Placement,
    progress: bool | None,
) -> list[int]:
    """From the checkpoint, or at random. Returns the bytes of experts that were read for each device."""
    if checkpoint is None:
        load_random_weights(decoder, bindings, mesh, placement, progress)
        return [0] * mesh.size
    check_tensors(bindings, checkpoint.tensors, decoder.skipped)
    return load_weights(decoder, bindings, checkpoint, mesh, placement, progress)


def _first_placement(given: Placement | dict[str, Any] | None, decoder: Decoder, plan: Planner) -> Placement:
    spare = decoder.target.redundant_experts
    if isinstance(given, dict):
        return plan(
            read_record(given, decoder.moe_layers, decoder.depth, decoder.moe_shape[1]), redundant_experts=spare
        )
    return given or checkpoint_order(*decoder.moe_shape, decoder.target.mesh.devices, spare)


def _read_dtype(dtype: Any) -> jnp.dtype:
    name = getattr(dtype, "__name__", None) or getattr(dtype, "name", dtype)  # jnp.float32 and the like work too
    return jnp.dtype(checks.choice("dtype", name, DTYPES))
