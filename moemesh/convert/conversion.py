"""`moemesh convert`: from safetensors to an Orbax checkpoint, and back bit for bit."""

import asyncio
import logging
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from moemesh import checks
from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.finding import find_files
from moemesh.convert.head_files import copy_head, heads_beside
from moemesh.convert.manifest import WEIGHTS_FOLDER, Manifest, is_converted
from moemesh.convert.model_files import CONFIG_FILE, MANIFEST_FILE
from moemesh.convert.safetensors import LENGTH_BYTES, Tensor, parse_header
from moemesh.defaults import CHECKPOINT_FORMATS
from moemesh.errors import CheckpointError
from moemesh.files import new_folder
from moemesh.progress import bar_class

COPY_BYTES = 2**26  # at a time
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack"}

type OnProgress = Callable[[int], object]  # is told how many more bytes are done

logger = logging.getLogger(__name__)


def convert_checkpoint(
    model: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: str | None = None,
    revision: str | None = None,
    storage_options: Mapping[str, object] | None = None,
    progress: bool | None = None,
) -> Path:
    """Writes a model to a new folder, by default in the format that it is not in. docs/checkpoints.md has more."""
    if to is not None:
        checks.choice("to", to, CHECKPOINT_FORMATS)
    files = find_files(model, progress, storage_options, revision=revision)
    files.read_json(CONFIG_FILE)  # refuses a folder that is not a model
    if to is None:
        to = "safetensors" if is_converted(files) else "orbax"
    write_weights = _write_safetensors if to == "safetensors" else _write_orbax

    with new_folder(destination) as draft:
        checkpoint = Checkpoint(files)
        checkpoint.open()
        total = sum(checkpoint.tensor(name).nbytes for name in checkpoint.tensors)
        with bar_class(progress)(desc="Converting", total=total, unit="B", unit_scale=True) as bar:
            write_weights(checkpoint, draft, bar.update)
        _copy_other_files(files.folder, draft)
        for head in heads_beside(checkpoint):
            copy_head(head, draft)
        files.check_unchanged()
    _warn_of_unlisted(checkpoint)
    return Path(destination).expanduser()


def _copy_other_files(source: Path, destination: Path) -> None:
    """Copies the config, the tokenizer and whatever else is neither weights nor their manifest."""
    for path in [*source.glob("*"), *source.glob("additional_chat_templates/*")]:
        if path.is_file() and path.suffix not in _WEIGHT_SUFFIXES and path.name != MANIFEST_FILE:
            copy = destination / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _warn_of_unlisted(checkpoint: Checkpoint) -> None:
    copied = heads_beside(checkpoint)
    for path in sorted(checkpoint.files.folder.glob("*.safetensors")):
        if not checkpoint.has_file(path.name) and path not in copied:
            logger.warning("%s is left out, since it is no part of the checkpoint", checkpoint.files.label(path.name))


def _write_safetensors(checkpoint: Checkpoint, folder: Path, on_progress: OnProgress) -> None:
    """Writes each original file again: its header as it was, and each tensor where that header puts it."""

    def copy_tensor(name: str, tensor: Tensor, output: BinaryIO) -> None:
        elements = tensor.nbytes // tensor.dtype.itemsize
        step = COPY_BYTES // tensor.dtype.itemsize
        output.seek(tensor.offset)
        for start in range(0, elements, step):
            part = np.empty(min(step, elements - start), tensor.dtype)
            checkpoint.read(name, start, part)
            written = output.write(part.view(np.uint8).data)
            on_progress(written)

    for file, header in checkpoint.headers.items():
        path = folder / file
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as output:
            output.write(len(header).to_bytes(LENGTH_BYTES, "little") + header)
            for name, tensor in parse_header(header, file, file).items():
                copy_tensor(name, tensor, output)


@dataclass
class _UnreadStack:
    """An array that is read only when its turn comes. Orbax would otherwise need the whole model in memory."""

    names: list[str]  # of the tensors that it stacks


def _write_orbax(checkpoint: Checkpoint, folder: Path, on_progress: OnProgress) -> None:
    import orbax.checkpoint as ocp

    class OneAtATime(ocp.type_handlers.NumpyHandler):
        """Reads an array, and waits until it is written, before it reads the next."""

        async def serialize(self, values: Sequence[_UnreadStack], infos: Sequence[object], args: Any = None) -> list:
            for index, value in enumerate(values):
                stack = await asyncio.to_thread(_read_stack, checkpoint, value.names, on_progress)
                own_infos = infos[index : index + 1]
                own_args = args[index : index + 1] if args else args
                writes = await super().serialize([stack], own_infos, own_args)
                for write in writes:
                    await asyncio.to_thread(write.result)
            return []

    tensors = {name: checkpoint.tensor(name) for name in checkpoint.tensors}
    manifest = Manifest.of(checkpoint.headers, tensors)
    tree = {key: _UnreadStack(names) for key, names in manifest.arrays.items()}

    registry = ocp.type_handlers.create_type_handler_registry((_UnreadStack, OneAtATime(deepcopy_host_arrays=False)))
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_compression=False, type_handler_registry=registry)
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder / WEIGHTS_FOLDER, tree)

    _check_chunks(manifest, folder, ocp.__version__)
    (folder / MANIFEST_FILE).write_text(manifest.to_json(), encoding="utf-8")


def _read_stack(checkpoint: Checkpoint, names: list[str], on_progress: OnProgress) -> np.ndarray:
    """Reads tensors of one type and shape into an array [len(names), *shape]."""
    first = checkpoint.tensor(names[0])
    stack = np.empty((len(names), *first.shape), first.dtype)
    for index, name in enumerate(names):
        checkpoint.read(name, 0, stack[index : index + 1])
    on_progress(stack.nbytes)
    return stack.view(np.uint8) if "float8" in stack.dtype.name else stack  # Zarr lacks some of these types


def _check_chunks(manifest: Manifest, folder: Path, orbax_version: str) -> None:
    """Checks that Orbax laid the arrays out as loading expects, which it does not promise."""
    least_sizes = {}
    for _, tensor in manifest.stored_tensors():
        if tensor.file:
            least_sizes[tensor.file] = tensor.offset + tensor.nbytes

    for file, least_size in least_sizes.items():
        path = folder / file
        if not path.is_file() or path.stat().st_size < least_size:
            raise CheckpointError(f"Orbax {orbax_version} did not store {file} as one plain chunk; try another version")
