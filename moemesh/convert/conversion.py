"""`moemesh convert`: from safetensors to an Orbax checkpoint, and back bit for bit."""

import asyncio
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from moemesh import checks
from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.finding import find_files
from moemesh.convert.manifest import WEIGHTS_FOLDER, Manifest
from moemesh.convert.model_files import MANIFEST_FILE
from moemesh.convert.safetensors import LENGTH_BYTES, parse_header
from moemesh.defaults import CHECKPOINT_FORMATS
from moemesh.errors import CheckpointError
from moemesh.files import new_folder
from moemesh.progress import bar_class

COPY_BYTES = 2**26
_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack"}


def convert_checkpoint(
    model: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: str | None = None,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> Path:
    """Writes a model to a new folder, by default in the format that it is not in. docs/checkpoints.md has more."""
    if to is not None:
        checks.choice("to", to, CHECKPOINT_FORMATS)
    files = find_files(model, progress, storage_options, revision=revision)
    files.read_json("config.json")
    is_converted = (files.folder / MANIFEST_FILE).exists()
    write = _write_safetensors if to == "safetensors" or (to is None and is_converted) else _write_orbax
    with new_folder(destination) as draft:
        checkpoint = Checkpoint(files)
        checkpoint.open()
        total = sum(checkpoint.tensor(name).nbytes for name in checkpoint.tensors)
        with bar_class(progress)(desc="Converting", total=total, unit="B", unit_scale=True) as bar:
            write(checkpoint, draft, bar.update)
        for path in [*files.folder.glob("*"), *files.folder.glob("additional_chat_templates/*")]:
            if path.is_file() and path.suffix not in _WEIGHTS and path.name != MANIFEST_FILE:
                copy = draft / path.relative_to(files.folder)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
        files.check_unchanged()
    return Path(destination).expanduser()


def _write_safetensors(checkpoint: Checkpoint, folder: Path, count: Callable[[int], Any]) -> None:
    for file, header in checkpoint.headers.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        with (folder / file).open("wb") as output:
            output.write(len(header).to_bytes(LENGTH_BYTES, "little") + header)
            for name, tensor in parse_header(header, file, file).items():
                output.seek(tensor.offset)
                size = tensor.nbytes // tensor.dtype.itemsize
                step = COPY_BYTES // tensor.dtype.itemsize
                for start in range(0, size, step):
                    checkpoint.read(name, start, part := np.empty(min(step, size - start), tensor.dtype))
                    count(output.write(part.view(np.uint8).data))


@dataclass
class _Unread:
    """An array that is read only when its turn comes. Orbax would otherwise need the whole model in memory."""

    names: list[str]


def _write_orbax(checkpoint: Checkpoint, folder: Path, count: Callable[[int], Any]) -> None:
    import orbax.checkpoint as ocp

    def read(names: list[str]) -> np.ndarray:
        first = checkpoint.tensor(names[0])
        stack = np.empty((len(names), *first.shape), first.dtype)
        for index, name in enumerate(names):
            checkpoint.read(name, 0, stack[index : index + 1])
        count(stack.nbytes)
        return stack.view(np.uint8) if "float8" in stack.dtype.name else stack  # Zarr lacks some of these types

    class OneAtATime(ocp.type_handlers.NumpyHandler):
        async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
            for index, value in enumerate(values):
                array = await asyncio.to_thread(read, value.names)
                own = slice(index, index + 1)
                for write in await super().serialize([array], infos[own], args and args[own]):
                    await asyncio.to_thread(write.result)
            return []

    manifest = Manifest.of(checkpoint.headers, {name: checkpoint.tensor(name) for name in checkpoint.tensors})
    registry = ocp.type_handlers.create_type_handler_registry((_Unread, OneAtATime(deepcopy_host_arrays=False)))
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_compression=False, type_handler_registry=registry)
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder / WEIGHTS_FOLDER, {key: _Unread(names) for key, names in manifest.arrays.items()})
    for file, end in {tensor.file: tensor.offset + tensor.nbytes for _, tensor in manifest.stored_tensors()}.items():
        if file and not ((folder / file).is_file() and (folder / file).stat().st_size >= end):
            raise CheckpointError(
                f"Orbax {ocp.__version__} did not store {file} as one plain chunk; try another version"
            )
    (folder / MANIFEST_FILE).write_text(manifest.to_json(), encoding="utf-8")
