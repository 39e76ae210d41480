"""New weights for a loaded model: where they come from, and which of its weights they replace."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.hub import ModelFiles
from moemesh.convert.matching import Binding, bind_weights, check_tensors
from moemesh.convert.safetensors import Tensor
from moemesh.errors import CheckpointError, InputError, brief, one_line
from moemesh.files import read_json_object
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder

ORBAX_FILE = "_METADATA"


class Arrays:
    """Tensors in memory, read as a checkpoint is. Those of `on_devices` are only described, and never read."""

    concurrency = 4

    def __init__(self, arrays: Mapping[str, np.ndarray], on_devices: Mapping[str, Any]) -> None:
        self._arrays = {name: np.ascontiguousarray(array).reshape(-1) for name, array in arrays.items()}
        self.tensors: dict[str, Tensor | None] = {name: Tensor(x.dtype, x.shape) for name, x in arrays.items()}
        self.tensors |= {name: Tensor(np.dtype(dtype), tuple(shape)) for name, (dtype, shape) in on_devices.items()}

    def dtype(self, name: str) -> np.dtype:
        return self._arrays[name].dtype

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        into.reshape(-1)[:] = self._arrays[name][start : start + into.size]


def split_arrays(source: Any) -> tuple[dict[str, np.ndarray], dict[str, jax.Array]]:
    """A mapping, or pairs of a name and an array, as those on the host and those on devices."""
    if not isinstance(source, Iterable) or isinstance(source, bytes | np.ndarray | jax.Array):
        raise InputError(f"new weights are a checkpoint, or a mapping from its names to arrays; not {brief(source)}")
    arrays: dict[str, Any] = {}
    for pair in source.items() if isinstance(source, Mapping) else source:
        match pair:
            case (str(name), np.ndarray() | jax.Array() as array):
                if isinstance(array, jax.Array) and (array.is_deleted() or not array.is_fully_addressable):
                    raise InputError(f"the array for {name} has been deleted, or is not wholly in this process")
                arrays[name] = array
            case _:
                raise InputError(f"each new weight needs a name and a NumPy or JAX array; got {brief(pair)}")
    on_host = {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
    return on_host, {name: array for name, array in arrays.items() if name not in on_host}


def open_update(source: str, model: Decoder) -> Checkpoint | Arrays:
    """A checkpoint as `load` takes it, which may lack tensors and its config; or any Orbax tree of named arrays."""
    if os.path.isfile(os.path.join(folder := os.path.expanduser(source), ORBAX_FILE)):  # noqa: PTH111, PTH113, PTH118
        return Arrays(_restore_orbax(Path(folder)), {})
    files = ModelFiles.find(source)
    if fields := read_json_object(files.folder / "config.json", optional=True):
        config = Config(fields, files.label("config.json")).text_model()
        if len(config.layers) != model.depth:  # fewer would pass for a partial update
            raise config.error(f"it has {len(config.layers)} layers, but the loaded model has {model.depth}")
    return Checkpoint(files)


def bind_update(model: Decoder, update: Checkpoint | Arrays, held: list[set[int]]) -> list[Binding]:
    """The weights that it touches, each in the spelling that it uses most. All of its tensors are checked."""

    def spellings(binding: Binding) -> list[Binding]:
        return [replace(binding, source=source) for source in binding.weight.origin.sources]

    def fit(binding: Binding) -> tuple[int, int]:
        given = [update.tensors[name] for name in binding.names() if name in update.tensors]
        return len(given), sum(getattr(tensor, "shape", None) == binding.tensor_shape for tensor in given[:1])

    usual = bind_weights(model)
    if isinstance(update, Checkpoint):
        update.open([n for b in usual for option in spellings(b) for n in option.names(held) if n in update.tensors])
    bindings = [best for binding in usual if fit(best := max(spellings(binding), key=fit))[0]]
    check_tensors(bindings, update.tensors, model.skipped, is_partial=True)
    if not bindings:
        raise CheckpointError("the update has no tensor that this model uses")
    return bindings


def _restore_orbax(folder: Path) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    try:
        checkpointer = ocp.PyTreeCheckpointer()
        described = checkpointer.metadata(folder.resolve()).item_metadata.tree
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), described)
        tree = checkpointer.restore(folder.resolve(), restore_args=as_numpy)
    except Exception as error:  # Orbax and TensorStore raise many kinds
        raise CheckpointError(f"cannot read the Orbax checkpoint {folder}: {one_line(error)}") from None
    named = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(array) for path, array in named}
