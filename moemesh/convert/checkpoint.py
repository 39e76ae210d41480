"""A checkpoint's tensors, read by byte range from safetensors files or from a converted checkpoint."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from moemesh.convert.hub import INDEX_FILE, MANIFEST_FILE, ModelFiles
from moemesh.convert.manifest import Manifest
from moemesh.convert.safetensors import Tensor, read_header
from moemesh.errors import CheckpointError
from moemesh.files import check_inside, read_json_object

SINGLE_FILE = "model.safetensors"


class Checkpoint:
    """At first it knows only its tensors' names, so that a host can open no more files than it needs."""

    def __init__(self, files: ModelFiles) -> None:
        self.files, self.concurrency = files, files.concurrency
        self.tensors: dict[str, Tensor | None] = {}  # None until its file is open
        self.headers: dict[str, bytes] = {}  # of the safetensors files
        self._homes: dict[str, str] = {}  # each tensor's file
        self._open_files: set[str] = set()
        self._is_converted = (files.folder / MANIFEST_FILE).exists()
        if self._is_converted:
            manifest = Manifest.read(files)
            self.headers, self.tensors = manifest.headers, dict(manifest.stored_tensors())
            self._homes = {name: tensor.file for name, tensor in self.tensors.items() if tensor and tensor.file}
        elif (files.folder / INDEX_FILE).exists() and not (files.folder / SINGLE_FILE).exists():
            self._homes = _read_index(files)
            self.tensors = dict.fromkeys(self._homes)
        else:
            files.fetch([SINGLE_FILE])
            if not files.exists(SINGLE_FILE):
                raise CheckpointError(
                    f"{files.name} has neither {SINGLE_FILE} nor {INDEX_FILE}; only safetensors "
                    "are read. To run from the config alone, ask for random weights"
                )
            self._open_safetensors([SINGLE_FILE])

    def open(self, names: Collection[str] | None = None) -> None:
        """Fetches and checks the files that hold these tensors; all of them if the index lacks one."""
        is_listed = names is not None and all(name in self._homes for name in names)
        wanted = {self._homes[name] for name in names or ()} if is_listed else set(self._homes.values())
        closed = sorted(wanted - self._open_files)
        self.files.fetch(closed)
        if self._is_converted:
            self._open_files.update(closed)
        else:
            self._open_safetensors(closed)

    def dtype(self, name: str) -> np.dtype:
        return self.tensor(name).dtype

    def tensor(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        assert tensor is not None, f"the file of {name} is not open"
        return tensor

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        """Fills a contiguous array of the tensor's type with its elements from number `start` on."""
        tensor = self.tensor(name)
        self.files.read(tensor.file, tensor.offset + start * tensor.dtype.itemsize, into.reshape(-1).view(np.uint8))

    def drop_from_page_cache(self) -> None:
        for file in self._open_files:
            self.files.drop_from_page_cache(file)

    def _open_safetensors(self, files: list[str]) -> None:
        with ThreadPoolExecutor(self.concurrency) as pool:
            contents = list(pool.map(lambda file: read_header(self.files, file), files))
        self._open_files.update(files)
        for file, (header, found) in zip(files, contents, strict=True):
            for name in found:
                if other := self.tensors.get(name):
                    raise CheckpointError(f"{name} is in both {self.files.label(other.file)} and {file}")
            self.headers[file] = header
            self.tensors |= found
        # A file's own header overrules the index.
        self.tensors = {name: t for name, t in self.tensors.items() if t or self._homes[name] not in self._open_files}


def _read_index(files: ModelFiles) -> dict[str, str]:
    homes, label = read_json_object(files.folder / INDEX_FILE).get("weight_map"), files.label(INDEX_FILE)
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise CheckpointError(f"{label} needs a weight_map from tensor names to file names")
    check_inside(set(homes.values()), label)
    return homes
