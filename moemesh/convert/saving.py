"""Writes a model as safetensors, in the spelling and the format of the checkpoint that it was loaded from."""

import itertools
import json
import logging
import os
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.description import describe
from moemesh.convert.finding import find_files
from moemesh.convert.head_files import HEAD_FOLDER, copy_head
from moemesh.convert.listing import SINGLE_FILE, Listing
from moemesh.convert.matching import bind_weights, check_tensors, expected_tensors, needed_tensors, without
from moemesh.convert.model_files import CONFIG_FILE, INDEX_FILE
from moemesh.convert.model_tensors import ModelTensors
from moemesh.convert.modules import checked_module
from moemesh.convert.safetensors import Tensor, write_file
from moemesh.convert.template import Template
from moemesh.convert.tying import tied_pair
from moemesh.convert.values import FLOATS, check_finite
from moemesh.declarations import check_json_object
from moemesh.errors import CheckpointError, InputError, MoemeshError, one_line
from moemesh.files import new_folder
from moemesh.model.decoder import Decoder, LayeredModel
from moemesh.model.heads.head import DraftHead
from moemesh.progress import bar_class
from moemesh.type_aliases import JsonObject

FILE_BYTES = 2**31  # a file's tensors are in memory together. One that is larger gets a file to itself

type NamedTensors = Iterable[tuple[str, np.ndarray]]

logger = logging.getLogger(__name__)


class _File(NamedTuple):
    path: Path
    sizes: dict[str, int]  # of its tensors, in bytes


class SavedHead(NamedTuple):
    """An engine's draft head, with the values that updates have left it."""

    module: DraftHead
    tensors: Mapping[str, Tensor | None]  # of the checkpoint that it came from, whose spelling and types it keeps
    config: JsonObject | None  # None if it is part of the model's checkpoint


def save_model(
    folder: str | os.PathLike[str],
    model: Decoder,
    *,
    source: str | os.PathLike[str],
    revision: str | None = None,
    hf_overrides: Mapping[str, object] | str | None = None,
    storage_options: Mapping[str, object] | None = None,
    progress: bool | None = None,
) -> Path:
    """As `Engine.save_model`, for a model from `load_model`. On many hosts all processes call it, and the first writes.

    Args:
        source: the hub id, folder or URL that the model was loaded from. The other keywords are as they were then.
    """
    check_folder(folder)
    model = checked_module(model)
    overrides = None if hf_overrides is None else check_json_object("hf_overrides", hf_overrides)
    files = find_files(source, progress, storage_options, revision=revision)
    listing = Listing(files)

    checkpoint = None
    if files.commit is not None or listing.known_tensors() is not None:
        checkpoint = Checkpoint(files, listing=listing)
        first_experts = [[0]] * len(model.moe_layers)  # whose shapes show the spelling of all
        checkpoint.open(needed_tensors(model, checkpoint.tensors, first_experts))
    template = Template(files, checkpoint, describe(files, hf_overrides=overrides))
    return write_model(folder, model, template, progress)


def check_folder(folder: object) -> None:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        kind = "an empty string" if isinstance(folder, str) else f"a {type(folder).__name__}"
        raise InputError(f"save_model takes the path of a new folder, and then the model; it got {kind} first")


def write_model(
    folder: str | os.PathLike[str],
    model: Decoder,
    template: Template,
    progress: bool | None,
    head: SavedHead | None = None,
) -> Path:
    """Writes a model that has passed `checked_module`. The folder appears only once it is whole."""
    stored = template.tensors
    of_head = head.tensors if head is not None and head.config is None else {}
    try:
        check_tensors(bind_weights(model, stored), without(stored, of_head), model.skipped)
    except CheckpointError as error:
        _, _, problems = str(error).partition(": ")
        raise InputError(f"the model is not of the architecture of {template.name}, in which {problems}") from None

    tensors = _own_tensors(model, stored, progress)
    if head is not None and head.config is None:
        tensors = itertools.chain(tensors, _own_tensors(head.module, head.tensors, progress))
    array = model.embed_tokens.weight.get_value()
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        with new_folder(folder) as draft:
            _write_folder(draft, folder, tensors, model.embed_tokens.dtype, template)
            if head is not None and head.config is not None:
                _write_head(draft / HEAD_FOLDER, head, progress)
            else:
                _copy_heads(draft, folder, template)
        return Path(folder).expanduser()

    has_failed = True
    try:
        if jax.process_index() == 0:
            with new_folder(folder) as draft:
                _write_folder(draft, folder, tensors, model.embed_tokens.dtype, template)
                _copy_heads(draft, folder, template)
        has_failed = False
    finally:
        _finish_together(tensors, has_failed)
    return Path(folder).expanduser()


def _finish_together(tensors: NamedTensors, has_failed: bool) -> None:
    """Every process takes part in gathering each tensor, even after the first has failed to write one."""
    from jax.experimental import multihost_utils

    try:
        deque(tensors, maxlen=0)
    finally:
        has_first_failed = multihost_utils.broadcast_one_to_all(np.array(has_failed))
    if has_first_failed and not has_failed:
        raise MoemeshError("process 0 could not save the model; its own error says why")


def _own_tensors(model: LayeredModel, stored: Mapping[str, Tensor | None], progress: bool | None) -> NamedTensors:
    tensors = ModelTensors(model, stored)
    usual = expected_tensors(bind_weights(model, stored))
    names = {name: name for name in sorted(tensors)}  # each with the tensor that gives its values
    pair = tied_pair(model, stored) if isinstance(model, Decoder) else None
    if pair is not None:
        embedding, head = pair
        names[head] = embedding

    with bar_class(progress)(desc="Saving", total=len(names), unit="tensor") as bar:
        for name, original in names.items():
            values = tensors[original]
            check_finite(name, values, values.dtype)
            keeps_type = values.dtype == tensors.dtype and not tensors.is_quantized(original)
            published = stored.get(name) or usual[original]
            yield name, (values if keeps_type else _in_published_type(values, published)).reshape(published.shape)
            bar.update()


def _in_published_type(values: np.ndarray, published: Tensor) -> np.ndarray:
    """Floats that the published type would round keep their own."""
    if values.dtype not in FLOATS:
        has_width = values.dtype.itemsize == published.dtype.itemsize
        return values.view(published.dtype) if has_width else values.astype(published.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        narrowed = values.astype(published.dtype)
    return narrowed if np.array_equal(narrowed.astype(values.dtype), values) else values


def _write_folder(
    draft: Path, folder: str | os.PathLike[str], tensors: NamedTensors, dtype: np.dtype, template: Template
) -> None:
    """Fills `draft`, which is to become `folder`."""
    template.write_description(draft, dtype)
    files = _write_files(draft, "own", tensors)
    try:
        template.write_processor_files(draft)
        own_names = {name for file in files for name in file.sizes}
        files += _write_files(draft, "other", template.other_tensors(own_names))
    except CheckpointError as error:  # the trained weights matter more
        for path in draft.glob("other-*"):
            path.unlink()
        logger.warning(
            "%s is saved without what moemesh does not load, such as a vision tower or a draft head, so other "
            "programs may refuse it. Copying that from the source failed: %s",
            folder,
            one_line(error),
        )
    _name_files(draft, files)


def _write_head(folder: Path, head: SavedHead, progress: bool | None) -> None:
    """A head that came apart from its model stays so, since its config may give other sizes or formats."""
    assert head.config is not None
    config = {name: value for name, value in head.config.items() if name != "transformers_weights"}
    folder.mkdir()
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    _name_files(folder, _write_files(folder, "own", _own_tensors(head.module, head.tensors, progress)))


def _copy_heads(draft: Path, folder: str | os.PathLike[str], template: Template) -> None:
    for head in template.heads_beside:
        try:
            copy_head(head, draft)
        except CheckpointError as error:  # the trained weights matter more
            logger.warning("%s is saved without its draft head: %s", folder, error)


def _write_files(folder: Path, stem: str, tensors: NamedTensors) -> list[_File]:
    files: list[_File] = []
    pending: dict[str, np.ndarray] = {}

    def write_pending() -> None:
        path = folder / f"{stem}-{len(files)}"
        write_file(path, pending)
        files.append(_File(path, {name: tensor.nbytes for name, tensor in pending.items()}))
        pending.clear()

    size = 0
    for name, tensor in tensors:
        if pending and size + tensor.nbytes > FILE_BYTES:
            write_pending()
            size = 0
        pending[name] = tensor
        size += tensor.nbytes
    if pending:
        write_pending()
    return files


def _name_files(folder: Path, files: list[_File]) -> None:
    """Names them as transformers does, with an index if there are several."""
    if len(files) == 1:
        files[0].path.rename(folder / SINGLE_FILE)
        return

    weight_map: dict[str, str] = {}
    for number, file in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        file.path.rename(folder / name)
        weight_map |= dict.fromkeys(file.sizes, name)
    total = sum(sum(file.sizes.values()) for file in files)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")
