"""`moemesh.load`: from a model's name to a running engine. Every quick check comes before any weight is read."""

import os
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from moemesh import checks
from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.hub import ModelFiles
from moemesh.convert.loader import load_weights
from moemesh.convert.matching import bind_weights, check_tensors
from moemesh.convert.random_checkpoint import RandomCheckpoint
from moemesh.defaults import DEFAULT_MODEL, DTYPES
from moemesh.engine import runtime
from moemesh.engine.engine import Description, Engine
from moemesh.engine.options import checkpoint_defaults
from moemesh.engine.prompts import PromptEncoder
from moemesh.engine.runner import Runner
from moemesh.engine.scheduler import Scheduler
from moemesh.engine.sizing import Limits, choose_sizes
from moemesh.engine.worker import Worker
from moemesh.errors import InputError, brief
from moemesh.files import read_json_object
from moemesh.kernels.selection import select_kernels
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families import build_model
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape
from moemesh.sharding.placement import MAX_SLOTS, Placement, check_placement, checkpoint_order
from moemesh.text.loading import load_tokenizer
from moemesh.text.tokenizer import Tokenizer


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    devices: int | None = None,
    tp: int = 1,
    dtype: str = "bfloat16",
    redundant_experts: int = 0,
    placement: Placement | str | os.PathLike[str] | None = None,
    max_context: int | None = None,
    cache_tokens: int | None = None,
    max_batch_tokens: int | None = None,
    max_sequences: int | None = None,
    random_weights: bool = False,
    drop_page_cache: bool = False,
    kernels: str = "auto",
    progress: bool | None = None,
    **misspelt: Any,
) -> Engine:
    """Loads a model from the Hugging Face hub or a folder. docs/api.md describes each argument."""
    checks.known_names("argument", misspelt, load.__kwdefaults__ or ())
    limits = Limits(max_context, cache_tokens, max_batch_tokens, max_sequences)
    given_placement = _read_placement(placement)
    checks.flag("random_weights", random_weights)
    found = runtime.find_devices(
        None if devices is None else checks.integer("devices", devices, 1, runtime.MAX_DEVICES)
    )
    shape = MeshShape(len(found), checks.integer("tp", tp, 1))
    weight_type = _read_dtype(dtype)
    target = Target(
        weight_type,
        shape,
        select_kernels(found[0], weight_type, kernels),
        checks.integer("redundant_experts", redundant_experts, 0, MAX_SLOTS // 2),
        given_placement.physical_to_logical.shape[1] if given_placement else None,
    )

    files = ModelFiles.find(model, progress)
    config = Config(read_json_object(files.folder / "config.json"), str(files.folder / "config.json"))
    free_bytes, on_cpu = runtime.free_memory(found), found[0].platform == "cpu"
    decoder = build_model(config, target)
    placed = given_placement or checkpoint_order(*decoder.moe_shape, shape.devices, redundant_experts)
    check_placement(placed, *decoder.moe_shape, shape.devices)
    sizes = choose_sizes(decoder, limits, free_bytes, on_cpu=on_cpu)
    tokenizer = load_tokenizer(files.folder)
    default_options, eos_token_ids = _generation_defaults(files, config, tokenizer)

    checkpoint = None if random_weights else Checkpoint(files)
    if checkpoint and decoder.target.quantization:  # only its tensors tell for sure which weights are packed
        decoder = build_model(config, target, checkpoint.tensors)
        sizes = choose_sizes(decoder, limits, free_bytes, on_cpu=on_cpu)
    mesh = shape.build(found)
    expert_bytes_read = _fill_weights(decoder, checkpoint, mesh, placed, progress)
    if checkpoint and drop_page_cache:
        checkpoint.drop_from_page_cache()

    runtime.enable_compilation_cache()
    # Models pad their vocabulary. Ids that the tokenizer lacks are never sampled.
    sampled_vocab = min(decoder.vocab_size, tokenizer.vocab_size) if tokenizer else decoder.vocab_size
    capacity = sizes.capacity
    worker = Worker(
        Runner(decoder, mesh, sizes, sampled_vocab, progress),
        Scheduler(
            rows=shape.rows,
            pages=capacity.pages,
            page_size=capacity.page_size,
            seats=capacity.seats,
            step_tokens=sizes.step_tokens,
        ),
    )
    prompts = PromptEncoder(tokenizer, decoder.vocab_size, sizes.max_context)
    description = Description(os.fspath(model), prompts, default_options, eos_token_ids, expert_bytes_read)
    return Engine(decoder, placed, worker, description)


def _generation_defaults(
    files: ModelFiles, config: Config, tokenizer: Tokenizer | None
) -> tuple[dict[str, Any], frozenset[int]]:
    """The checkpoint's default options, and the tokens that end a completion."""
    path = files.folder / "generation_config.json"
    generation = Config(read_json_object(path, optional=True), str(path))
    ends = generation.integers("eos_token_id") or config.text_model().integers("eos_token_id")
    return checkpoint_defaults(generation.fields), frozenset([*ends, *(tokenizer.eos_token_ids if tokenizer else ())])


def _fill_weights(
    decoder: Decoder, checkpoint: Checkpoint | None, mesh: Mesh, placement: Placement, progress: bool | None
) -> list[int]:
    """From the checkpoint, or at random. Returns the bytes of experts that were read for each device."""
    if checkpoint is None:
        bindings = bind_weights(decoder)
        load_weights(decoder, bindings, RandomCheckpoint(bindings), mesh, placement, progress)
        return [0] * mesh.size
    bindings = bind_weights(decoder, checkpoint.tensors)
    check_tensors(bindings, checkpoint.tensors, decoder.skipped)
    return load_weights(decoder, bindings, checkpoint, mesh, placement, progress)


def _read_placement(placement: Any) -> Placement | None:
    if isinstance(placement, str | os.PathLike):
        return Placement.load(placement)
    if not isinstance(placement, Placement | None):
        raise InputError(f"placement must be a Placement or the path of a JSON file, not {brief(placement)}")
    return placement


def _read_dtype(dtype: Any) -> jnp.dtype:
    name = getattr(dtype, "__name__", None) or getattr(dtype, "name", dtype)  # jnp.float32 and the like work too
    return jnp.dtype(checks.choice("dtype", name, DTYPES))
