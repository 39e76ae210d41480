"""New weights for a loaded model: where they come from, and which of its weights they replace."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.matching import Binding, bind_weights, check_tensors
from moemesh.convert.model_files import INDEX_FILE, ModelFiles
from moemesh.convert.safetensors import Tensor
from moemesh.convert.tying import are_equal, cannot_untie, tied_pair
from moemesh.errors import CheckpointError, InputError, brief, one_line
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder

ORBAX_FILE = "_METADATA"


class Arrays:
    """Tensors in memory, read as a checkpoint is. Those of `on_devices` are only described, and never read."""

    concurrency = 4

    def __init__(self, arrays: Mapping[str, np.ndarray], on_devices: Mapping[str, Any]) -> None:
        self._arrays = dict(arrays)
        self.tensors: dict[str, Tensor] = {name: Tensor(x.dtype, x.shape) for name, x in arrays.items()}
        self.tensors |= {name: Tensor(np.dtype(dtype), tuple(shape)) for name, (dtype, shape) in on_devices.items()}

    def tensor(self, name: str) -> Tensor:
        return self.tensors[name]

    def dtype(self, name: str) -> np.dtype:
        return self._arrays[name].dtype

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        self._arrays[name] = np.ascontiguousarray(self._arrays[name])
        into.reshape(-1)[:] = self._arrays[name].reshape(-1)[start : start + into.size]


class OrbaxTree:
    """Any Orbax checkpoint whose keys join up to the names of tensors."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.samples: dict[str, int] = {}
        files.watch(str(path.relative_to(files.folder)) for path in files.folder.rglob("*") if path.is_file())

    def restore(self) -> Arrays:
        return Arrays(_restore_orbax(self.files.folder), {})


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


def open_update(files: ModelFiles, model: Decoder) -> Checkpoint | OrbaxTree:
    """A checkpoint as `load` takes it, which may lack tensors and its config; or an Orbax tree. It reads no tensor."""
    if (files.folder / ORBAX_FILE).is_file():
        return OrbaxTree(files)
    config = Config(files.read_json("config.json", optional=True), files.label("config.json")).text_model()
    if config.fields and len(config.layers) != model.depth:  # fewer would pass for a partial update
        raise config.error(f"it has {len(config.layers)} layers, but the loaded model has {model.depth}")
    checkpoint = Checkpoint(files)
    if model.lm_head is not None and config.flag("tie_word_embeddings", default=False):
        _restore_tied_tensor(checkpoint, model)
    return checkpoint


def check_ties(model: Decoder, update: Checkpoint | Arrays, readable: Container[str]) -> None:
    """A tied model has no room for a head of its own."""
    pair = tied_pair(model, readable)
    if pair is None:
        return
    if isinstance(update, Checkpoint):
        update.open(pair)
    if not are_equal(update, *pair):
        raise cannot_untie(*pair)


def bind_update(model: Decoder, update: Checkpoint | Arrays, held: list[set[int]] | None) -> list[Binding]:
    """The weights that it touches, each in the spelling that it uses most. All of its tensors are checked."""

    def spellings(binding: Binding) -> list[Binding]:
        return [replace(binding, source=source) for source in binding.weight.origin.sources]

    def fit(binding: Binding) -> tuple[int, int]:
        given = [update.tensors[name] for name in binding.names() if name in update.tensors]
        return len(given), sum(getattr(tensor, "shape", None) == binding.tensor_shape for tensor in given[:1])

    usual = bind_weights(model)
    if isinstance(update, Checkpoint):
        names = (name for binding in usual for option in spellings(binding) for name in option.names(held))
        listed = [name for name in names if name in update.tensors]
        update.open(listed)
        lost = [name for name in listed if name not in update.tensors]
        if lost:  # it would pass for a partial update
            raise CheckpointError(f"{update.files.label(INDEX_FILE)} lists {lost[0]}, which its file lacks")
    best = (max(spellings(binding), key=fit) for binding in usual)
    bindings = [binding for binding in best if fit(binding)[0]]
    check_tensors(bindings, update.tensors, model.skipped, is_partial=True)
    if not bindings:
        raise CheckpointError("the update has no tensor that this model uses")
    return bindings


def _restore_tied_tensor(checkpoint: Checkpoint, model: Decoder) -> None:
    """A tied checkpoint stores one tensor for the two that this model holds."""
    stored = [name for name in (*model.embedding_names, *model.head_names) if name in checkpoint.tensors]
    if len(stored) == 1:
        absent = model.head_names if stored[0] in model.embedding_names else model.embedding_names
        checkpoint.alias(absent[0], stored[0])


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
