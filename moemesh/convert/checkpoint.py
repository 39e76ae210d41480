"""A checkpoint's tensors, read by byte range from safetensors files or from a converted checkpoint."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from moemesh.convert.manifest import Manifest
from moemesh.convert.model_files import INDEX_FILE, MANIFEST_FILE, ModelFiles
from moemesh.convert.safetensors import Tensor, read_header
from moemesh.errors import CheckpointError, brief
from moemesh.files import check_inside

SINGLE_FILE = "model.safetensors"
SAMPLE_BYTES = 4096


class Checkpoint:
    """At first it knows only its tensors' names, so that a host can open no more files than it needs.

    All of its files are watched from the start, so one host's `files.check_unchanged()` covers those of the others.
    """

    def __init__(self, files: ModelFiles, only_file: str | None = None) -> None:
        self.files = files
        self.concurrency = files.concurrency
        self.tensors: dict[str, Tensor | None] = {}  # None until its file is open
        self.headers: dict[str, bytes] = {}  # of the safetensors files
        self.samples: dict[str, int] = {}  # a checksum of each tensor's start, by which hosts compare their copies
        self._homes: dict[str, str] = {}  # each tensor's file
        self._open_files: set[str] = set()
        self._is_converted = only_file is None and (files.folder / MANIFEST_FILE).exists()
        named = None if self._is_converted else only_file or _named_weights(files)
        if named and named != INDEX_FILE:
            files.fetch([named])
            files.watch([named])
            self._open_safetensors([named])
        elif self._is_converted:
            manifest = Manifest.read(files)
            self.headers = manifest.headers
            self.tensors = dict(manifest.stored_tensors())
            self._homes = {name: tensor.file for name, tensor in self.tensors.items() if tensor and tensor.file}
        elif not named and _has_single_file(files):  # transformers too prefers it to an index
            self._open_safetensors([SINGLE_FILE])
        elif named or files.exists(INDEX_FILE):
            self._homes = _read_index(files)
            self.tensors = dict.fromkeys(self._homes)
        else:
            raise CheckpointError(
                f"{files.name} has neither {SINGLE_FILE} nor {INDEX_FILE}; only safetensors "
                "are read. To run from the config alone, ask for random weights"
            )
        files.watch(sorted(set(self._homes.values())))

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

    def alias(self, name: str, original: str) -> None:
        """Lets a tensor stand for another, which the checkpoint leaves out."""
        self.open([original])
        self.tensors[name] = self.tensor(original)
        if original in self._homes:
            self._homes[name] = self._homes[original]

    def dtype(self, name: str) -> np.dtype:
        return self.tensor(name).dtype

    def tensor(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        assert tensor is not None, f"the file of {name} is not open"
        return tensor

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        """Fills a contiguous array of the tensor's type with its elements from number `start` on."""
        tensor = self.tensor(name)
        content = into.reshape(-1).view(np.uint8)
        self.files.read(tensor.file, tensor.offset + start * tensor.dtype.itemsize, content.data)
        # Hosts have few experts in common, and a sharded checkpoint can have half a million.
        if start == 0 and not (self._homes and ".experts." in name):
            sample = content[:SAMPLE_BYTES]
            self.samples[f"the first {len(sample)} bytes of {name}"] = zlib.crc32(sample.data)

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


def list_tensors(files: ModelFiles) -> Mapping[str, Tensor | None] | None:
    """Lists a checkpoint's tensors without downloading any weights. An index gives only their names.

    Returns None if there is no such list, as for a single file that is still on the hub.
    """
    if (files.folder / MANIFEST_FILE).exists():
        return Manifest.read(files).published_tensors

    file = _named_weights(files) or SINGLE_FILE
    files.watch([file])
    if file != INDEX_FILE and files.exists(file):
        _, tensors = read_header(files, file)
        return tensors
    if file in (SINGLE_FILE, INDEX_FILE) and files.exists(INDEX_FILE):
        return dict.fromkeys(_read_index(files))
    return None


def check_same_copies(samples: Sequence[Mapping[str, int]]) -> None:
    """Takes each process's `Checkpoint.samples`. Hosts with disks of their own may have different files."""
    first: dict[str, tuple[int, int]] = {}
    for process, own in enumerate(samples):
        for part, checksum in own.items():
            other, expected = first.setdefault(part, (process, checksum))
            if checksum != expected:
                raise CheckpointError(f"processes {other} and {process} have different files: {part} differ")


def _named_weights(files: ModelFiles) -> str | None:
    """A config can name the file that transformers reads, whatever others lie beside it."""
    name = files.read_json("config.json", optional=True).get("transformers_weights")
    if name is None:
        return None
    label = files.label("config.json")
    if name != INDEX_FILE and not (isinstance(name, str) and name.endswith(".safetensors")):
        raise CheckpointError(f"{label}: transformers_weights must be {INDEX_FILE} or safetensors, not {brief(name)}")
    check_inside([name], label)
    return name


def _has_single_file(files: ModelFiles) -> bool:
    files.fetch([SINGLE_FILE, INDEX_FILE])  # the hub's client warns if it finds none of the names
    files.watch([SINGLE_FILE])
    return files.exists(SINGLE_FILE)


def _read_index(files: ModelFiles) -> dict[str, str]:
    homes = files.read_json(INDEX_FILE).get("weight_map")
    label = files.label(INDEX_FILE)
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise CheckpointError(f"{label} needs a weight_map from tensor names to file names")
    check_inside(set(homes.values()), label)
    return homes
