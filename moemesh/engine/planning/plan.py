"""`moemesh plan`: whether a model fits some GPUs, and how fast it could at best be, from its config alone."""

import os
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp

from moemesh import checks
from moemesh.convert.config_file import read_config
from moemesh.convert.finding import find_files
from moemesh.convert.head_files import HEAD_FOLDER
from moemesh.convert.overrides import notes_on_unread, with_overrides
from moemesh.defaults import MAX_DEVICES, MODELOPT_FILE
from moemesh.engine.arguments import EngineArgs
from moemesh.engine.planning.compiled_steps import Phase, StepFigures, compile_steps
from moemesh.engine.planning.drafter import DrafterBlueprint, Place
from moemesh.engine.planning.fit import Plan
from moemesh.engine.planning.memory_budget import note_on_fraction
from moemesh.engine.planning.mesh_search import MeshSearch
from moemesh.engine.planning.report import PlanReport
from moemesh.engine.planning.roofline import Traffic
from moemesh.engine.runtime.gpus import GPUS, GPUS_PER_HOST
from moemesh.errors import InputError
from moemesh.files import read_json_object
from moemesh.model.config import Config
from moemesh.model.families import build_model
from moemesh.model.quantization import check_quantization_files, with_modelopt_file
from moemesh.model.weights import Target
from moemesh.type_aliases import JsonObject


def plan(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    hf_overrides: Mapping[str, object] | str | None = None,
    gpu: str = "h100",
    devices: int | None = None,
    tp: int | None = None,
    dtype: str = EngineArgs.dtype,
    quantize: str | None = EngineArgs.quantize,
    cache_dtype: str = EngineArgs.cache_dtype,
    speculate: bool | int | str | None = None,
    draft_model: str | os.PathLike[str] | None = None,
    redundant_experts: int = EngineArgs.redundant_experts,
    exchange: str = EngineArgs.exchange,
    memory_fraction: float | None = None,
    host_cache_tokens: int = 0,
    sequences: int = Traffic.sequences,
    context: int | None = None,
    compile: bool = False,
) -> JsonObject:
    """Returns what `moemesh plan --json` prints. `model` may also be the path of a config file.

    The arguments that `load` has too mean what they do there, except that an unset `devices` or `tp` is searched for.
    """
    checks.choice("gpu", gpu, GPUS)
    checks.integer("sequences", sequences, 1, 2**16)
    load_keywords = {
        "devices": devices,
        "dtype": dtype,
        "quantize": quantize,
        "cache_dtype": cache_dtype,
        "speculate": speculate,
        "draft_model": draft_model,
        "redundant_experts": redundant_experts,
        "exchange": exchange,
        "hf_overrides": hf_overrides,
        "memory_fraction": memory_fraction,
        "host_cache_tokens": host_cache_tokens,
    }
    args = EngineArgs.from_keywords(model, load_keywords)

    published = _find_config(model, revision)
    config = with_overrides(published, args.hf_overrides)
    target = Target(  # on one device, until a mesh is chosen
        jnp.dtype(args.dtype),
        redundant_experts=args.redundant_experts,
        exchange=args.exchange,
        quantize=args.quantize,
        cache_dtype=args.cache_dtype,
    )
    unsharded = build_model(config, target)

    notes = notes_on_unread(published, args.hf_overrides)
    if context is None:
        context = min(Traffic.context, unsharded.max_context)
        if context < Traffic.context:
            notes.append(f"The context is the model's longest, {context:,} tokens, not the usual {Traffic.context:,}.")
    if args.quantize == "int8" and not unsharded.moe:
        notes.append(f"quantize={args.quantize} changes nothing, because this model has no experts.")
    traffic = Traffic(sequences, checks.integer("context", context, 1))

    if tp is not None:
        checks.integer("tp", tp, 1, MAX_DEVICES)
    drafter = _drafter_blueprint(args, config)
    if drafter is not None and not drafter.is_apart:
        notes.append("The plan has the family's usual draft head. Only loading shows whether this checkpoint has it.")
    search = MeshSearch(
        config,
        target,
        GPUS[gpu],
        traffic,
        tp,
        args.memory_fraction,
        drafter,
        int(host_cache_tokens),
        args.most_draft_tokens,
    )
    chosen = search.best_on_fewest_devices() if args.devices is None else search.best_on(args.devices)
    notes += _notes_on_tp(search, chosen)
    if args.memory_fraction is not None:
        note = note_on_fraction(args.memory_fraction, chosen.budget.share, chosen.budget.memory)
        notes += [note] if note else []

    compiled: dict[Phase, StepFigures] = {}
    if compile and chosen.sizes is None:
        notes.append("Nothing was compiled, because the model would not load.")
    elif compile:
        for step in compile_steps(chosen, config):
            compiled[step.phase] = StepFigures.of(step, chosen)
    return PlanReport.of(chosen, notes, compiled).as_json()


def _find_config(model: str | os.PathLike[str], revision: str | None, *, optional: bool = False) -> Config:
    """Reads the config, and refuses a quantiser's file that describes an unknown format."""
    if not os.path.isfile(os.path.expanduser(model)):  # noqa: PTH111, PTH113 (Path's versions raise for some names)
        files = find_files(model, revision=revision)
        check_quantization_files(files.folder, files.label)
        return read_config(files, optional=optional)

    if revision is not None:
        raise InputError(f"revision is for a hub id, and {model} is a file")
    path = Path(model).expanduser()
    config = Config(read_json_object(path), str(model))
    for prefix in (f"{path.stem}.", ""):  # in a folder of many models' configs, the files are named after them
        check_quantization_files(path.parent, lambda name: str(path.with_name(name)), prefix)
        modelopt_fields = read_json_object(path.with_name(prefix + MODELOPT_FILE), optional=True)
        config = with_modelopt_file(config, modelopt_fields)
    return config


def _drafter_blueprint(args: EngineArgs, config: Config) -> DrafterBlueprint | None:
    """As the configs describe it. `config` is the model's."""
    if args.speculation == "ngram":
        return None
    is_head = args.speculation == "mtp"
    saved_head = Path(os.path.expanduser(args.model), HEAD_FOLDER)  # noqa: PTH111 (as above)
    source = args.draft_model
    place = Place.DRAFT_MODEL
    if source is None:
        if not saved_head.is_dir():
            return DrafterBlueprint(config, "the model", is_head, Place.IN_MODEL)
        source = saved_head
        place = Place.BESIDE_MODEL

    with place.naming_errors():
        own_config = _find_config(source, revision=None, optional=is_head)
    used = own_config if own_config.fields else config
    return DrafterBlueprint(used, own_config.origin, is_head, place)


def _notes_on_tp(search: MeshSearch, chosen: Plan) -> list[str]:
    notes = []
    whole_host = min(chosen.mesh.devices, GPUS_PER_HOST)
    if whole_host in search.refusals:
        notes.append(f"Not every tp suits this model: {search.refusals[whole_host]}.")
    if chosen.mesh.tp > GPUS_PER_HOST:
        notes.append(f"With tp={chosen.mesh.tp}, every layer's sums cross the network; the limits leave that out.")
    return notes
