"""Where new weights for a loaded model come from: a checkpoint, any Orbax tree, or arrays in memory."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from numpy.typing import DTypeLike

from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.config_file import read_config
from moemesh.convert.model_files import ModelFiles
from moemesh.convert.safetensors import Tensor
from moemesh.errors import CheckpointError, InputError, brief, one_line
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families import build_model
from moemesh.model.heads.plain import PLAIN_HEAD
from moemesh.model.weights import Target
from moemesh.type_aliases import JsonObject

ORBAX_FILE = "_METADATA"


class Arrays:
    """Tensors in memory, read as a checkpoint is. `on_devices` gives only types and shapes: those are never read."""

    concurrency = 4

    def __init__(
        self, arrays: Mapping[str, np.ndarray], on_devices: Mapping[str, tuple[DTypeLike, Sequence[int]]]
    ) -> None:
        self._arrays = dict(arrays)
        self.tensors = {name: Tensor(array.dtype, array.shape) for name, array in arrays.items()}
        for name, (dtype, shape) in on_devices.items():
            self.tensors[name] = Tensor(np.dtype(dtype), tuple(shape))

    def tensor(self, name: str) -> Tensor:
        return self.tensors[name]

    def dtype(self, name: str) -> np.dtype:
        return self._arrays[name].dtype

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        array = np.ascontiguousarray(self._arrays[name])
        self._arrays[name] = array  # so that a strided array is copied once, and not for each read
        into.reshape(-1)[:] = array.reshape(-1)[start : start + into.size]


class OrbaxTree:
    """Any Orbax checkpoint whose keys, joined with dots, are the names of tensors."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.samples: dict[str, int] = {}  # as `Checkpoint.samples`, but it takes none
        paths = [path for path in files.folder.rglob("*") if path.is_file()]
        files.watch(str(path.relative_to(files.folder)) for path in paths)

    def restore(self) -> Arrays:
        """Reads all of it into host memory."""
        return Arrays(_restore_orbax(self.files.folder), {})


def split_arrays(source: object) -> tuple[dict[str, np.ndarray], dict[str, jax.Array]]:
    """Checks a mapping, or pairs of a name and an array. Returns the arrays on the host, and those on devices."""
    if not isinstance(source, Iterable) or isinstance(source, bytes | np.ndarray | jax.Array):
        raise InputError(f"new weights are a checkpoint, or a mapping from its names to arrays; not {brief(source)}")

    arrays: dict[str, np.ndarray | jax.Array] = {}
    pairs = source.items() if isinstance(source, Mapping) else source
    for pair in pairs:
        match pair:
            case (str(name), np.ndarray() as on_host):
                arrays[name] = on_host
            case (str(name), jax.Array() as on_devices):
                if on_devices.is_deleted() or not on_devices.is_fully_addressable:
                    raise InputError(f"the array for {name} has been deleted, or is not wholly in this process")
                arrays[name] = on_devices
            case _:
                raise InputError(f"each new weight needs a name and a NumPy or JAX array; got {brief(pair)}")

    host_arrays = {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
    device_arrays = {name: array for name, array in arrays.items() if not isinstance(array, np.ndarray)}
    return host_arrays, device_arrays


def open_update(files: ModelFiles, model: Decoder, hf_overrides: JsonObject | None) -> Checkpoint | OrbaxTree:
    """Opens an Orbax tree, or a checkpoint as `load` takes it that may lack tensors and its config. None is read."""
    if (files.folder / ORBAX_FILE).is_file():
        return OrbaxTree(files)

    config = read_config(files, hf_overrides, optional=True)
    describes_model = config.fields and config.fields.get("model_type") != PLAIN_HEAD
    depth = _depth_of(config) if describes_model else model.depth
    if depth != model.depth:  # fewer would pass for a partial update
        raise config.error(f"it has {depth} layers, but the loaded model has {model.depth}")

    checkpoint = Checkpoint(files)
    if model.lm_head is not None and config.text_model().flag("tie_word_embeddings", default=False):
        _alias_tied_tensor(checkpoint, model)
    return checkpoint


def _depth_of(config: Config) -> int:
    """Families count their layers in different fields."""
    try:
        return build_model(config, Target()).depth
    except CheckpointError:  # an update's config need not describe a whole model
        return len(config.text_model().layers)


def _alias_tied_tensor(checkpoint: Checkpoint, model: Decoder) -> None:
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

    arrays = {}
    for path, array in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        arrays[name] = np.asarray(array)
    return arrays
